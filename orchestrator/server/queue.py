"""This module limits how many sequences may wait, and prepares requests off the event loop."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from anyio import CapacityLimiter, to_thread

from kimi_launch.orchestrator.server.errors import ApiError

RETRY_AFTER_S = 1
SLOW_THREADS = 16
SLOW_BODY_BYTES = 2**20

Prepared = TypeVar("Prepared")


class RequestQueue:
    """The queue counts sequences from before a body is read until their reply has gone.

    Only the event loop's thread may use it.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._taken = 0
        self._slow_threads = CapacityLimiter(SLOW_THREADS)

    async def prepare(self, work: Callable[[bytes], Prepared], body: bytes) -> Prepared:
        """Runs `work` in a thread, so that no stream stalls.

        Large bodies and images share a few threads, and leave the rest free.
        """
        slow = len(body) > SLOW_BODY_BYTES or b'"image' in body
        return await to_thread.run_sync(work, body, limiter=self._slow_threads if slow else None)

    @contextmanager
    def reserve(self) -> Iterator[Callable[[int], None]]:
        """Reserves room for one sequence, and yields a function to call once the real number is known."""
        held = 0

        def resize(sequences: int) -> None:
            nonlocal held
            others = self._taken - held
            if others and others + sequences > self._limit:  # alone, any request gets in: a retry could not help it
                raise ApiError(
                    f"the queue is full ({others} of {self._limit} sequences); try again shortly, or raise "
                    "server.max_queued_requests",
                    status=429,
                    code="queue_full",
                    headers={"Retry-After": str(RETRY_AFTER_S)},
                )
            self._taken, held = others + sequences, sequences

        try:
            resize(1)
            yield resize
        finally:
            self._taken -= held
