"""Which MLA pages are free, and at which owner."""

from collections import Counter
from collections.abc import Iterable

from kimi_launch.workers.cache.free_list import FreeList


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
