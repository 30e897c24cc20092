"""This module lets a stream write a token to its socket without waking its task or passing the ASGI middleware."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from starlette.types import Scope

EXTENSION = "kimi_launch.body_writer"  # in the scope's `extensions`, if the HTTP server offers a `BodyWriter`


class BodyWriter(Protocol):
    """A body writer continues a response whose headers have been sent, and which states no length."""

    def is_ready(self) -> bool:
        """Returns False if the client has fallen behind or left, which only ASGI's `send` deals with."""

    def write(self, data: bytes) -> None:
        """Sends `data`, which must not be empty."""


def body_writer_of(scope: Scope) -> BodyWriter | None:
    writer: BodyWriter | None = scope.get("extensions", {}).get(EXTENSION)
    return writer


class WriteBatch:
    """The batch runs the streams' writes in the next turn of the event loop, as one callback.

    By then the reports that were waiting have been delivered, so the tokens of each stream leave in one write.
    """

    def __init__(self) -> None:
        self._writes: list[Callable[[], None]] = []

    def add(self, write: Callable[[], None]) -> None:
        if not self._writes:
            asyncio.get_running_loop().call_soon(self._run)
        self._writes.append(write)

    def _run(self) -> None:
        writes, self._writes = self._writes, []
        for write in writes:
            write()
