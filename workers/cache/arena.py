"""Which bytes of the host tier are free."""

from typing import NamedTuple

from kimi_launch.workers.spec.cache import unit_bytes
from kimi_launch.workers.spec.memory import host_page_bytes
from kimi_launch.workers.spec.settings import EngineSettings

Extents = tuple[tuple[int, int], ...]  # (offset, size) runs in a rank's host buffer


class Arena:
    """One buffer for units of any size. A unit may lie in several runs, so free bytes are never unusable."""

    def __init__(self, size: int) -> None:
        self.size = self.free = size
        self._end_of = {0: size}  # each free run, by its start
        self._start_of = {size: 0}

    def take(self, size: int) -> Extents:
        self.free -= size
        runs = []
        while size:
            start, end = self._end_of.popitem()
            del self._start_of[end]
            taken = min(size, end - start)
            runs.append((start, taken))
            size -= taken
            if start + taken < end:
                self._add(start + taken, end)
        return tuple(runs)

    def give_back(self, extents: Extents) -> None:
        for start, size in extents:
            self.free += size
            end = start + size
            if end in self._end_of:
                end = self._end_of.pop(end)
                del self._start_of[end]
            self._add(self._start_of.pop(start, start), end)

    def _add(self, start: int, end: int) -> None:
        self._end_of[start], self._start_of[end] = end, start


class HostCopy(NamedTuple):
    """Where a page or a checkpoint lies on the host."""

    owner: int | None  # a page's; None for a checkpoint, of which every rank has its own part
    extents: tuple[Extents, ...]  # for the ranks of each owner


class HostSpace:
    """The host buffers of a replica's ranks. Those of one owner hold the same units, at the same offsets."""

    def __init__(self, settings: EngineSettings) -> None:
        self._arenas = [Arena(settings.host_cache_bytes) for _ in range(settings.layout.context_ranks)]
        self._ranks_each = settings.layout.page_holders
        self._page_bytes = host_page_bytes(settings)
        self._state_bytes = unit_bytes(settings, "mamba")

    @property
    def used_bytes(self) -> int:
        return self._ranks_each * sum(arena.size - arena.free for arena in self._arenas)

    def could_hold(self, pages: int) -> bool:
        """A prefix of that many pages and its checkpoint, were all else dropped."""
        return -(-pages // len(self._arenas)) * self._page_bytes + self._state_bytes <= self._arenas[0].size

    def take(self, owner: int | None) -> HostCopy | None:
        """Room for a page of `owner` or for a checkpoint, if there is any."""
        if owner is None:
            sizes = [self._state_bytes] * len(self._arenas)
        else:
            sizes = [self._page_bytes * (index == owner) for index in range(len(self._arenas))]
        if any(size > arena.free for arena, size in zip(self._arenas, sizes, strict=True)):
            return None
        return HostCopy(owner, tuple(arena.take(size) for arena, size in zip(self._arenas, sizes, strict=True)))

    def give_back(self, copy: HostCopy) -> None:
        for arena, extents in zip(self._arenas, copy.extents, strict=True):
            arena.give_back(extents)
