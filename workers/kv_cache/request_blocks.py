"""A running request holds these blocks of the KV cache."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from kimi_launch.workers.kv_cache.allocators import Units, packed
from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Node
from kimi_launch.workers.kv_cache.turns import Turn
from kimi_launch.workers.messages import TokenIds


class Purpose(IntEnum):
    """This says why a snapshot is taken. The greater gets a slot first."""

    PERIODIC = 0
    NEAR_END = 1  # for a prompt that departs a little before this one's end, though recent ones have not
    FALLBACK = 2  # for a repeat, or a next turn that departs later than expected
    NEXT_TURN = 3  # where that is expected to resume
    BRANCH = 4  # where prompts of different conversations part


class PendingSnapshot(NamedTuple):
    """This is a state snapshot that a request has saved, and that is not in the prefix tree yet."""

    num_blocks: int  # that the state has seen; 0 while the slot is held but has not been written
    slot: int
    purpose: Purpose


@dataclass(slots=True, eq=False)
class RequestBlocks:
    """These are the pages, the state slot and the unpublished snapshots of one running request.

    The scheduler advances `num_computed_tokens`. Everything else is written only inside this package.
    """

    token_ids: TokenIds  # the request's own, which grow
    hasher: BlockHasher
    slot: int
    last: Node | None  # It pins this and its ancestors, whose pages begin `pages`. The rest are private.
    pages: Units
    pages_per_owner: list[int]
    num_computed_tokens: int  # tokens that the pages and the slot have seen
    turn: Turn
    num_synced_pages: int = 0  # entries of `pages` that the ranks' page tables have
    restoring: bool = False  # a transfer from the host or from a prefill replica is writing its pages or its slot
    free_after_restore: bool = False  # the request was aborted while it was restoring
    restore_failed: bool = False
    offered: bool = False  # another replica may be reading its pages
    duplicates: Units = field(default_factory=packed)  # offered pages in whose place it has taken the tree's
    cacheable: bool = True  # False once the prefix cache has been reset under it
    wanted: dict[int, Purpose] = field(default_factory=dict)  # its prefill's snapshots by block, but for periodic ones
    saved: list[PendingSnapshot] = field(default_factory=list)  # by the prefill of the step under way
    rolling: PendingSnapshot | None = None  # at the last page boundary of its output, or of its unfinished prefill
    next_resumes_at: Node | None = None  # the snapshot that its conversation depends on so far

    @property
    def num_shared_pages(self) -> int:
        return self.last.end if self.last else 0

    def want_snapshot(self, num_blocks: int, purpose: Purpose) -> None:
        self.wanted[num_blocks] = max(purpose, self.wanted.get(num_blocks, purpose))

    def use_pages(self, first_entry: int, pages: Units) -> bool:
        """Switches to the tree's pages if another request wrote the same rows first, and returns whether it did."""
        entries = slice(first_entry, first_entry + len(pages))
        if pages == self.pages[entries]:
            return False
        self.pages[entries] = pages
        self.num_synced_pages = min(self.num_synced_pages, first_entry)
        return True

    def take_unsynced_pages(self) -> tuple[int, list[int]]:
        """Returns the first entry that the ranks' page tables lack and the pages from there on, and marks them sent."""
        first, self.num_synced_pages = self.num_synced_pages, len(self.pages)
        return first, self.pages[first:].tolist()
