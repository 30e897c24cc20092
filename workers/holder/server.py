"""The holder keeps memory alive by holding a file descriptor of it, so it needs neither torch nor a CUDA context.

Ranks reach it over a Unix socket that has no file. When its process ends, nothing of it is left.
"""

import os
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from typing import NamedTuple

WEIGHTS, DRAFTER_WEIGHTS, HOST_TIER = "weights", "drafter's weights", "host tier"  # the names of what is held


class Held(NamedTuple):
    """This describes a piece of held memory."""

    nbytes: int
    note: bytes = b""  # of its contents, by the rank that filled it. Unpickling its classes would import torch here.


@dataclass(frozen=True)
class HolderClient:
    """A client is a holder's address and secret, with a rank's calls, which may raise `OSError` or `EOFError`."""

    address: str
    secret: bytes = field(repr=False)

    def contents(self) -> dict[str, Held]:
        with self._ask("contents") as connection:
            contents: dict[str, Held] = connection.recv()
            return contents

    def open(self, name: str) -> int:
        """Returns a new descriptor of that memory."""
        with self._ask("open", name) as connection:
            return recv_handle(connection)

    def keep(self, name: str, held: Held, descriptor: int) -> None:
        with self._ask("keep", name, held) as connection:
            send_handle(connection, descriptor, 0)
            connection.recv()

    def drop(self, name: str) -> None:
        with self._ask("drop", name) as connection:
            connection.recv()

    def _ask(self, *message: object) -> Connection:
        connection = Client(self.address, "AF_UNIX", self.secret)
        connection.send(message)
        return connection


class Holder:
    """A holder answers its rank from a thread, for as long as its process lives."""

    def __init__(self) -> None:
        self.client = HolderClient(f"\0kimi-launch-holder-{secrets.token_hex(8)}", secrets.token_bytes(32))
        self.contents: dict[str, Held] = {}
        self._descriptors: dict[str, int] = {}
        self._listener = Listener(self.client.address, "AF_UNIX", authkey=self.client.secret)
        threading.Thread(target=self._serve, name="holder", daemon=True).start()

    def _serve(self) -> None:
        while True:
            with suppress(OSError, EOFError, AuthenticationError, KeyError), self._listener.accept() as connection:
                self._answer(connection)

    def _answer(self, connection: Connection) -> None:
        match connection.recv():
            case ["contents"]:
                connection.send(self.contents)
            case ["open", name]:
                send_handle(connection, self._descriptors[name], 0)
            case ["keep", name, held]:
                descriptor = recv_handle(connection)
                self._drop(name)
                self._descriptors[name], self.contents[name] = descriptor, held
                connection.send(None)
            case ["drop", name]:
                self._drop(name)
                connection.send(None)

    def _drop(self, name: str) -> None:
        if self.contents.pop(name, None):
            os.close(self._descriptors.pop(name))
