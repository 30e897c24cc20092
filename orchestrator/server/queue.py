"""This module limits how many sequences may wait, and prepares requests off the event loop."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from anyio import CapacityLimiter, to_thread

from kimi_launch.orchestrator.server.errors import ApiError

RETRY_AFTER_S = 1
SLOW_THREADS = 16
SLOW_BODY_BYTES = 2**20
MAX_UNPREPARED_BYTES = 2 * 2**30  # of the bodies that have arrived, and wait for a thread or are in one

Prepared = TypeVar("Prepared")


class RequestQueue:
    """The queue counts sequences from when a body has arrived until their reply has gone.

    A body that is still on its way takes no room, so a slow client cannot fill the queue. Only the event loop's thread
    may use it.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._taken = 0
        self._unprepared_bytes = 0
        self._slow_threads = CapacityLimiter(SLOW_THREADS)
        self._turns = asyncio.Lock()

    async def prepare(self, work: Callable[[bytes], Prepared], body: bytes) -> Prepared:
        """Runs `work` in a thread, so that no stream stalls.

        Large bodies and images share a few threads, and leave the rest free.
        """
        large = len(body) > SLOW_BODY_BYTES
        if large and self._unprepared_bytes + len(body) > MAX_UNPREPARED_BYTES:
            raise _queue_full(f"{self._unprepared_bytes // 2**20} MiB of requests wait to be read; try again shortly")
        limiter = self._slow_threads if large or b'"image' in body else None
        with self.reserve() as resize:
            resize(1)
            self._unprepared_bytes += len(body)
            try:
                return await to_thread.run_sync(work, body, limiter=limiter)
            finally:
                self._unprepared_bytes -= len(body)

    async def take_turn(self) -> None:
        """Lets the other streams run between two batches of a long reply, however many such replies there are."""
        async with self._turns:
            await asyncio.sleep(0)

    @contextmanager
    def reserve(self) -> Iterator[Callable[[int], None]]:
        """Refuses at once if the queue is full. Yields a function that takes room for a number of sequences."""
        held = 0

        def resize(sequences: int) -> None:
            nonlocal held
            others = self._taken - held
            self._require_room(others, sequences)
            self._taken, held = others + sequences, sequences

        self._require_room(self._taken, 1)
        try:
            yield resize
        finally:
            self._taken -= held

    def _require_room(self, others: int, sequences: int) -> None:
        if others and others + sequences > self._limit:  # alone, any request gets in: a retry could not help it
            raise _queue_full(
                f"the queue is full ({others} of {self._limit} sequences); try again shortly, or raise "
                "server.max_queued_requests"
            )


def _queue_full(message: str) -> ApiError:
    return ApiError(message, status=429, code="queue_full", headers={"Retry-After": str(RETRY_AFTER_S)})
