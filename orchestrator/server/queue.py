"""This module limits how many sequences may wait, and prepares requests off the event loop."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from anyio import CapacityLimiter, to_thread

from kimi_launch.orchestrator.server.direct_writes import WriteBatch
from kimi_launch.orchestrator.server.errors import ApiError

RETRY_AFTER_S = 1
# The event loop takes turns at the GIL with every thread that runs Python, so long texts get few threads.
LARGE_BODY_BYTES, LARGE_BODY_THREADS = 2**20, 2
MEDIUM_BODY_BYTES, MEDIUM_BODY_THREADS = 2**16, 2
IMAGE_THREADS = 16  # They mostly wait for a download, or decode without the GIL.
MAX_UNPREPARED_BYTES = 2 * 2**30  # of the bodies that have arrived, and wait for a thread or are in one

_IMAGE = b'"image'  # It begins the name of an image's field or type, in every protocol.
_SCAN_BYTES = 2**19  # in one turn of the event loop

Prepared = TypeVar("Prepared")


class RequestQueue:
    """The queue counts sequences from when a body has arrived until their reply has gone.

    A body that is still on its way takes no room, so a slow client cannot fill the queue. Nor do sequences take room
    from those of an earlier priority, until there are twice the limit in all. Only the event loop's thread may use it.
    """

    def __init__(self, limit: int, *, allow_priority: bool = False) -> None:
        self.writes = WriteBatch()  # All of the server's streams share it.
        self._limit = limit
        self._first_priority = -math.inf if allow_priority else 0  # that a request may turn out to have
        self._taken = Counter[int]()  # sequences, by priority
        self._unprepared_bytes = 0
        self._large_threads = CapacityLimiter(LARGE_BODY_THREADS)
        self._medium_threads = CapacityLimiter(MEDIUM_BODY_THREADS)
        self._image_threads = CapacityLimiter(IMAGE_THREADS)
        self._turns = asyncio.Lock()

    async def prepare(self, work: Callable[[bytes], Prepared], body: bytes) -> Prepared:
        """Runs `work` in a thread, so that no stream stalls."""
        if len(body) > LARGE_BODY_BYTES and self._unprepared_bytes + len(body) > MAX_UNPREPARED_BYTES:
            raise _queue_full(f"{self._unprepared_bytes // 2**20} MiB of requests wait to be read; try again shortly")
        self._require_room(1, self._first_priority)
        with self._holding(1, priority=0):
            self._unprepared_bytes += len(body)
            try:
                return await to_thread.run_sync(work, body, limiter=await self._threads_for(body))
            finally:
                self._unprepared_bytes -= len(body)

    async def take_turn(self) -> None:
        """Lets the other streams run between two batches of a long reply, however many such replies there are."""
        async with self._turns:
            await asyncio.sleep(0)

    @contextmanager
    def reserve(self) -> Iterator[Callable[[int, int], None]]:
        """Refuses at once if the queue is full for any request. Yields a function that takes room, to be called once.

        The function's arguments are the number of sequences and their priority.
        """
        with ExitStack() as held:

            def take(sequences: int, priority: int) -> None:
                self._require_room(sequences, priority)
                held.enter_context(self._holding(sequences, priority))

            self._require_room(1, self._first_priority)
            yield take

    async def _threads_for(self, body: bytes) -> CapacityLimiter | None:
        """Each kind of body has its own threads, so that none waits behind a slower kind."""
        for first in range(0, len(body), _SCAN_BYTES):
            if first:
                await self.take_turn()
            if body.find(_IMAGE, first, first + _SCAN_BYTES + len(_IMAGE)) >= 0:
                return self._image_threads
        if len(body) > LARGE_BODY_BYTES:
            return self._large_threads
        return self._medium_threads if len(body) > MEDIUM_BODY_BYTES else None

    @contextmanager
    def _holding(self, sequences: int, priority: int) -> Iterator[None]:
        self._taken[priority] += sequences
        try:
            yield
        finally:
            self._taken[priority] -= sequences
            if not self._taken[priority]:
                del self._taken[priority]

    def _require_room(self, sequences: int, priority: float) -> None:
        ahead = sum(count for other, count in self._taken.items() if other <= priority)
        for others, limit in ((ahead, self._limit), (self._taken.total(), 2 * self._limit)):
            if others and others + sequences > limit:  # alone, any request gets in: a retry could not help it
                raise _queue_full(
                    f"the queue is full ({others} of {limit} sequences); try again shortly, or raise "
                    "server.max_queued_requests"
                )


def _queue_full(message: str) -> ApiError:
    return ApiError(message, status=429, code="queue_full", headers={"Retry-After": str(RETRY_AFTER_S)})
