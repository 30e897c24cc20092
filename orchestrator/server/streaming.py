"""This module sends a reply, whole or as server-sent events, for as long as the client stays."""

import logging
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from kimi_launch.orchestrator.backend import Backend, Unavailable
from kimi_launch.orchestrator.server.body import read_body
from kimi_launch.orchestrator.server.errors import ApiError, as_api_error
from kimi_launch.orchestrator.server.generation import Choice, Generation
from kimi_launch.orchestrator.server.queue import RequestQueue
from kimi_launch.orchestrator.utils.racing import race

logger = logging.getLogger(__name__)

# A stream's headers wait this long, so that a refusal can be a 503, which clients know to retry.
ADMISSION_WAIT_S = 0.1

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_DONE = b"data: [DONE]\n\n"
_encode = msgspec.json.Encoder().encode  # only on the event loop's thread

Json = dict[str, Any]


class Reply(Protocol):
    """A reply puts what its choices have gathered into the JSON of one route."""

    @property
    def choices(self) -> Sequence[Choice]: ...

    @property
    def streamed(self) -> bool: ...

    def whole(self) -> Json: ...

    def chunks(self, index: int) -> list[Json]:
        """Returns the chunks for what that choice has gathered since the last call."""

    def closing_chunks(self) -> list[Json]: ...


def heading(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def usage(prompt_tokens: int, cached_tokens: int, completion_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


def json_response(content: Json) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")


class GeneratedResponse(Response):
    """This response reads the request, generates, and aborts the generation if the client leaves.

    Starlette itself notices a client leaving only during a stream, and not while a whole reply is awaited.
    """

    _reply: Reply

    def __init__(self, backend: Backend, queue: RequestQueue, prepare: Callable[[bytes], Reply]) -> None:
        super().__init__()
        self._backend = backend
        self._queue = queue
        self._prepare = prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._queue.reserve() as resize:
            self._reply = await self._queue.prepare(self._prepare, await read_body(Request(scope, receive)))
            resize(len(self._reply.choices))
            answer = self._send_stream(send) if self._reply.streamed else self._send_whole(scope, receive, send)
            await race(answer, _client_gone(receive))

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with Generation(self._backend, self._reply.choices) as generation:
            async for _ in generation:
                pass
        await json_response(self._reply.whole())(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        async with Generation(self._backend, self._reply.choices) as generation:
            await generation.admitted(ADMISSION_WAIT_S)
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            try:
                async for advanced in generation:
                    chunks: list[Json] = []
                    for index in advanced:
                        chunks += self._reply.chunks(index)
                    if chunks:
                        await send(_events(chunks))
                closing = self._reply.closing_chunks()
            except Exception as error:
                if not isinstance(error, ApiError | Unavailable):
                    logger.exception("a stream failed")
                closing = [as_api_error(error).body()]
        await send(_events(closing, last=True))


def _events(chunks: Iterable[Json], *, last: bool = False) -> Message:
    body = b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks])
    return {"type": "http.response.body", "body": body + _DONE if last else body, "more_body": not last}


async def _client_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
