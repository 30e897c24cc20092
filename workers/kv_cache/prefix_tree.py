"""The cached prefixes, as a tree of page-sized blocks, and the events that tell of its changes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from kimi_launch.workers.kv_cache.hashing import Extra, event_hash
from kimi_launch.workers.messages import CacheEvent, EventKind, Medium
from kimi_launch.workers.step import HostCopy


@dataclass(slots=True, eq=False)
class Block:
    """A block is one page of a cached prefix: its MLA rows, and perhaps a snapshot of the KDA state at its end.

    `TieredBlockPool` takes its rows through these states:

        a request    +--------+ --- last unpin --> +-----------+
        publishes -> | IN USE |                    | EVICTABLE | -- evicted, with no --> REMOVED
                     +--------+ <-- prefix hit --- +-----------+    room on the host
                         ^                               | evicted
                         | copied                        v
                   +-----------+     +---------+   +------------+
                   | RESTORING | <-- | ON HOST | <-| OFFLOADING |
                   +-----------+ hit +---------+   +------------+

                     `page`   `host_page`   `ref_count`
        IN USE       set      either        its requests
        EVICTABLE    set      either        0
        OFFLOADING   set      None          the transfer, and any request that has hit it since
        ON HOST      None     set           0
        RESTORING    None     set           the request, which holds the new page until the copy has ended

    An evicted block that the host has already skips OFFLOADING, and one that is hit while offloading keeps its page.
    A block is also REMOVED when it no longer leads to a snapshot, when a failed transfer or request invalidates it,
    or when the prefix cache is reset.

    Between the manager's calls, these invariants hold:

    - A block in the tree has its rows in at least one tier, and its parent is in the tree.
    - A block in the tree is pinned, has children or has a snapshot.
    - A request pins every block from the root to its last.
    - A block keeps its device page while `ref_count` is positive, and its snapshot while `state_ref_count` is.
      A REMOVED block holds memory for no other reason.
    - A snapshot leaves the device with its block's page, or as soon afterwards as no transfer needs it.
    - No two blocks share a page or a slot.
    """

    digest: bytes
    parent: "Block | None"
    depth: int
    token_ids: Sequence[int]  # kept only for full events, as are the extras
    extras: Sequence[Extra]
    children: dict[bytes, "Block"] = field(default_factory=dict)
    page: int | None = None  # the rows on the device
    host_page: HostCopy | None = None
    slot: int | None = None  # the snapshot on the device
    host_state: HostCopy | None = None
    periodic: bool = False  # its snapshot is a periodic one that nobody has resumed from
    backed_up: bool = False  # its snapshot has had its turn to go to the host, since it was last used
    ref_count: int = 0  # requests and transfers that need its page
    state_ref_count: int = 0  # transfers that need its snapshot
    in_tree: bool = True  # False once it is REMOVED

    @property
    def resumable(self) -> bool:
        """Tells whether either tier has its snapshot, so that a request can resume at its end."""
        return self.slot is not None or self.host_state is not None


class PrefixTree:
    """The tree finds cached blocks by their chained hashes, and collects the KV events that report their changes."""

    def __init__(self, detail: Literal["none", "hashes", "full"]) -> None:
        self.blocks: dict[bytes, Block] = {}
        self._detail = detail
        self._events: list[CacheEvent] = []

    def match(self, digests: Iterable[bytes]) -> list[Block]:
        """Returns the blocks of the longest cached prefix."""
        return [self.blocks[digest] for digest in takewhile(self.blocks.__contains__, digests)]

    def add(self, digest: bytes, parent: Block | None, token_ids: Sequence[int], extras: Sequence[Extra]) -> Block:
        kept = (token_ids, extras) if self._detail == "full" else ((), ())
        block = self.blocks[digest] = Block(digest, parent, parent.depth + 1 if parent else 0, *kept)
        if parent:
            parent.children[digest] = block
        return block

    def remove(self, root: Block) -> list[Block]:
        """Takes out a block and all below it, and returns them, deepest first. They still hold their memory."""
        blocks = [root]
        for block in blocks:
            blocks += block.children.values()
        blocks.reverse()
        for block in blocks:
            held: tuple[tuple[object, EventKind, Medium], ...] = (
                (block.slot, "mamba", "GPU"),
                (block.host_state, "mamba", "CPU"),
                (block.page, "mla_attention", "GPU"),
                (block.host_page, "mla_attention", "CPU"),
            )
            for unit, kind, medium in held:
                if unit is not None:
                    self.emit_event(block, kind, medium, stored=False)
            block.in_tree = False
            block.children.clear()
            del self.blocks[block.digest]
        if root.parent:
            del root.parent.children[root.digest]
        return blocks

    def emit_event(self, block: Block, kind: EventKind, medium: Medium, *, stored: bool) -> None:
        """Records that a block entered or left a tier. It extends the last event where it can, to keep events few."""
        if self._detail == "none" or not block.in_tree:
            return
        parent = event_hash(block.parent.digest) if stored and block.parent else None
        event = self._events[-1] if self._events else None
        if (
            event is None
            or kind != "mla_attention"  # A snapshot has an event of its own.
            or (event.stored, event.kind, event.medium) != (stored, kind, medium)
            or (stored and event.hashes[-1] != parent)
        ):
            event = CacheEvent(stored=stored, kind=kind, medium=medium, hashes=[], parent=parent)
            self._events.append(event)
        event.hashes.append(event_hash(block.digest))
        if stored and self._detail == "full":
            event.token_ids.extend(block.token_ids)
            event.extras.append(list(block.extras))

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events
