"""This module gets an image's bytes, from a data URL or from a host that the recipe lists."""

import asyncio
import binascii
from collections.abc import Sequence
from urllib.parse import unquote_to_bytes

import httpx

MAX_IMAGE_BYTES = 64 * 2**20
MAX_REDIRECTS = 5
FETCH_TIMEOUT_S = 20.0  # for all of it, redirects included

_SLICE = 2**18  # characters decoded in one call, which holds the GIL
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_SKIPPED = b" \t\r\n\f\v="
_DEFAULT_PORTS = {"http": 80, "https": 443}


class BadImage(Exception):
    """An image cannot be used. The message says why, in words for whoever sent it."""


def image_bytes(url: str, hosts: Sequence[str]) -> bytes:
    """Blocks until it has the bytes. The calling thread must not be running an event loop."""
    url = url.strip()
    if url[:5].lower() == "data:":
        return _decode_data_url(url)
    if not url[:8].lower().startswith(("http://", "https://")):
        raise BadImage("an image must be a data URL (data:image/png;base64,...) or an http(s) address")
    try:
        # Only a cancellation bounds the whole: a server that drips bytes never trips a socket's timeout.
        return asyncio.run(asyncio.wait_for(_fetch(httpx.URL(url), hosts), FETCH_TIMEOUT_S))
    except TimeoutError:
        raise BadImage(f"fetching the image took more than {FETCH_TIMEOUT_S:g} s") from None
    except (httpx.InvalidURL, ValueError):
        raise BadImage("the image's address, or one that it redirects to, is not a valid URL") from None
    except httpx.HTTPError as error:
        raise BadImage(f"fetching the image failed ({type(error).__name__})") from None


def _decode_data_url(url: str) -> bytes:
    """The media type is ignored, since clients often get it wrong and the bytes tell."""
    comma = url.find(",")
    if comma < 0 or not url[:comma].rstrip().lower().endswith("base64"):
        raise BadImage("a data URL must have the form data:image/png;base64,...")
    pieces, left, start = [], b"", comma + 1
    try:
        while start < len(url):
            escape = url.find("%", start + _SLICE - 2, start + _SLICE)
            stop = escape if escape > 0 else start + _SLICE
            text = left + unquote_to_bytes(url[start:stop]).translate(_URL_SAFE, _SKIPPED)
            whole = len(text) - len(text) % 4
            pieces.append(binascii.a2b_base64(text[:whole], strict_mode=True))
            left, start = text[whole:], stop
        pieces.append(binascii.a2b_base64(left + b"=" * (-len(left) % 4), strict_mode=True))
    except ValueError:
        raise BadImage("the data URL is not valid base64") from None
    _check_size(sum(map(len, pieces)))
    return b"".join(pieces)


async def _fetch(url: httpx.URL, hosts: Sequence[str]) -> bytes:
    _check_address(url, hosts)
    headers = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "kimi-launch"}
    async with httpx.AsyncClient(trust_env=False, timeout=None, headers=headers) as client:
        for _ in range(1 + MAX_REDIRECTS):
            async with client.stream("GET", url) as response:
                if response.next_request is None:
                    return await _body(response)
                url = response.next_request.url
            _check_address(url, hosts)
    raise BadImage(f"the image's address redirects more than {MAX_REDIRECTS} times")


async def _body(response: httpx.Response) -> bytes:
    if response.status_code != httpx.codes.OK:
        raise BadImage(f"the image's host answered {response.status_code}")
    _check_size(int(response.headers.get("Content-Length", 0)))
    body = bytearray()
    async for chunk in response.aiter_raw():  # never inflated, so the limit holds for memory too
        body += chunk
        _check_size(len(body))
    return bytes(body)


def _check_address(url: httpx.URL, hosts: Sequence[str]) -> None:
    """A listed name admits the usual ports, and `name:port` that port."""
    if url.scheme not in _DEFAULT_PORTS:
        raise BadImage("the image's address redirects to one that is not http(s)")
    port = url.port or _DEFAULT_PORTS[url.scheme]
    names = {f"[{name}]" if ":" in name else name for name in (url.host, url.raw_host.decode())}
    spellings = {f"{name}:{port}" for name in names} | (names if port in _DEFAULT_PORTS.values() else set())
    if spellings.isdisjoint(host.lower() for host in hosts):
        raise BadImage(
            f"{url.netloc.decode()[:100]} is not among the hosts that this server fetches images from "
            "(server.image_hosts); send a data URL"
        )


def _check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise BadImage(f"the image's file is larger than the limit of {MAX_IMAGE_BYTES // 2**20} MiB")
