"""Ports for sockets that cannot take port 0, since each replica adds its number."""

import socket
from contextlib import ExitStack, suppress


def free_ports(count):
    """The first of `count` consecutive ports on loopback that are free now."""
    while True:
        with ExitStack() as held, suppress(OSError, OverflowError):
            first = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def tcp(port):
    return f"tcp://127.0.0.1:{port}"
