"""The cached prefixes, as a tree of page-sized blocks, and the events that tell of its changes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, takewhile
from typing import Literal

from kimi_launch.workers.kv_cache.hashing import Extra, event_hash
from kimi_launch.workers.messages import CacheEvent, EventKind, Medium
from kimi_launch.workers.step import HostCopy


@dataclass(slots=True, eq=False)
class Block:
    """One page of a prefix: its MLA rows, and perhaps the KDA checkpoint at its end, each in either tier."""

    digest: bytes
    parent: "Block | None"
    depth: int
    token_ids: Sequence[int]  # kept only for full events, as are the extras
    extras: Sequence[Extra]
    children: dict[bytes, "Block"] = field(default_factory=dict)
    page: int | None = None
    host_page: HostCopy | None = None
    slot: int | None = None
    host_state: HostCopy | None = None
    sparse: bool = False  # its checkpoint is a periodic one that nobody has resumed from
    backed_up: bool = False  # its checkpoint has had its turn to go to the host, since it was last used
    ref_count: int = 0  # sequences and transfers that need its page
    state_ref_count: int = 0  # transfers that need its checkpoint
    in_tree: bool = True  # else it is out of the tree, and waits only for its users to go

    @property
    def resumable(self) -> bool:
        return self.slot is not None or self.host_state is not None


class PrefixTree:
    def __init__(self, detail: Literal["none", "hashes", "full"]) -> None:
        self.blocks: dict[bytes, Block] = {}
        self._detail = detail
        self._events: list[CacheEvent] = []

    def match(self, digests: Iterable[bytes]) -> list[Block]:
        return [self.blocks[digest] for digest in takewhile(self.blocks.__contains__, digests)]

    def add(self, digest: bytes, parent: Block | None, token_ids: Sequence[int], extras: Sequence[Extra]) -> Block:
        kept = (token_ids, extras) if self._detail == "full" else ((), ())
        block = self.blocks[digest] = Block(digest, parent, parent.depth + 1 if parent else 0, *kept)
        if parent:
            parent.children[digest] = block
        return block

    def remove(self, root: Block) -> list[Block]:
        """Take out a block and all below it, and return them, deepest first. They still hold their memory."""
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
                    self.announce(block, kind, medium, stored=False)
            block.in_tree = False
            block.children.clear()
            del self.blocks[block.digest]
        if root.parent:
            del root.parent.children[root.digest]
        return blocks

    def announce(self, block: Block, kind: EventKind, medium: Medium, *, stored: bool) -> None:
        """Extends the last event where it can, so that a long prefix takes one."""
        if self._detail == "none" or not block.in_tree:
            return
        parent = event_hash(block.parent.digest) if stored and block.parent else None
        event = self._events[-1] if self._events else None
        alike = event and (event.stored, event.kind, event.medium) == (stored, kind, medium)
        if not (event and alike and kind == "mla_attention" and (not stored or event.hashes[-1] == parent)):
            event = CacheEvent(stored=stored, kind=kind, medium=medium, hashes=[], parent=parent)
            self._events.append(event)
        event.hashes.append(event_hash(block.digest))
        if stored and self._detail == "full":
            event.token_ids.extend(block.token_ids)
            event.extras.append(list(block.extras))

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events


class EvictionOrder:
    """One tier's checkpoints: the sparse ones first, and within each class the least recently used."""

    def __init__(self) -> None:
        self._sparse: dict[Block, None] = {}
        self._others: dict[Block, None] = {}

    def touch(self, block: Block) -> None:
        self.remove(block)
        (self._sparse if block.sparse else self._others)[block] = None

    def remove(self, block: Block) -> None:
        self._sparse.pop(block, None)
        self._others.pop(block, None)

    def __iter__(self) -> Iterator[Block]:
        return chain(self._sparse, self._others)

    def next_victim(self) -> Block | None:
        return next((block for block in self if not block.state_ref_count), None)
