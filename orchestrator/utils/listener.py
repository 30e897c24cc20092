"""The HTTP port is claimed before anything slow happens, and opened when there is something to answer with."""

import errno
import socket
from typing import Any

from kimi_launch.orchestrator.utils.addresses import host_and_port, resolve
from kimi_launch.workers.spec.errors import LaunchError

_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def claim_port(host: str, port: int) -> socket.socket:
    """Returns a bound socket. Until `open_port`, clients are refused instead of being left to wait."""
    try:
        family, address = resolve(host, port)
    except (OSError, UnicodeError):
        raise LaunchError(f"cannot listen on {host!r}: no such address; choose one with --host") from None
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    if family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)  # so that "::" is every address
    try:
        _bind(listener, address)
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(
                f"port {port} on {host} is already in use; choose another with --port (0 takes any free one)"
            ) from None
        raise LaunchError(f"cannot listen on {host} port {port}: {error.strerror}; change --host or --port") from None
    return listener


def open_port(fd: int) -> socket.socket:
    listener = socket.socket(fileno=fd)
    _allow_reuse(listener)  # so that our connections will not be in the next server's way
    try:
        listener.listen()
    except OSError:
        port = listener.getsockname()[1]
        raise LaunchError(f"port {port} was taken during start-up; choose another with --port") from None
    return listener


def url_of(listener: socket.socket, node_address: str | None = None) -> str:
    """Returns the server's URL. One that listens on every address is named by `node_address`, or else by loopback."""
    host, port = listener.getsockname()[:2]
    if node_address is not None and host in _LOOPBACK_FOR_WILDCARD:
        host = node_address
    return f"http://{host_and_port(_LOOPBACK_FOR_WILDCARD.get(host, host), port)}"


def _bind(listener: socket.socket, address: tuple[Any, ...]) -> None:
    """Binds exclusively if possible: with SO_REUSEADDR, a second launch could bind the port too until we listen."""
    try:
        listener.bind(address)
    except OSError:  # perhaps only an earlier server's closed connections, which linger for a minute
        _allow_reuse(listener)
        listener.bind(address)


def _allow_reuse(listener: socket.socket) -> None:
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
