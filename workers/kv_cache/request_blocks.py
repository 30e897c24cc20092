"""What one running sequence holds in the caches."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Block


class PendingSnapshot(NamedTuple):
    """A checkpoint that is not in the tree yet."""

    blocks: int  # that it has seen; 0: the slot is held, and has not been written
    slot: int
    sparse: bool = False


@dataclass(slots=True, eq=False)
class RequestBlocks:
    token_ids: list[int]  # the sequence's own list, which grows
    hasher: BlockHasher
    slot: int
    path: list[Block]  # pinned; their pages are the first of `pages`, and the rest are private
    pages: list[int]
    shares: list[int]  # of `pages`, at each owner
    num_computed_tokens: int  # tokens that the pages and the slot have seen
    boundaries: frozenset[int]  # token counts at which to checkpoint, besides the periodic ones
    num_synced_pages: int = 0  # entries of `pages` that the ranks' tables have
    restoring: bool = False  # a transfer is writing its pages or its slot
    abandoned: bool = False  # released while restoring
    lost: bool = False  # its restore failed
    saved: list[PendingSnapshot] = field(default_factory=list)  # in the step under way
    rolling: PendingSnapshot | None = None  # at the last page boundary of its output, or of its unfinished prefill

    def use_page(self, entry: int, page: int) -> None:
        """It differs from ours where another sequence wrote the same rows first, and the ranks must then be told."""
        if page != self.pages[entry]:
            self.pages[entry] = page
            self.num_synced_pages = min(self.num_synced_pages, entry)
