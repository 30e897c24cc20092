"""The cached prefixes form a radix tree of page-sized blocks, and events tell of its changes.

A node holds a run of blocks, so the host's work and the garbage collector's grow with the snapshots and not the tokens.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import repeat
from typing import Literal, NamedTuple

from kimi_launch.workers.kv_cache.allocators import HostPages, Units, packed
from kimi_launch.workers.kv_cache.hashing import DIGEST_BYTES, BlockHasher, Extra, event_hash, event_hashes
from kimi_launch.workers.kv_cache.turns import Turn
from kimi_launch.workers.messages import CacheEvent, EventKind, Medium, TokenIds
from kimi_launch.workers.step import HostCopy

MAX_EVENT_TOKENS = 2**17  # A step reports about so many, as encoding a million would stall the leader.
_NO_EXTRAS: list[Extra] = []  # Most blocks share this, so a long prefix's event makes few objects.


class Priority(IntEnum):
    """A snapshot's priority says how likely a later prompt is to need it. The lowest is evicted first."""

    SUPERSEDED = 0  # Its conversation has a later one.
    LOW = 1
    HIGH = 2  # The next turn is expected to resume there, or several prompts share it.


@dataclass(slots=True, eq=False)
class Node:
    """A node is a run of a cached prefix's blocks: their MLA rows, and perhaps a snapshot of the KDA state at its end.

    `TieredBlockPool` takes its rows through these states:

        a request    +--------+ --- last unpin --> +-----------+
        publishes -> | IN USE |                    | EVICTABLE | -- evicted, with no --> REMOVED
                     +--------+ <-- prefix hit --- +-----------+    room on the host
                         ^                               | evicted
                         | copied                        v
                   +-----------+     +---------+   +------------+
                   | RESTORING | <-- | ON HOST | <-| OFFLOADING |
                   +-----------+ hit +---------+   +------------+

                     `pages`   `host_pages`   `ref_count`
        IN USE       set       either         its requests
        EVICTABLE    set       either         0
        OFFLOADING   set       None           the transfer, and any request that uses it meanwhile
        ON HOST      empty     set            0
        RESTORING    empty     set            the request, which holds the new pages until the copy has ended

    An evicted node that the host has already skips OFFLOADING, and one that is hit while offloading keeps its pages.
    A node is also REMOVED when it no longer leads to a snapshot, when a failed transfer or request invalidates it,
    or when the prefix cache is reset.

    Between the manager's calls, these invariants hold:

    - A node in the tree has its rows in at least one tier, and its parent is in the tree.
    - A node in the tree is pinned, has children or has a snapshot.
    - A request pins every node from the root to its last.
    - A node keeps its device pages while `ref_count` is positive, and its snapshot while `state_ref_count` is.
      A REMOVED node holds memory for no other reason.
    - A snapshot leaves the device with its node's pages, or as soon afterwards as no transfer needs it.
    - No two nodes share a page or a slot.
    - A node's end never moves. A split gives its first blocks to a new parent, and a merge takes its parent's.
    """

    parent: "Node | None"
    start: int  # blocks before it
    end: int
    digests: bytes  # its blocks' hashes, one after another
    token_ids: bytes  # packed; kept only for full events, as are the extras
    extras: dict[int, list[Extra]]  # by block of the whole prefix
    children: dict[bytes, "Node"] = field(default_factory=dict)  # by the hash of their first block
    pages: Units = field(default_factory=packed)  # the rows on the device
    host_pages: HostPages | None = None
    ref_count: int = 0  # requests and transfers that need its pages
    in_tree: bool = True  # False once it is REMOVED
    # The rest is of its snapshot.
    slot: int | None = None  # on the device
    host_state: HostCopy | None = None
    state_ref_count: int = 0  # transfers that need it
    priority: Priority = Priority.LOW
    shared: bool = False  # It lies at a branch point, so nothing supersedes it.
    device_only: bool = False  # It is not worth a copy on the host, unless its priority is high.
    backed_up: bool = False  # It has had its turn to go to the host, since it was last used.
    turn: Turn | None = None  # that of the request which made it

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def resumable(self) -> bool:
        """Tells whether either tier has its snapshot, so that a request can resume at its end."""
        return self.slot is not None or self.host_state is not None

    def digest(self, block: int) -> bytes:
        offset = (block - self.start) * DIGEST_BYTES
        return self.digests[offset : offset + DIGEST_BYTES]

    def upwards(self, start: int = 0) -> Iterator["Node"]:
        """Yields it and its ancestors, back to block `start`. The caller may free or merge each."""
        node: Node | None = self
        while node is not None:
            parent = node.parent if node.start > start else None
            yield node
            node = parent


class Match(NamedTuple):
    """A match is the longest cached prefix of some tokens."""

    path: list[Node]  # from the root; the match may end within the last
    num_blocks: int

    def resumable_path(self) -> list[Node]:
        """Returns the nodes up to the last that has a state snapshot within the match."""
        for index, node in reversed(list(enumerate(self.path))):
            if node.resumable and node.end <= self.num_blocks:
                return self.path[: index + 1]
        return []


class PrefixTree:
    """The tree finds cached blocks by their chained hashes, and collects the KV events that report their changes."""

    def __init__(self, detail: Literal["none", "hashes", "full"], tokens_per_block: int) -> None:
        self.roots: dict[bytes, Node] = {}
        self._detail = detail
        self._kept_bytes = tokens_per_block * TokenIds().itemsize if detail == "full" else 0  # of a block's tokens
        self._blocks_at_once = max(MAX_EVENT_TOKENS // tokens_per_block, 1)
        self._events: deque[CacheEvent] = deque()

    def nodes(self) -> list[Node]:
        return _with_descendants(list(self.roots.values()))

    def match(self, token_ids: TokenIds, hasher: BlockHasher, limit: int, after: Node | None = None) -> Match:
        """Follows the tokens for at most `limit` blocks, from the root or from a node that they are known to reach."""
        path, node, end = [], after, after.end if after else 0
        while end < limit and (node := self._children(node).get(hasher.digest(token_ids, end))):
            path.append(node)

            def differs(block: int, node: Node = node) -> bool:
                return node.digest(block) != hasher.digest(token_ids, block)

            end = min(node.end, limit)
            if differs(end - 1):  # A hash covers all before it, so the blocks that differ come last.
                return Match(path, bisect_left(range(end), True, node.start, key=differs))
        return Match(path, end)

    def add(self, parent: Node | None, token_ids: TokenIds, hasher: BlockHasher, end: int) -> Node:
        """Adds the blocks from the parent's end to `end`, with no pages yet."""
        start, size = parent.end if parent else 0, self._kept_bytes
        digests = b"".join(hasher.digests(token_ids, end, start))
        kept = memoryview(token_ids).cast("B")[start * size : end * size].tobytes()
        node = Node(parent, start, end, digests, kept, hasher.extras if size else {})
        self.attach(node)
        return node

    def attach(self, node: Node) -> None:
        self._children(node.parent)[node.digest(node.start)] = node

    def split(self, node: Node, at: int) -> Node:
        """Moves the blocks before `at` to a new parent, which has the same pins, and returns that."""
        count = at - node.start
        offset, tokens = count * DIGEST_BYTES, count * self._kept_bytes
        head = Node(node.parent, node.start, at, node.digests[:offset], node.token_ids[:tokens], node.extras)
        head.pages, node.pages, head.ref_count = node.pages[:count], node.pages[count:], node.ref_count
        if node.host_pages:
            head.host_pages, node.host_pages = node.host_pages.cut(count)
        node.parent, node.start, node.digests, node.token_ids = head, at, node.digests[offset:], node.token_ids[tokens:]
        self._children(head.parent)[head.digest(head.start)] = head
        head.children[node.digest(at)] = node
        return head

    def merge(self, head: Node) -> None:
        """Moves a node's blocks to its only child, which must be in the same tiers."""
        _, node = head.children.popitem()
        node.parent, node.start, node.digests = head.parent, head.start, head.digests + node.digests
        node.token_ids, node.pages = head.token_ids + node.token_ids, head.pages + node.pages
        if head.host_pages and node.host_pages:
            node.host_pages = head.host_pages.followed_by(node.host_pages)
        self._children(node.parent)[node.digest(node.start)] = node
        head.pages, head.host_pages, head.in_tree = packed(), None, False

    def clear(self) -> list[Node]:
        """Takes out every node with no events, and forgets those not yet taken. The nodes still hold their memory."""
        nodes, self.roots, self._events = self.nodes(), {}, deque()
        for node in nodes:
            node.in_tree = False
            node.children.clear()
        return nodes

    def remove(self, root: Node) -> list[Node]:
        """Takes out a node and all below it, and returns them, deepest first. They still hold their memory."""
        nodes = _with_descendants([root])[::-1]
        for node in nodes:
            held: tuple[tuple[bool, EventKind, Medium], ...] = (
                (node.slot is not None, "mamba", "GPU"),
                (node.host_state is not None, "mamba", "CPU"),
                (bool(node.pages), "mla_attention", "GPU"),
                (node.host_pages is not None, "mla_attention", "CPU"),
            )
            for is_held, kind, medium in held:
                if is_held:
                    self.emit_event(node, kind, medium, stored=False)
            node.in_tree = False
            node.children.clear()
        del self._children(root.parent)[root.digest(root.start)]
        return nodes

    def emit_event(self, node: Node, kind: EventKind, medium: Medium, *, stored: bool) -> None:
        """Records that a node's pages or its snapshot entered or left a tier."""
        if self._detail == "none" or not node.in_tree:
            return
        first = node.start if kind == "mla_attention" else node.end - 1
        size = self._blocks_at_once if stored else node.size
        for start in range(first, node.end, size):
            self._emit_blocks(node, range(start, min(start + size, node.end)), kind, medium, stored=stored)

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def take_events(self) -> list[CacheEvent]:
        """Returns the oldest events, and leaves the rest once those have `MAX_EVENT_TOKENS`."""
        events, num_tokens = [], 0
        while self._events and num_tokens < MAX_EVENT_TOKENS:
            events.append(self._events.popleft())
            num_tokens += len(events[-1].token_ids)
        return events

    def _emit_blocks(self, node: Node, blocks: range, kind: EventKind, medium: Medium, *, stored: bool) -> None:
        first, end = blocks.start - node.start, blocks.stop - node.start
        holder = node if first else node.parent
        parent = event_hash(holder.digest(blocks.start - 1)) if stored and holder else None
        event = self._events[-1] if self._events else None
        if (  # Otherwise it extends the last event, to keep events few.
            event is None
            or kind != "mla_attention"  # A snapshot has an event of its own.
            or (event.stored, event.kind, event.medium) != (stored, kind, medium)
            or (stored and (event.hashes[-1] != parent or len(event.token_ids) >= MAX_EVENT_TOKENS))
        ):
            event = CacheEvent(stored=stored, kind=kind, medium=medium, hashes=[], parent=parent, token_ids=TokenIds())
            self._events.append(event)
        hashes = event_hashes(node.digests[first * DIGEST_BYTES : end * DIGEST_BYTES])
        event.hashes.extend(hashes if stored else reversed(hashes))
        if stored and self._detail == "full":
            assert isinstance(event.token_ids, TokenIds)
            event.token_ids.frombytes(node.token_ids[first * self._kept_bytes : end * self._kept_bytes])
            event.extras.extend(map(node.extras.get, blocks, repeat(_NO_EXTRAS)))

    def _children(self, node: Node | None) -> dict[bytes, Node]:
        return node.children if node else self.roots


def _with_descendants(nodes: list[Node]) -> list[Node]:
    for node in nodes:
        nodes += node.children.values()
    return nodes
