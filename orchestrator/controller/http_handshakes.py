"""This module starts TLS on each accepted socket.

With uvicorn's own TLS, a socket is unseen until its handshake has ended, so no limit on connections could count it.
"""

import asyncio
import logging
import ssl
from typing import Any, cast

from kimi_launch.orchestrator.controller.http_connections import Connection, Connections

logger = logging.getLogger(__name__)


class Handshake(asyncio.Protocol):
    """A handshake counts as a connection without a request, until it hands its socket to a `Connection`."""

    def __init__(self, connections: Connections, context: ssl.SSLContext, **uvicorn_arguments: Any) -> None:
        self._connections, self._context, self._uvicorn_arguments = connections, context, uvicorn_arguments
        self._early_data = bytearray()  # A request may arrive in one read with the end of the handshake.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._peer = (transport.get_extra_info("peername") or [None])[0]
        self._task = asyncio.create_task(self._start_tls())  # It begins before the loop first reads the socket.
        self._connections.add(self)

    def data_received(self, data: bytes) -> None:
        self._early_data += data

    def drop(self, status: int, reason: str) -> None:
        logger.warning("dropped the connection from %s: %s", self._peer, reason)
        self._connections.remove(self)
        self._socket.abort()

    async def _start_tls(self) -> None:
        if self._socket.is_closing():
            return
        timeout_s = self._connections.limits.timeout_s
        try:
            encrypted = await asyncio.get_running_loop().start_tls(
                self._socket,
                self,
                self._context,
                server_side=True,
                ssl_handshake_timeout=timeout_s,
                ssl_shutdown_timeout=timeout_s,
            )
        except ConnectionResetError:  # Load balancers check a port by connecting and leaving.
            return
        except OSError as error:
            logger.warning("the TLS handshake with %s failed: %s", self._peer, error)
            return
        finally:
            self._connections.remove(self)
        if encrypted is None or encrypted.is_closing() or self._socket.is_closing():
            return
        connection = Connection(self._connections, self._socket, **self._uvicorn_arguments)
        encrypted.set_write_buffer_limits(*reversed(self._socket.get_write_buffer_limits()))
        encrypted.set_protocol(connection)
        connection.connection_made(encrypted)
        if self._early_data:
            connection.data_received(bytes(self._early_data))
