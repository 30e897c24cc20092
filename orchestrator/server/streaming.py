"""This module sends a reply, whole or as server-sent events, for as long as the client stays."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Protocol

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kimi_launch.orchestrator.backend import Unavailable
from kimi_launch.orchestrator.monitoring.monitor import Monitor
from kimi_launch.orchestrator.monitoring.request_record import RequestRecord
from kimi_launch.orchestrator.server.affinity import session_in_headers
from kimi_launch.orchestrator.server.body import read_body
from kimi_launch.orchestrator.server.direct_writes import BodyWriter, body_writer_of
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.server.generation import Choice, Generation, Submit
from kimi_launch.orchestrator.server.json_pieces import batches, encode_pieces
from kimi_launch.orchestrator.server.queue import RequestQueue
from kimi_launch.orchestrator.server.records import note_choices, note_failure, record_of
from kimi_launch.orchestrator.utils.racing import race

logger = logging.getLogger(__name__)

# A stream's headers wait this long, so that a refusal can be a 503, which clients know to retry.
ADMISSION_WAIT_S = 0.1
# A stream that has sent nothing for one such period gets a keep-alive, so no silence lasts longer than two.
KEEP_ALIVE_S = 5.0

STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_RAW_STREAM_HEADERS = [(name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()]

Json = dict[str, Any]

encode_json = msgspec.json.encode


class Reply(Protocol):
    """A reply writes what its choices have gathered in one protocol: as JSON, or as the bytes of a stream.

    The JSON may hold a `LongValue`, and the bytes may come in pieces.
    """

    @property
    def choices(self) -> Sequence[Choice]: ...

    @property
    def streamed(self) -> bool: ...

    def whole(self) -> Json: ...

    def opening(self) -> bytes:
        """Returns the events that go out with the headers, when the request may still be waiting in the queue."""

    def advance(self, index: int) -> bytes | Iterator[bytes]:
        """Returns the events for what that choice has gathered since the last call. It runs for every token."""

    def keep_alive(self) -> bytes:
        """Returns an event that adds nothing to the answer, and keeps clients and proxies from giving up."""

    def closing(self) -> bytes: ...

    def failure(self, error: Exception, request_id: str) -> bytes:
        """Returns the events that end the stream in place of `closing`."""


def json_response(content: Json) -> Response:
    return Response(encode_json(content), media_type="application/json")


def named_event(event: Json) -> bytes:
    """Returns a server-sent event that is named after its `type`, as in the Messages and Responses APIs."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode_json(event))


class LongJsonResponse(Response):
    """This response encodes its JSON only as fast as the client reads it, and lets other streams run meanwhile."""

    def __init__(self, content: Json, queue: RequestQueue) -> None:
        super().__init__()
        self._batches = batches(encode_pieces(content))
        self._queue = queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await race(self.send_with(send), _client_gone(receive))

    async def send_with(self, send: Send) -> None:
        headers = [(b"content-type", b"application/json")]
        for number, (body, more) in enumerate(self._batches):
            if number == 0:
                length = [] if more else [(b"content-length", b"%d" % len(body))]
                await send({"type": "http.response.start", "status": 200, "headers": headers + length})
            await send({"type": "http.response.body", "body": body, "more_body": more})
            if more:
                await self._queue.take_turn()


class GeneratedResponse(Response):
    """This response reads the request, generates, and aborts the generation if the client leaves.

    Starlette itself notices a client leaving only during a stream, and not while a whole reply is awaited. `prepare`
    may return a finished response, which is then sent as it is.
    """

    def __init__(self, monitor: Monitor, queue: RequestQueue, prepare: Callable[[bytes], Reply | Response]) -> None:
        super().__init__()
        self._monitor = monitor
        self._queue = queue
        self._prepare = prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._queue.reserve() as take_room:
            reply = await self._queue.prepare(self._prepare, await read_body(Request(scope, receive)))
            if isinstance(reply, Response):
                await reply(scope, receive, send)
                return
            take_room(len(reply.choices), reply.choices[0].request.priority)
            if (session := session_in_headers(scope)) is not None:
                for choice in reply.choices:
                    choice.request = replace(choice.request, session=session)
            record = record_of(scope)
            record.stream, record.prepare_s = reply.streamed, record.elapsed_s()
            submit = partial(self._monitor.submit, record)
            if reply.streamed:
                answer = _EventStream(submit, reply, self._queue, send, body_writer_of(scope)).run(record)
            else:
                answer = self._send_whole(submit, reply, send)
            try:
                await race(answer, _client_gone(receive))
            finally:
                note_choices(record, reply.choices)

    async def _send_whole(self, submit: Submit, reply: Reply, send: Send) -> None:
        async with Generation(submit, reply.choices) as generation:
            await generation.finished()
        await LongJsonResponse(reply.whole(), self._queue).send_with(send)


class _EventStream:
    """An event stream sends one streamed reply, from its headers to its last event.

    While its task is idle and its client keeps up, a lone choice's tokens are written directly, and the task sleeps on.
    """

    __slots__ = ("_generation", "_idle", "_ping_due", "_queue", "_reply", "_send", "_silent", "_unsent", "_writer")

    def __init__(
        self, submit: Submit, reply: Reply, queue: RequestQueue, send: Send, writer: BodyWriter | None
    ) -> None:
        self._generation = Generation(submit, reply.choices, self._on_advance)
        self._reply = reply
        self._queue = queue
        self._send = send
        self._writer = writer if len(reply.choices) == 1 else None  # Several share one wake-up and one write.
        self._unsent: Iterator[tuple[bytes, bool]] = iter(())  # the batches that a direct write has left to the task
        self._idle = False
        self._silent = False  # in this period of `KEEP_ALIVE_S`
        self._ping_due = False

    async def run(self, record: RequestRecord) -> None:
        async with self._generation:
            await self._generation.admitted(ADMISSION_WAIT_S)
            await self._send({"type": "http.response.start", "status": 200, "headers": [*_RAW_STREAM_HEADERS]})
            try:
                await self._write(self._reply.opening())
                await race(self._relay(), self._watch_silence())
                ending = self._reply.closing()
            except Exception as error:
                if not isinstance(error, ApiError | Unavailable):
                    logger.exception("the stream of request %s failed", record.request_id)
                note_failure(record, error)
                ending = self._reply.failure(error, record.request_id)
                error.__traceback__ = None  # Its frames would keep the prompts in a cycle.
        await self._send({"type": "http.response.body", "body": ending, "more_body": False})

    async def _relay(self) -> None:
        while self._generation.has_more():
            if not self._generation.advanced:
                await self._sleep()
            for events, more in chain(self._unsent, batches(self._pieces(self._generation.take()))):
                await self._write(events)
                if more:
                    await self._queue.take_turn()
            if self._ping_due:
                await self._write(self._reply.keep_alive())

    async def _sleep(self) -> None:
        self._idle = True
        try:
            await self._generation.wait()
        finally:
            self._idle = False

    def _on_advance(self) -> None:
        if self._idle and self._writer:
            self._queue.writes.add(self._write_directly)
        else:
            self._generation.wake()

    def _write_directly(self) -> None:
        generation, writer = self._generation, self._writer
        if not generation.advanced:
            return
        if not (self._idle and writer and writer.is_ready()):
            generation.wake()
            return
        try:
            events = self._reply.advance(generation.advanced.pop())
            if not isinstance(events, bytes):
                events = self._first_batch(events)
            if events:
                self._silent = self._ping_due = False
                writer.write(events)
        except Exception as error:
            generation.fail(error)

    def _first_batch(self, pieces: Iterator[bytes]) -> bytes:
        """Leaves any further batches to the task, which waits for the client and lets other streams run."""
        self._unsent = batches(pieces)
        events, more = next(self._unsent)
        if more:
            self._idle = False
            self._generation.wake()
        return events

    def _pieces(self, advanced: Iterable[int]) -> Iterator[bytes]:
        for events in map(self._reply.advance, advanced):
            yield from (events,) if isinstance(events, bytes) else events

    async def _watch_silence(self) -> None:
        while True:
            self._silent = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._silent:
                self._ping_due = True  # `_relay` sends it, so that it cannot come in the middle of a long event.
                self._generation.wake()

    async def _write(self, events: bytes) -> None:
        if events:
            self._silent = self._ping_due = False
            await self._send({"type": "http.response.body", "body": events, "more_body": True})


async def _client_gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
