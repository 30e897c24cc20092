"""The allocators of state slots, device pages and host memory."""

from collections import Counter
from collections.abc import Iterable

from kimi_launch.workers.spec.memory.kv_cache import RESERVED, unit_bytes
from kimi_launch.workers.spec.memory.sizing import host_page_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import Extents, HostCopy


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


class PagePool:
    """A replica's pages, numbered as `Layout` describes. Without DCP there is one owner."""

    def __init__(self, rank_pages: int, owners: int) -> None:
        self.owners = owners
        self.rank_pages = rank_pages
        self.capacity = rank_pages * owners
        self.free = self.capacity
        self._lists = [FreeList(rank_pages) for _ in range(owners)]

    @property
    def used(self) -> int:
        return self.capacity - self.free

    def free_at(self, owner: int) -> int:
        return self._lists[owner].free

    def take_at(self, owner: int) -> int:
        self.free -= 1
        return self._lists[owner].take(1)[0] * self.owners + owner

    def shares(self, pages: list[int]) -> list[int]:
        """How many of `pages` each owner has."""
        if self.owners == 1:
            return [len(pages)]
        counts = Counter(page % self.owners for page in pages)
        return [counts[owner] for owner in range(self.owners)]

    def take(self, shares: list[int]) -> int:
        """A page for a sequence that has `shares` at each owner, which is updated.

        It comes from the owner with the fewest of that sequence's pages, and among those from the emptiest.
        """
        able = (owner for owner in range(self.owners) if self.free_at(owner))
        owner = min(able, key=lambda owner: (shares[owner], -self.free_at(owner)))
        shares[owner] += 1
        return self.take_at(owner)

    def give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._lists[page % self.owners].give_back([page // self.owners])
            self.free += 1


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


class HostSpace:
    """The host buffers of a replica's ranks. Those of one owner hold the same units, at the same offsets."""

    def __init__(self, settings: EngineSettings) -> None:
        self._arenas = [Arena(settings.host_cache_size) for _ in range(settings.parallel_config.dcp_size)]
        self._ranks_each = settings.parallel_config.num_kv_replicas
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
