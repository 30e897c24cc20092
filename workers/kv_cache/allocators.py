"""These allocators hand out state slots, device pages and host memory."""

from array import array
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kimi_launch.workers.kv_cache.extents import cut, joined_copies
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.memory.sizing import host_page_bytes, host_state_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import Extents, HostCopy

Units: TypeAlias = "array[int]"  # pages or slots, which are packed so as to copy fast and cost the collector nothing
Owners = NDArray[np.uint16]  # of each of some pages

_WORTH_NUMPY = 64  # pages


def packed(units: Iterable[int] | bytes = ()) -> Units:
    return array("i", units)


def count_owners(owners: Owners, num_owners: int) -> list[int]:
    return list(np.bincount(owners, minlength=num_owners).tolist())


class FreeList:
    """A free list hands out the numbers of a range. The last freed goes first, as its memory is warm."""

    def __init__(self, units: range) -> None:
        self.capacity = len(units)
        self._free = packed(reversed(units))

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_used(self) -> int:
        return self.capacity - self.num_free

    def allocate(self) -> int:
        return self._free.pop()

    def allocate_many(self, count: int) -> Units:
        rest = len(self._free) - count
        units = self._free[rest:]
        del self._free[rest:]
        units.reverse()
        return units

    def free(self, units: Iterable[int]) -> None:
        self._free.extend(units)


class PagePool:
    """The page pool allocates a replica's pages, numbered as `ParallelConfig` describes.

    Without DCP there is one owner. A million tokens have 15,625 pages, so no method takes Python's time for each.
    """

    def __init__(self, owner_capacity: int, num_owners: int) -> None:
        self.num_owners = num_owners
        self.owner_capacity = owner_capacity
        self.capacity = owner_capacity * num_owners
        self.num_free = self.capacity
        first = (RESERVED + 1) * num_owners
        self._lists = [FreeList(range(first + owner, first + self.capacity, num_owners)) for owner in range(num_owners)]

    @property
    def num_used(self) -> int:
        return self.capacity - self.num_free

    def num_free_at(self, owner: int) -> int:
        return self._lists[owner].num_free

    def owners_of(self, pages: Units) -> Owners:
        return np.asarray(np.asarray(pages) % self.num_owners, np.uint16)

    def count_by_owner(self, pages: Units) -> list[int]:
        return [len(pages)] if self.num_owners == 1 else count_owners(self.owners_of(pages), self.num_owners)

    def allocate_at(self, owners: Owners) -> Units:
        """Returns a page of each of these owners."""
        pages = np.empty(len(owners), np.int32)
        for owner, count in enumerate(count_owners(owners, self.num_owners)):
            if count:
                pages[owners == owner] = self._lists[owner].allocate_many(count)
        self.num_free -= len(owners)
        return packed(pages.tobytes())

    def allocate(self, count: int, pages_per_owner: list[int]) -> Units:
        """Returns `count` pages for a request that has `pages_per_owner`, and counts them there.

        Each comes from an owner with the fewest of that request's pages, and among those from the emptiest.
        """
        pages = packed()
        self.num_free -= count
        while left := count - len(pages):
            free = [each.num_free for each in self._lists]
            ranked = sorted((pages_per_owner[owner], -room, owner) for owner, room in enumerate(free) if room)
            fewest = ranked[0][0]
            owners = [owner for held, _, owner in ranked[:left] if held == fewest]
            # These owners take turns until one is empty, or they have caught up with another.
            behind = next((held - fewest for held, _, _ in ranked if held > fewest), left)
            rounds = min(left // len(owners), free[owners[-1]], behind)
            dealt = packed([0]) * (rounds * len(owners))
            for turn, owner in enumerate(owners):
                dealt[turn :: len(owners)] = self._lists[owner].allocate_many(rounds)
                pages_per_owner[owner] += rounds
            pages += dealt
        return pages

    def free(self, pages: Units) -> None:
        self.num_free += len(pages)
        if self.num_owners == 1:
            self._lists[0].free(pages)
        elif len(pages) < _WORTH_NUMPY:
            for page in pages:
                self._lists[page % self.num_owners].free((page,))
        else:
            owners = self.owners_of(pages)
            rest = packed(np.asarray(pages)[owners.argsort(kind="stable")].tobytes())
            for free_list, count in zip(self._lists, count_owners(owners, self.num_owners), strict=True):
                free_list.free(rest[:count])
                del rest[:count]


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

    def reserve(self, runs: Iterable[tuple[int, int]]) -> None:
        """Takes exactly these runs of a new arena."""
        self._end_of, self._start_of, free_from = {}, {}, 0
        for start, size in [*sorted(runs), (self.size, 0)]:
            if free_from < start:
                self._add(free_from, start)
            free_from = start + size
            self.free_bytes -= size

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


class HostPages(NamedTuple):
    """This says where consecutive blocks' pages lie on the host. Those of one owner follow one another there."""

    owners: Owners
    copy: HostCopy
    page_bytes: int

    def cut(self, count: int) -> tuple["HostPages", "HostPages"]:
        """Returns the first `count` pages, and the rest."""
        counts = zip(self.copy, count_owners(self.owners[:count], len(self.copy)), strict=True)
        first, rest = zip(*(cut(extents, pages * self.page_bytes) for extents, pages in counts), strict=True)
        return (
            HostPages(self.owners[:count].copy(), first, self.page_bytes),
            HostPages(self.owners[count:].copy(), rest, self.page_bytes),
        )

    def followed_by(self, other: "HostPages") -> "HostPages":
        owners = np.concatenate([self.owners, other.owners])
        return HostPages(owners, joined_copies([self.copy, other.copy]), self.page_bytes)


class HostPool:
    """The host pool allocates in the host buffers of a replica's ranks.

    The ranks of one owner hold a unit at the same offsets.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._arenas = [Arena(settings.host_cache_size) for _ in range(settings.parallel_config.dcp_size)]
        self._ranks_per_owner = settings.parallel_config.num_kv_replicas * settings.parallel_config.pp_size
        self.page_bytes = host_page_bytes(settings)
        self._state_bytes = host_state_bytes(settings)
        self.max_snapshots = settings.host_cache_size // max(self._state_bytes, 1)

    @property
    def used_bytes(self) -> int:
        return self._ranks_per_owner * sum(arena.size - arena.free_bytes for arena in self._arenas)

    def could_hold(self, pages: int) -> bool:
        """Tells whether a prefix of that many pages and its snapshot would fit, were all else dropped."""
        return -(-pages // len(self._arenas)) * self.page_bytes + self._state_bytes <= self._arenas[0].size

    def allocate(self, pages_per_owner: list[int] | None) -> HostCopy | None:
        """Returns room for those pages, or for a snapshot if they are None. Returns None when the host is too full."""
        if pages_per_owner is None:
            sizes = [self._state_bytes] * len(self._arenas)
        else:
            sizes = [pages * self.page_bytes for pages in pages_per_owner]
        if any(size > arena.free_bytes for arena, size in zip(self._arenas, sizes, strict=True)):
            return None
        return tuple(arena.allocate(size) for arena, size in zip(self._arenas, sizes, strict=True))

    def reserve(self, copies: list[HostCopy]) -> None:
        """Takes exactly the room of these copies, in a new pool."""
        for owner, arena in enumerate(self._arenas):
            arena.reserve(run for copy in copies for run in copy[owner])

    def free(self, copy: HostCopy) -> None:
        for arena, extents in zip(self._arenas, copy, strict=True):
            arena.free(extents)
