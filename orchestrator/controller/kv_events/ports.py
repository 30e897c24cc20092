"""This module binds the ports of the KV events, or says in one line why that cannot be done."""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from kimi_launch.orchestrator.recipe.endpoint import Endpoint
from kimi_launch.orchestrator.recipe.schema import KvEvents
from kimi_launch.orchestrator.utils.addresses import resolve
from kimi_launch.workers.spec.errors import LaunchError


def require_ports(config: KvEvents, replicas: int) -> None:
    """Tries each port now, since the controller binds them only once Ray is up and the weights are fetched."""
    for key, first in config.bound_endpoints().items():
        for endpoint in map(first.shifted, range(replicas)):
            with binding(key, endpoint) as address:
                family = socket.AF_INET6 if address.ipv6 else socket.AF_INET
                socket.create_server((address.host, address.port), family=family).close()


@contextmanager
def binding(key: str, endpoint: Endpoint) -> Iterator[Endpoint]:
    """Gives the endpoint by number, as ZeroMQ binds no host name, and explains the block's failure to bind it."""
    host, port = endpoint.host, endpoint.port
    try:
        _, address = resolve("0.0.0.0" if host == "*" else host, port)
    except (OSError, UnicodeError):
        raise LaunchError(f"cannot listen on {host!r}: no such address; change kv_events.{key}") from None
    try:
        yield Endpoint(str(address[0]), port)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(f"port {port} on {host} is already in use; change kv_events.{key}") from None
        reason = os.strerror(error.errno or 0)
        raise LaunchError(f"cannot listen on {host} port {port}: {reason}; change kv_events.{key}") from None
