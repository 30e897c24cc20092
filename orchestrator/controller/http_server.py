"""The HTTP server runs inside the controller's event loop."""

import asyncio
import logging
import resource
import socket
import ssl
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import cast

import psutil
import uvicorn
from starlette.types import ASGIApp

from kimi_launch.orchestrator.controller import http_connections, http_handshakes
from kimi_launch.orchestrator.controller.http_connections import Connection, ConnectionLimits, Connections
from kimi_launch.orchestrator.controller.http_handshakes import Handshake
from kimi_launch.orchestrator.utils.log_throttle import throttled

_KEEP_ALIVE_S = 120  # longer than clients keep an idle connection, so that they never reuse a closed one
_SHUTDOWN_S = 2  # for the last replies to leave
# After each system call the event loop waits this long for the GIL, for each thread that is preparing a request.
_SWITCH_INTERVAL_S = 0.0005
_BACKLOG = 4096
_ACCEPTS_PER_TURN = 32  # of the event loop; a connection is counted, and another closed for it, three turns later
_SPARE_FILES = 4 * _ACCEPTS_PER_TURN + 128  # for those, and for the ranks' connections, logs and images

_TCP_OPTIONS = {
    socket.TCP_NODELAY: 1,
    # A peer that has vanished is noticed within a minute, whether or not anything is being sent to it.
    socket.TCP_KEEPIDLE: 30,
    socket.TCP_KEEPINTVL: 10,
    socket.TCP_USER_TIMEOUT: 60_000,
    socket.TCP_NOTSENT_LOWAT: 2**17,  # else megabytes in the kernel would hide how fast a client reads
}


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the controller handles them

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or []:
            listener.listen(_BACKLOG)  # asyncio has one setting for this and for the accepts in a turn


@asynccontextmanager
async def serving_http(
    app: ASGIApp, listener: socket.socket, limits: ConnectionLimits | None = None, *, tls: ssl.SSLContext | None = None
) -> AsyncIterator[None]:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)  # connections inherit these options
    for option, value in _TCP_OPTIONS.items():
        listener.setsockopt(socket.IPPROTO_TCP, option, value)
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    connections = Connections(limits or ConnectionLimits(), _make_room_for_connections())
    config = uvicorn.Config(
        app,
        http=cast(
            type[asyncio.Protocol], partial(Handshake, connections, tls) if tls else partial(Connection, connections)
        ),
        ws="none",
        backlog=_ACCEPTS_PER_TURN,
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_SHUTDOWN_S,
    )
    server = _EmbeddedServer(config)
    libraries = logging.getLogger("uvicorn.error"), logging.getLogger("asyncio")
    with throttled(http_connections.logger, http_handshakes.logger, *libraries):
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield
        finally:
            server.should_exit = True
            await task


def _make_room_for_connections() -> int:
    """Raises the limit on open files as far as it goes, and returns how many connections fit under it."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    free = limit - psutil.Process().num_fds()
    return max(free - _SPARE_FILES, free // 4)
