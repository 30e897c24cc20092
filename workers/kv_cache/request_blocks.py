"""What one running request holds in the KV cache."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Block
from kimi_launch.workers.messages import TokenIds


class PendingSnapshot(NamedTuple):
    """This is a state snapshot that a request has saved, and that is not in the prefix tree yet."""

    num_blocks: int  # that the state has seen; 0 while the slot is held but has not been written
    slot: int
    periodic: bool = False


@dataclass(slots=True, eq=False)
class RequestBlocks:
    """These are the pages, the state slot and the unpublished snapshots of one running request.

    The scheduler advances `num_computed_tokens`. Everything else is written only inside this package.
    """

    token_ids: TokenIds  # the request's own list, which grows
    hasher: BlockHasher
    slot: int
    path: list[Block]  # pinned blocks from the tree's root; their pages begin `pages`, and the rest are private
    pages: list[int]
    pages_per_owner: list[int]
    num_computed_tokens: int  # tokens that the pages and the slot have seen
    snapshot_positions: frozenset[int]  # token counts at which to take a snapshot, besides the periodic ones
    num_synced_pages: int = 0  # entries of `pages` that the ranks' page tables have
    restoring: bool = False  # a transfer from the host is writing its pages or its slot
    free_after_restore: bool = False  # the request was aborted while it was restoring
    restore_failed: bool = False
    cacheable: bool = True  # False once the prefix cache has been reset under it
    saved: list[PendingSnapshot] = field(default_factory=list)  # by the prefill of the step under way
    rolling: PendingSnapshot | None = None  # at the last page boundary of its output, or of its unfinished prefill

    def use_page(self, entry: int, page: int) -> None:
        """Switches to the tree's page if another request wrote the same rows first. The ranks must then be told."""
        if page != self.pages[entry]:
            self.pages[entry] = page
            self.num_synced_pages = min(self.num_synced_pages, entry)

    def take_unsynced_pages(self) -> tuple[int, list[int]]:
        """Returns the first entry that the ranks' page tables lack and the pages from there on, and marks them sent."""
        first, self.num_synced_pages = self.num_synced_pages, len(self.pages)
        return first, self.pages[first:]
