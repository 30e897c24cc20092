"""Which units of a pool are free."""

from collections.abc import Iterable

from kimi_launch.workers.spec.cache import RESERVED


class FreeList:
    """Hands out `capacity` numbers that follow `after`. The last returned goes first, as its memory is warm."""

    def __init__(self, capacity: int, after: int = RESERVED) -> None:
        self.capacity = capacity
        self._free = list(range(after + capacity, after, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def used(self) -> int:
        return self.capacity - self.free

    def take(self, count: int) -> list[int]:
        return [self._free.pop() for _ in range(count)]

    def give_back(self, units: Iterable[int]) -> None:
        self._free += units
