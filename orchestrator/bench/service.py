"""This module lets a workload load a live server, through streamed completions of token ids.

It uses aiohttp, because httpx's pool slows with each open connection, and a heavy client would measure itself.
"""

import asyncio
import io
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import httpx
import msgspec

from kimi_launch.orchestrator.utils.http_client import (
    CONNECT_TIMEOUT_S,
    ServerClient,
    error_message,
    one_line,
    proxy_for,
)
from kimi_launch.orchestrator.workloads.service import Exchange

_REFUSALS = (400, 413, 429)  # too long, or the queue is full
_STATUS_TIMEOUT = aiohttp.ClientTimeout(total=10)


class _Choice(msgspec.Struct):
    token_ids: list[int] | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: object = None


class _Tier(msgspec.Struct):
    hit_tokens: int


class _Cache(msgspec.Struct):
    device: _Tier
    host: _Tier


class _Replica(msgspec.Struct):
    preemptions: int
    recomputed_tokens: int = 0  # An older server does not count them.


class _Status(msgspec.Struct):
    cache: _Cache | None = None
    replicas: list[_Replica] | None = None


_decode_event = msgspec.json.Decoder(_Event).decode


class HttpService:
    """This service is a live server. All its prompts have one new salt, so they start cold and can hit each other."""

    def __init__(self, http: aiohttp.ClientSession, url: httpx.URL, max_seq_len: int, id_bound: int) -> None:
        self.max_seq_len = max_seq_len
        self.id_bound = id_bound
        self._http = http
        self._root = str(url).rstrip("/")
        self._proxy = proxy_for(url)
        self._salt = secrets.token_hex(8)
        self._output_tokens = 0
        self._has_status = True

    async def send(self, exchange: Exchange, prompt: list[int], max_tokens: int, session: str | None = None) -> None:
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "cache_salt": self._salt,
            "stream": True,
            # Usage comes with every chunk, so that the hits of an unfinished answer are known too.
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        headers = {"Content-Type": "application/json"}
        if session is not None:
            headers["X-Session-ID"] = f"{self._salt}-{session}"
        url, data = f"{self._root}/v1/completions", io.BytesIO(msgspec.json.encode(body))
        try:
            async with self._http.post(
                url, data=data, headers=headers, proxy=self._proxy, allow_redirects=False
            ) as response:
                if response.status == 200:
                    exchange.error = await self._read_answer(response.content, exchange, max_tokens)
                else:
                    reason = error_message(await response.read()) or one_line(response.reason)
                    exchange.error = f"the server answered {response.status}: {reason}"
                    exchange.refused = response.status in _REFUSALS
        except (aiohttp.ClientError, OSError) as error:
            exchange.error = f"the connection to {self._root} failed: {one_line(error) or type(error).__name__}"
        except msgspec.DecodeError as error:
            exchange.error = f"a chunk of the answer is no completion: {one_line(error)}"

    async def counters(self) -> Counter[str]:
        counters = Counter(output_tokens=self._output_tokens)
        status = await self._status()
        if status.cache:
            counters["device_hit_tokens"] = status.cache.device.hit_tokens
            counters["host_hit_tokens"] = status.cache.host.hit_tokens
        if status.replicas:
            counters["preemptions"] = sum(replica.preemptions for replica in status.replicas)
            counters["recomputed_tokens"] = sum(replica.recomputed_tokens for replica in status.replicas)
        return counters

    async def _read_answer(self, stream: aiohttp.StreamReader, exchange: Exchange, max_tokens: int) -> str | None:
        """Returns what went wrong, if anything did."""
        loop = asyncio.get_running_loop()
        rest = b""
        async for received in stream.iter_any():
            *lines, rest = (rest + received).split(b"\n")
            token_ids: list[int] = []  # Events that arrive together are one chunk, or the gap between them would be 0.
            for line in lines:
                field, _, data = line.partition(b":")
                if field != b"data" or data.strip() == b"[DONE]":
                    continue
                event = _decode_event(data)
                if event.error:
                    return f"the answer failed: {error_message(data)}"
                for choice in event.choices:
                    token_ids += choice.token_ids or ()
                if event.usage and event.usage.prompt_tokens_details:
                    exchange.cached_tokens = event.usage.prompt_tokens_details.cached_tokens or 0
            if token_ids:
                exchange.add_chunk(loop.time(), token_ids)
                self._output_tokens += len(token_ids)
        return (
            None if exchange.output_tokens == max_tokens else "the answer did not have the tokens that were asked for"
        )

    async def _status(self) -> _Status:
        """Returns an empty status from the first failure on, since a total means nothing without the one before."""
        if self._has_status:
            try:
                async with self._http.get(
                    f"{self._root}/status", proxy=self._proxy, timeout=_STATUS_TIMEOUT, allow_redirects=False
                ) as response:
                    response.raise_for_status()
                    return msgspec.json.decode(await response.read(), type=_Status)
            except (aiohttp.ClientError, OSError, msgspec.DecodeError):
                self._has_status = False
        return _Status()


@asynccontextmanager
async def http_service(server: ServerClient, max_seq_len: int, id_bound: int) -> AsyncIterator[HttpService]:
    """Gives a service with the address, key, proxy and certificates of `server`."""
    # Each request has a connection of its own. One that was kept through a pause might close just as it is reused.
    connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=server.tls)
    timeout = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S)
    async with aiohttp.ClientSession(connector=connector, headers=server.key_headers, timeout=timeout) as http:
        yield HttpService(http, server.url, max_seq_len, id_bound)
