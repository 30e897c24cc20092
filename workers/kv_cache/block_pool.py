"""The block pool knows where each cached block is, and evicts one when the device or the host needs room.

A prefix can resume only at a state snapshot, so a block is kept only while one lies at or below it.

- The device evicts the least recently used pages that no request pins, and so a prefix's tail first. They are
  offloaded if the host can take them, and otherwise their node is dropped with all below it.
- A prefix that several prompts share is offloaded with the first of them, even while it is in use. It stays on the
  device too, and the host's prefixes are then whole when a restart empties the device.
- The host makes room by dropping its copies of restored pages, and then snapshots, with the pages that led only there.
- A snapshot slot must be free the moment that a request wants it, so the coldest snapshots are copied to the host
  beforehand, and evicting one from the device waits for nothing.

`Node` has a diagram of the states.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import chain, count, dropwhile, islice
from typing import NamedTuple

from kimi_launch.workers.kv_cache.allocators import FreeList, HostPages, HostPool, PagePool, Units, packed
from kimi_launch.workers.kv_cache.eviction_order import SnapshotEvictionOrder
from kimi_launch.workers.kv_cache.extents import joined_copies
from kimi_launch.workers.kv_cache.host_index import HostIndex, index_of
from kimi_launch.workers.kv_cache.prefix_tree import Node, PrefixTree, Priority
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import CacheOps, HostCopy, KVLoad, KVTransfer

TransferCallback = Callable[[bool], None]  # is told whether the transfer succeeded on every rank

MAX_EVICTIONS = 64  # nodes for the admissions of one step, which bounds the host's work on it
_MAX_MERGED_BLOCKS = 1024  # A merge copies both nodes, and larger ones are few anyway.
_MAX_PIECES = 64  # A split copies the node, so an eviction takes at least one such part of it.


class PageMove(NamedTuple):
    """A transfer copies these pages of a pinned node, which may be split meanwhile."""

    node: Node
    start: int
    pages: Units
    host_pages: HostPages
    evicts: bool = True  # Otherwise an offload leaves the pages on the device too.


class StateMove(NamedTuple):
    """A transfer copies this snapshot."""

    node: Node
    slot: int
    copy: HostCopy


class TieredBlockPool:
    """The block pool owns pages and snapshot slots on the device and the host, and moves cached blocks between them."""

    def __init__(self, settings: EngineSettings, sizes: PoolSizes) -> None:
        self.tree = PrefixTree(settings.cache_events, settings.tokens_per_block)
        self.pages = PagePool(sizes.pages, settings.parallel_config.dcp_size)
        first_slot = RESERVED + 1 + settings.max_batch_size
        self.snapshot_slots = FreeList(range(first_slot, first_slot + sizes.snapshots))
        self.host = HostPool(settings) if settings.host_cache_size else None
        self.evictable: OrderedDict[Node, None] = OrderedDict()  # unpinned nodes with device pages, coldest first
        self.num_evictable = 0  # their pages
        self.num_offloading = [0] * self.pages.num_owners  # pages on their way to the host, by owner
        self.num_evictions = 0  # nodes, in the step that is being planned
        self._ops = CacheOps()  # for the next step
        self._device_snapshots = SnapshotEvictionOrder(sizes.snapshots)
        self._host_snapshots = SnapshotEvictionOrder(self.host.max_snapshots if self.host else 0)
        self._restored: dict[Node, None] = {}  # These are in both tiers, so their host copies are the first to go.
        self._offloading: set[Node] = set()  # Their pages are on their way to the host.
        self._num_ready_slots = min(settings.max_batch_size, -(-sizes.snapshots // 2))  # kept free or backed up
        self._unsent_pages: list[PageMove] = []
        self._unsent_states: list[StateMove] = []
        self._transfers: dict[int, TransferCallback] = {}  # those under way, by id
        self._transfer_ids = count()

    # Reference counts

    def pin(self, node: Node) -> None:
        node.ref_count += 1
        self._unlist(node)

    def unpin(self, node: Node) -> None:
        node.ref_count -= 1
        if not node.ref_count:
            if node.pages:
                self.evictable[node] = None
                self.num_evictable += node.size
            self._prune(node)

    def pin_state(self, node: Node) -> None:
        node.state_ref_count += 1

    def unpin_state(self, node: Node) -> None:
        node.state_ref_count -= 1
        self._device_snapshots.changed = True
        self._prune(node)

    # Caching

    def split(self, node: Node, at: int) -> Node:
        """Returns a node that ends at block `at`, which lies within this one or at its end."""
        if at == node.end:
            return node
        head = self.tree.split(node, at)
        if node in self.evictable:
            self.evictable[head] = None
        if node in self._restored:
            self._restored[head] = None
        if node in self._offloading:
            self._offloading.add(head)
        return head

    def cache_pages(self, node: Node, pages: Units) -> Units:
        """Gives a pinned node its rows, and returns the pages to use. If the node has its own, these are freed."""
        if node.pages:
            self.pages.free(pages)
        else:
            node.pages = pages
            self.tree.emit_event(node, "mla_attention", "GPU", stored=True)
        return node.pages

    def cache_restored_pages(self, node: Node, pages: Units) -> Units:
        """Does as `cache_pages` for pages from the host, whose shares the ranks have yet to gather."""
        self._ops.gathers += pages
        if node.in_tree:
            self._restored[node] = None
        return self.cache_pages(node, pages)

    def cache_snapshot(self, node: Node, slot: int, priority: Priority) -> None:
        """Gives a pinned node the state at its end. If the node has it already, `slot` is freed."""
        if node.resumable:
            priority = max(priority, node.priority)
        if node.slot is None:
            node.slot = slot
            self.tree.emit_event(node, "mamba", "GPU", stored=True)
        else:
            self.snapshot_slots.free([slot])
        self.touch_snapshot(node, priority)

    def touch_snapshot(self, node: Node, priority: Priority) -> None:
        """Marks a snapshot as just used. One that is shared keeps a high priority."""
        node.backed_up, node.priority = False, Priority.HIGH if node.shared else priority
        if node.slot is not None:
            self._device_snapshots.touch(node)
        if node.host_state is not None:
            self._host_snapshots.touch(node)

    def note_request(self) -> None:
        """Advances the clock by which snapshots age."""
        self._device_snapshots.now += 1
        self._host_snapshots.now += 1

    def invalidate(self, root: Node) -> None:
        """Forgets a node and all below it."""
        if root.in_tree:
            for node in self.tree.remove(root):
                self._free_unpinned(node)
            self._prune(root.parent)

    def clear(self) -> None:
        """Forgets every node, with no events."""
        nodes = self.tree.clear()
        self.pages.free(packed(b"".join(node.pages for node in self.evictable)))  # This is faster than node by node.
        for node in self.evictable:
            node.pages = packed()
        self.evictable.clear()
        self._restored.clear()
        self.num_evictable = 0
        for node in nodes:
            self._free_unpinned(node)

    # Eviction

    def num_expected_pages(self, owner: int | None = None) -> int:
        """Counts the pages that are free, or will be once the transfers under way have ended."""
        if owner is None:
            return self.pages.num_free + sum(self.num_offloading)
        return self.pages.num_free_at(owner) + self.num_offloading[owner]

    def evict(self, num_pages: int, owner: int | None = None, *, bounded: bool = False) -> None:
        """Evicts the coldest blocks until `num_pages` are expected to be free, or nothing is evictable.

        If it is `bounded`, it also stops once the step has made `MAX_EVICTIONS`.
        """
        while self.evictable and (missing := num_pages - self.num_expected_pages(owner)) > 0:
            if bounded and self.num_evictions >= MAX_EVICTIONS:
                return
            self.num_evictions += 1
            node = next(iter(self.evictable))
            tail = max(missing if owner is None else missing * self.pages.num_owners, node.size // _MAX_PIECES)
            if self.host and tail < node.size:  # With no host, the rest would lead to no snapshot.
                self.evictable.move_to_end(self.split(node, node.end - tail), last=False)
            self._evict_node(node)

    def allocate_snapshot_slot(self, priority: Priority) -> int | None:
        """Evicts a snapshot if no slot is free. It never waits: a snapshot that finds no slot is not taken."""
        if not self.snapshot_slots.num_free and (victim := self._device_snapshots.next_victim(priority)):
            self._drop_slot(victim)
            self._prune(victim)
        self._device_snapshots.changed = True
        return self.snapshot_slots.allocate() if self.snapshot_slots.num_free else None

    def _evict_node(self, node: Node) -> None:
        self.pin(node)  # Making room on the host may drop its last snapshot, which would prune it.
        self._restored.pop(node, None)
        if self.host and node.resumable and not node.state_ref_count and not self.host.could_hold(node.end):
            # The prefix's pages would push everything else off the host, and still not fit.
            self._drop_slot(node)
            self._drop_host_state(node)
        self._offload_state(node)
        if node.host_state is None and not node.state_ref_count:
            self._drop_slot(node)
        if node.host_pages is None and self._offload_pages(node, evicts=True):
            self._offload_shared_prefix(node)
        else:
            self._finish_eviction(node)

    def _offload_pages(self, node: Node, *, evicts: bool) -> bool:
        """Returns whether the host has room for a pinned node's pages. If so, their transfer takes over the pin."""
        if not self.host:
            return False
        counts = self.pages.count_by_owner(node.pages)
        if (copy := self._allocate_on_host(node, counts, Priority.HIGH)) is None:
            return False
        if evicts:
            self.num_offloading = [sum(pair) for pair in zip(self.num_offloading, counts, strict=True)]
        host_pages = HostPages(self.pages.owners_of(node.pages), copy, self.host.page_bytes)
        self._unsent_pages.append(PageMove(node, node.start, node.pages, host_pages, evicts))
        self._offloading.add(node)
        return True

    def _offload_shared_prefix(self, node: Node) -> None:
        """Offloads those of its ancestors that requests are using, up from the nearest branch point."""
        for shared in list(dropwhile(lambda each: len(each.children) < 2, node.upwards())):
            if shared.ref_count and shared.pages and shared.host_pages is None and shared not in self._offloading:
                self.pin(shared)
                if not self._offload_pages(shared, evicts=False):
                    self.unpin(shared)

    def _finish_eviction(self, node: Node) -> None:
        """Ends the eviction's own pin, and frees the pages unless a request has pinned them meanwhile."""
        if node.ref_count == 1:
            if node.host_pages is None:
                self.invalidate(node)
            self._drop_pages(node)
        self.unpin(node)

    def _offload_state(self, node: Node) -> None:
        """Sees that the host has, or will have, a snapshot that is about to lose its slot, if it is worth that."""
        node.backed_up = True
        if node.host_state is not None:
            self._host_snapshots.touch(node)
        elif node.slot is not None and not node.state_ref_count and _worth_offloading(node):
            node.state_ref_count += 1
            if (copy := self._allocate_on_host(node, None, node.priority)) is not None:
                self._unsent_states.append(StateMove(node, node.slot, copy))
            else:
                node.state_ref_count -= 1

    def _allocate_on_host(self, node: Node, pages_per_owner: list[int] | None, priority: Priority) -> HostCopy | None:
        """Evicts from the host until there is room for the node's pages or its snapshot, or they are of no more use."""
        while self.host and self._leads_to_snapshot(node):
            if (copy := self.host.allocate(pages_per_owner)) is not None:
                return copy
            if self._restored:
                self._drop_host_duplicates(self._restored.popitem()[0])
            elif victim := self._host_snapshots.next_victim(priority):
                self._drop_host_state(victim)
                self._prune(victim)
            else:
                break
        return None

    # Copies and transfers

    def copy_state(self, source_slot: int, target_slot: int) -> None:
        self._ops.copies.append((source_slot, target_slot))

    def start_transfer(
        self, pages: list[PageMove], states: list[StateMove], on_finish: TransferCallback, *, to_host: bool
    ) -> None:
        transfer = KVTransfer(
            next(self._transfer_ids),
            to_host,
            pages=list(chain.from_iterable(move.pages for move in pages)),
            states=[move.slot for move in states],
            host_pages=joined_copies(move.host_pages.copy for move in pages),
            host_states=joined_copies(move.copy for move in states),
        )
        self._ops.transfers.append(transfer)
        self._transfers[transfer.id] = on_finish

    def start_load(self, load: KVLoad, on_finish: TransferCallback) -> None:
        """Gives the load its id."""
        self._ops.loads.append(load := load._replace(id=next(self._transfer_ids)))
        self._transfers[load.id] = on_finish

    def finish_transfer(self, transfer_id: int, succeeded: bool) -> None:
        self._transfers.pop(transfer_id)(succeeded)

    def take_ops(self) -> CacheOps:
        """Backs up the coldest snapshots, joins the step's offloads into one transfer, and returns the step's ops."""
        if self.host and self._device_snapshots.changed:
            self._device_snapshots.changed = False
            shortfall = max(self._num_ready_slots - self.snapshot_slots.num_free, 0)
            for node in [node for node in islice(self._device_snapshots, shortfall) if not node.backed_up]:
                self._offload_state(node)
        if self._unsent_pages or self._unsent_states:
            pages, states = sorted(self._unsent_pages, key=lambda move: move.start), self._unsent_states
            self._unsent_pages, self._unsent_states = [], []
            self.start_transfer(pages, states, partial(self._finish_offload, pages, states), to_host=True)
        ops, self._ops, self.num_evictions = self._ops, CacheOps(), 0
        ops.awaited = list(self._transfers)
        return ops

    def _finish_offload(self, pages: list[PageMove], states: list[StateMove], succeeded: bool) -> None:
        assert self.host is not None
        nodes = []
        for move in pages:
            counts, rest = self.pages.count_by_owner(move.pages), move.host_pages
            if move.evicts:
                self.num_offloading = [total - ended for total, ended in zip(self.num_offloading, counts, strict=True)]
            for node in reversed(list(move.node.upwards(move.start))):
                own, rest = (rest, rest) if node is move.node else rest.cut(node.size)
                if succeeded and node.in_tree:
                    node.host_pages = own
                    self.tree.emit_event(node, "mla_attention", "CPU", stored=True)
                else:
                    self.host.free(own.copy)
                self._offloading.remove(node)
                nodes.append((node, move.evicts))
        for node, _, copy in states:
            if succeeded and node.in_tree:
                node.host_state = copy
                self._host_snapshots.touch(node)
                self.tree.emit_event(node, "mamba", "CPU", stored=True)
            else:
                self.host.free(copy)
            self.unpin_state(node)
        for node, evicts in reversed(nodes):
            if evicts:
                self._finish_eviction(node)
            else:
                self.unpin(node)

    # Across a restart

    def host_index(self) -> HostIndex:
        """Returns the prefixes that can be resumed from the host alone."""
        return index_of(self.tree.nodes(), list(self._host_snapshots))

    def adopt_host_index(self, index: HostIndex) -> None:
        """Takes over the prefixes that an earlier start left in the ranks' host buffers. The pool must be new."""
        assert self.host is not None
        nodes = index.nodes()
        self.host.reserve(index.copies())
        for node in nodes:
            self.tree.attach(node)
            self.tree.emit_event(node, "mla_attention", "CPU", stored=True)
        for node in (nodes[place] for place in index.snapshots):
            self._host_snapshots.touch(node)
            self.tree.emit_event(node, "mamba", "CPU", stored=True)

    # Freeing

    @staticmethod
    def _leads_to_snapshot(node: Node) -> bool:
        return node.in_tree and bool(node.children or node.resumable)

    def _prune(self, node: Node | None) -> None:
        """Frees what has become useless, from `node` towards the root."""
        while node is not None:
            if not node.pages and not node.state_ref_count:
                self._drop_slot(node)  # A snapshot leaves the device with its pages.
            if not node.in_tree:
                self._free_unpinned(node)
                return
            if node.ref_count:
                return
            if self._leads_to_snapshot(node):
                self._merge(node)
                return
            self.tree.remove(node)
            self._free_unpinned(node)
            node = node.parent

    def _merge(self, node: Node) -> None:
        """Merges an unpinned node into its child if nothing sets them apart, to keep the tree small."""
        if node.resumable or len(node.children) != 1:
            return
        (child,) = node.children.values()
        same_tiers = (bool(child.pages), bool(child.host_pages)) == (bool(node.pages), bool(node.host_pages))
        if child.ref_count or not same_tiers or child.end - node.start > _MAX_MERGED_BLOCKS:
            return
        self.evictable.pop(node, None)  # Its pages stay evictable, as the child's.
        self._restored.pop(node, None)
        self.tree.merge(node)

    def _free_unpinned(self, node: Node) -> None:
        """Frees whatever nobody pins of a node that has left the tree."""
        if not node.state_ref_count:
            self._drop_slot(node)
            self._drop_host_state(node)
        if not node.ref_count:
            self._drop_pages(node)
            self._drop_host_pages(node)

    def _drop_host_duplicates(self, node: Node) -> None:
        """Drops the host's copies of whatever the device has too, and is not about to give up."""
        self._drop_host_pages(node)
        if node.slot is not None and not (node.state_ref_count or node.backed_up):
            self._drop_host_state(node)

    def _unlist(self, node: Node) -> None:
        if node in self.evictable:
            del self.evictable[node]
            self.num_evictable -= node.size

    def _drop_pages(self, node: Node) -> None:
        if node.pages:
            if not node.state_ref_count:
                self._drop_slot(node)
            self.tree.emit_event(node, "mla_attention", "GPU", stored=False)
            self._unlist(node)
            self._restored.pop(node, None)
            self.pages.free(node.pages)
            node.pages = packed()

    def _drop_host_pages(self, node: Node) -> None:
        if self.host and node.host_pages:
            self.tree.emit_event(node, "mla_attention", "CPU", stored=False)
            self.host.free(node.host_pages.copy)
            node.host_pages = None

    def _drop_slot(self, node: Node) -> None:
        if node.slot is not None:
            self.tree.emit_event(node, "mamba", "GPU", stored=False)
            self._device_snapshots.remove(node)
            self.snapshot_slots.free([node.slot])
            node.slot = None

    def _drop_host_state(self, node: Node) -> None:
        if self.host and node.host_state is not None:
            self.tree.emit_event(node, "mamba", "CPU", stored=False)
            self._host_snapshots.remove(node)
            self.host.free(node.host_state)
            node.host_state = None


def _worth_offloading(node: Node) -> bool:
    return node.priority is Priority.HIGH or (node.priority is Priority.LOW and not node.device_only)
