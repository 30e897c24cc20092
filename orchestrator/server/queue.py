"""The limit on how much work may wait."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kimi_launch.orchestrator.server.errors import ApiError

RETRY_AFTER_S = 1


class RequestQueue:
    """Counts sequences from before a body is read until their reply has gone. For the event loop's thread."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._taken = 0

    @contextmanager
    def place(self) -> Iterator[Callable[[int], None]]:
        """Room for one sequence. Yields the way to say how many the request has turned out to hold."""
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
