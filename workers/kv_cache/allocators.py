"""The allocators of state slots, device pages and host memory."""

from collections import Counter
from collections.abc import Iterable

from kimi_launch.workers.spec.memory.kv_cache import RESERVED, unit_bytes
from kimi_launch.workers.spec.memory.sizing import host_page_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import Extents, HostCopy


class FreeList:
    """A free list hands out `capacity` numbers that follow `after`.

    The last freed goes first, as its memory is warm.
    """

    def __init__(self, capacity: int, after: int = RESERVED) -> None:
        self.capacity = capacity
        self._free = list(range(after + capacity, after, -1))

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_used(self) -> int:
        return self.capacity - self.num_free

    def allocate(self) -> int:
        return self._free.pop()

    def free(self, units: Iterable[int]) -> None:
        self._free += units


class PagePool:
    """The page pool allocates a replica's pages, numbered as `ParallelConfig` describes.

    Without DCP there is one owner.
    """

    def __init__(self, owner_capacity: int, num_owners: int) -> None:
        self.num_owners = num_owners
        self.owner_capacity = owner_capacity
        self.capacity = owner_capacity * num_owners
        self.num_free = self.capacity
        self._lists = [FreeList(owner_capacity) for _ in range(num_owners)]

    @property
    def num_used(self) -> int:
        return self.capacity - self.num_free

    def num_free_at(self, owner: int) -> int:
        return self._lists[owner].num_free

    def allocate_at(self, owner: int) -> int:
        self.num_free -= 1
        return self._lists[owner].allocate() * self.num_owners + owner

    def count_by_owner(self, pages: list[int]) -> list[int]:
        if self.num_owners == 1:
            return [len(pages)]
        counts = Counter(page % self.num_owners for page in pages)
        return [counts[owner] for owner in range(self.num_owners)]

    def allocate(self, pages_per_owner: list[int]) -> int:
        """Returns a page for a request that has `pages_per_owner`, and counts it there.

        It comes from the owner with the fewest of that request's pages, and among those from the emptiest.
        """
        candidates = (owner for owner in range(self.num_owners) if self.num_free_at(owner))
        owner = min(candidates, key=lambda owner: (pages_per_owner[owner], -self.num_free_at(owner)))
        pages_per_owner[owner] += 1
        return self.allocate_at(owner)

    def free(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._lists[page % self.num_owners].free([page // self.num_owners])
            self.num_free += 1


class Arena:
    """An arena allocates units of any size in one buffer.

    A unit may lie in several runs, so free bytes are never unusable.
    """

    def __init__(self, size: int) -> None:
        self.size = self.free_bytes = size
        self._end_of = {0: size}  # each free run, by its start
        self._start_of = {size: 0}

    def allocate(self, size: int) -> Extents:
        self.free_bytes -= size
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

    def free(self, extents: Extents) -> None:
        for start, size in extents:
            self.free_bytes += size
            end = start + size
            if end in self._end_of:
                end = self._end_of.pop(end)
                del self._start_of[end]
            self._add(self._start_of.pop(start, start), end)

    def _add(self, start: int, end: int) -> None:
        self._end_of[start], self._start_of[end] = end, start


class HostPool:
    """The host pool allocates in the host buffers of a replica's ranks.

    The ranks of one owner hold a unit at the same offsets.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._arenas = [Arena(settings.host_cache_size) for _ in range(settings.parallel_config.dcp_size)]
        self._ranks_per_owner = settings.parallel_config.num_kv_replicas
        self._page_bytes = host_page_bytes(settings)
        self._state_bytes = unit_bytes(settings, "mamba")

    @property
    def used_bytes(self) -> int:
        return self._ranks_per_owner * sum(arena.size - arena.free_bytes for arena in self._arenas)

    def could_hold(self, pages: int) -> bool:
        """Tells whether a prefix of that many pages and its snapshot would fit, were all else dropped."""
        return -(-pages // len(self._arenas)) * self._page_bytes + self._state_bytes <= self._arenas[0].size

    def allocate(self, owner: int | None) -> HostCopy | None:
        """Returns room for a page of `owner`, or for a snapshot if that is None. Returns None when the host is full."""
        if owner is None:
            sizes = [self._state_bytes] * len(self._arenas)
        else:
            sizes = [self._page_bytes if index == owner else 0 for index in range(len(self._arenas))]
        if any(size > arena.free_bytes for arena, size in zip(self._arenas, sizes, strict=True)):
            return None
        return HostCopy(owner, tuple(arena.allocate(size) for arena, size in zip(self._arenas, sizes, strict=True)))

    def free(self, copy: HostCopy) -> None:
        for arena, extents in zip(self._arenas, copy.extents, strict=True):
            arena.free(extents)
