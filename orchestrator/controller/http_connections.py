"""This module keeps slow and silent clients from using up the server's connections and memory.

uvicorn limits only the wait between two requests. The rest is added here, around its HTTP/1.1 protocol.
"""

import asyncio
import ctypes
import logging
import socket
from collections import OrderedDict
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Protocol, cast

import h11
from starlette.types import Scope
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.h11_impl import H11Protocol

from kimi_launch.orchestrator.server import direct_writes
from kimi_launch.orchestrator.server.body import MAX_BODY_BYTES
from kimi_launch.orchestrator.server.error_responses import error_response, id_headers
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.server.queue import RETRY_AFTER_S
from kimi_launch.orchestrator.server.records import record_of

logger = logging.getLogger(__name__)

_CHECKS_PER_TIMEOUT = 12

# `socket.send` gives up the GIL. While a thread prepares a request, each token would wait a switch interval for it.
_send_with_gil = ctypes.PyDLL(None).send
_send_with_gil.argtypes = ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int
_send_with_gil.restype = ctypes.c_ssize_t
_SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


@dataclass(frozen=True, kw_only=True)
class ConnectionLimits:
    """These limits bound what clients can hold while the server waits for them."""

    timeout_s: float = 60  # how far a client may fall behind `min_bytes_per_s`, in sending or in reading
    min_bytes_per_s: int = 4096
    max_waiting: int = 8192  # connections without a whole request
    max_partial_bytes: int = 2 * 2**30  # of requests that are still arriving


class Droppable(Protocol):
    """This is a `Connection`, or a socket whose TLS handshake has not ended."""

    def drop(self, status: int, reason: str) -> None: ...


class Connections:
    """This class counts a server's connections. Past a limit, it drops the waiting one that has been silent longest.

    A connection is waiting while it has no whole request. One whose request is being answered is never dropped here.
    """

    def __init__(self, limits: ConnectionLimits, max_open: int) -> None:
        self.limits = limits
        self._max_open = max_open
        self._open: set[Droppable] = set()
        self._waiting: OrderedDict[Droppable, int] = OrderedDict()  # with the bytes received; longest silent first
        self._partial_bytes = 0

    def add(self, connection: Droppable) -> None:
        self._open.add(connection)
        self.mark_waiting(connection)
        if len(self._open) > self._max_open:
            next(iter(self._waiting)).drop(503, f"the limit on open files allows {self._max_open:,} connections")

    def remove(self, connection: Droppable) -> None:
        self._open.discard(connection)
        self.unmark_waiting(connection)

    def mark_waiting(self, connection: Droppable, new_bytes: int = 0) -> None:
        if connection not in self._open:
            return
        received = self._waiting.pop(connection, 0)
        new_bytes = min(new_bytes, MAX_BODY_BYTES - received)  # any more are discarded, and must push nobody out
        self._waiting[connection] = received + new_bytes
        self._partial_bytes += new_bytes
        if len(self._waiting) > self.limits.max_waiting:
            next(iter(self._waiting)).drop(503, f"over {self.limits.max_waiting:,} connections have no request")
        while self._partial_bytes > self.limits.max_partial_bytes:
            silent_longest = next(each for each, held in self._waiting.items() if held)
            silent_longest.drop(503, "too many large requests are arriving at once")

    def unmark_waiting(self, connection: Droppable) -> None:
        self._partial_bytes -= self._waiting.pop(connection, 0)


class _SocketWriter:
    """This `BodyWriter` writes to a socket without TLS. h11 need not see the data, which cannot change its state.

    The descriptor is valid while the writer is ready, since the transport marks itself as closing before it closes.
    """

    __slots__ = ("_chunked", "_fd", "_flow", "_transport")

    def __init__(self, transport: asyncio.Transport, flow: FlowControl, *, chunked: bool) -> None:
        self._transport = transport
        self._flow = flow
        self._chunked = chunked
        self._fd: int = transport.get_extra_info("socket").fileno()

    def is_ready(self) -> bool:
        return not (self._flow.write_paused or self._transport.is_closing())

    def write(self, data: bytes) -> None:
        if self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        sent = 0
        if not self._transport.get_write_buffer_size():
            sent = max(_send_with_gil(self._fd, data, len(data), _SEND_FLAGS), 0)
        if sent < len(data):
            self._transport.write(data[sent:])  # It waits for room, or meets the error itself.


class _TlsWriter:
    """This `BodyWriter` writes through the transport that encrypts, which is late to learn that its socket closed."""

    __slots__ = ("_chunked", "_flow", "_socket", "_transport")

    def __init__(
        self, transport: asyncio.Transport, socket_transport: asyncio.Transport, flow: FlowControl, *, chunked: bool
    ) -> None:
        self._transport, self._socket, self._flow, self._chunked = transport, socket_transport, flow, chunked

    def is_ready(self) -> bool:
        return not (self._flow.write_paused or self._transport.is_closing() or self._socket.is_closing())

    def write(self, data: bytes) -> None:
        self._transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunked else data)


class Connection(H11Protocol):
    """A connection is dropped if its client sends a request, or reads a reply, too slowly.

    The client has an allowance of time, which runs down while the server waits for it, and which each byte tops up.
    Silence thus ends a connection after `timeout_s`, and a trickle soon after that.
    """

    def __init__(
        self, connections: Connections, under_tls: asyncio.Transport | None = None, **uvicorn_arguments: Any
    ) -> None:
        """`under_tls` is the socket's own transport. Only its buffer shows how fast a client with TLS reads."""
        super().__init__(**uvicorn_arguments)
        self._under_tls = under_tls
        self._connections = connections
        self._limits = connections.limits
        self._check_interval_s = self._limits.timeout_s / _CHECKS_PER_TIMEOUT
        self._allowance_s = self._limits.timeout_s
        self._unsent_bytes = 0  # at the last check

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._socket = self._under_tls or transport
        self._next_check = self.loop.call_later(self._check_interval_s, self._check)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        self._connections.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._top_up(len(data))
        self._report(len(data))

    def handle_events(self) -> None:
        earlier_scope = self.scope
        super().handle_events()
        if self.scope is not earlier_scope:  # The request's task has not started yet.
            chunked = self.scope["http_version"] >= "1.1"  # This is h11's rule. Some proxies still speak HTTP/1.0.
            writer = (
                _TlsWriter(self.transport, self._socket, self.flow, chunked=chunked)
                if self._under_tls
                else _SocketWriter(self._socket, self.flow, chunked=chunked)
            )
            cast(Scope, self.scope).setdefault("extensions", {})[direct_writes.EXTENSION] = writer

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._allowance_s = self._limits.timeout_s
        self._connections.unmark_waiting(self)
        self._report(0)

    def resume_writing(self) -> None:
        super().resume_writing()
        low, high = self._socket.get_write_buffer_limits()
        self._top_up(max(self._unsent_bytes, high) - low)
        self._unsent_bytes = 0

    def drop(self, status: int, reason: str) -> None:
        """Closes the connection at once. The client is told why, if it has begun a request that has no reply yet."""
        logger.warning("dropped the connection from %s: %s", self.client and self.client[0], reason)
        is_open = not self.transport.is_closing()
        if is_open and self.conn.our_state is h11.SEND_RESPONSE:
            self.transport.write(_refusal(cast(Scope, self.scope), status, reason))
        elif is_open and self.conn.our_state is h11.IDLE and self.conn.trailing_data[0]:
            self.transport.write(_refusal({"path": ""}, status, reason))  # The headers have not ended.
        self._connections.remove(self)
        self._socket.abort()

    def _report(self, new_bytes: int) -> None:
        # TLS keeps a socket that is closing until the client has agreed, which it may never do.
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY) or (self._under_tls and self.transport.is_closing()):
            self._connections.mark_waiting(self, new_bytes)
        else:
            self._connections.unmark_waiting(self)

    def _top_up(self, moved_bytes: int) -> None:
        earned_s = moved_bytes / self._limits.min_bytes_per_s
        self._allowance_s = min(self._allowance_s + earned_s, self._limits.timeout_s)

    def _check(self) -> None:
        """Counts checks instead of reading a clock, so that a pause of the server is not held against a client."""
        self._next_check = self.loop.call_later(self._check_interval_s, self._check)
        unsent_bytes = self._socket.get_write_buffer_size()
        self._top_up(max(self._unsent_bytes - unsent_bytes, 0))
        self._unsent_bytes = unsent_bytes
        if not (unsent_bytes or self._owes_request()):
            self._allowance_s = self._limits.timeout_s
            return
        self._allowance_s -= self._check_interval_s
        if self._allowance_s < self._check_interval_s / 2:
            what = "the reply was read" if unsent_bytes else "the request was sent"
            self.drop(408, f"{what} too slowly; keep up {self._limits.min_bytes_per_s:,} bytes a second")

    def _owes_request(self) -> bool:
        if self.conn.their_state is h11.IDLE:
            return self.timeout_keep_alive_task is None  # between requests, that timer is in charge
        return self.conn.their_state is h11.SEND_BODY and not self.flow.read_paused


def _refusal(scope: Scope, status: int, reason: str) -> bytes:
    body = error_response(scope, ApiError(reason, status=status)).body
    record_of(scope).status = status
    ids = "".join(f"{name.decode()}: {value.decode()}\r\n" for name, value in id_headers(scope))
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\ncontent-type: application/json\r\n{ids}"
        f"content-length: {len(body)}\r\nretry-after: {RETRY_AFTER_S}\r\nconnection: close\r\n\r\n"
    ).encode() + body
