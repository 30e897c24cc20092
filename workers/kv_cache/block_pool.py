"""Where each cached block is, and which is evicted when the device or the host needs room.

A prefix can resume only at a state snapshot, so a block is kept only while one lies at or below it.

- The device evicts the least recently used page that no request pins, and so a prefix's tail first. The page is
  offloaded if the host can take it, and otherwise its block is dropped with all below it.
- The host makes room by dropping its copies of restored blocks, and then snapshots, with the pages that led only there.
- A snapshot slot must be free the moment that a request wants it, so the coldest snapshots are copied to the host
  beforehand, and evicting one from the device waits for nothing.

`Block` has a diagram of the states.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count, islice

from kimi_launch.workers.kv_cache.allocators import FreeList, HostPool, PagePool
from kimi_launch.workers.kv_cache.prefix_tree import Block, PrefixTree
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import CacheOps, HostCopy, KVTransfer

TransferCallback = Callable[[bool], None]  # is told whether the transfer succeeded on every rank
Offloads = list[tuple[Block, int, HostCopy]]  # each with the page or slot that is being copied


class SnapshotEvictionOrder:
    """This orders one tier's snapshots for eviction: periodic ones first, and in each class by least recent use."""

    def __init__(self) -> None:
        self._periodic: dict[Block, None] = {}
        self._others: dict[Block, None] = {}

    def touch(self, block: Block) -> None:
        self.remove(block)
        (self._periodic if block.periodic else self._others)[block] = None

    def remove(self, block: Block) -> None:
        self._periodic.pop(block, None)
        self._others.pop(block, None)

    def __iter__(self) -> Iterator[Block]:
        return chain(self._periodic, self._others)

    def next_victim(self) -> Block | None:
        return next((block for block in self if not block.state_ref_count), None)


class TieredBlockPool:
    """The block pool owns pages and snapshot slots on the device and the host, and moves cached blocks between them."""

    def __init__(self, settings: EngineSettings, sizes: PoolSizes) -> None:
        self.tree = PrefixTree(settings.cache_events)
        self.pages = PagePool(sizes.pages, settings.parallel_config.dcp_size)
        self.snapshot_slots = FreeList(sizes.snapshots, after=settings.max_batch_size)
        self.host = HostPool(settings) if settings.host_cache_size else None
        self.evictable: OrderedDict[Block, None] = OrderedDict()  # unpinned blocks with a device page, coldest first
        self.num_offloading = [0] * self.pages.num_owners  # pages on their way to the host, by owner
        self._ops = CacheOps()  # for the next step
        self._device_snapshots, self._host_snapshots = SnapshotEvictionOrder(), SnapshotEvictionOrder()
        self._restored: dict[Block, None] = {}  # These are in both tiers, so their host copies are the first to go.
        self._num_ready_slots = min(settings.max_batch_size, -(-sizes.snapshots // 2))  # kept free or backed up
        self._unsent_pages: Offloads = []
        self._unsent_states: Offloads = []
        self._transfers: dict[int, TransferCallback] = {}  # those under way, by id
        self._transfer_ids = count()

    # Reference counts

    def pin(self, block: Block) -> None:
        block.ref_count += 1
        self.evictable.pop(block, None)

    def unpin(self, block: Block) -> None:
        block.ref_count -= 1
        if not block.ref_count and block.page is not None:
            self.evictable[block] = None
        self._prune(block)

    def pin_state(self, block: Block) -> None:
        block.state_ref_count += 1

    def unpin_state(self, block: Block) -> None:
        block.state_ref_count -= 1
        self._prune(block)

    # Caching

    def cache_page(self, block: Block, page: int) -> int:
        """Gives a pinned block its rows, and returns the page to use. If the block has one already, `page` is freed."""
        if block.page is None:
            block.page = page
            self.tree.emit_event(block, "mla_attention", "GPU", stored=True)
        elif block.page != page:
            self.pages.free([page])
        return block.page

    def cache_restored_page(self, block: Block, page: int) -> int:
        """Does as `cache_page` for a page from the host, whose shares the ranks have yet to gather."""
        self._ops.gathers.append(page)
        if block.in_tree:
            self._restored[block] = None
        return self.cache_page(block, page)

    def cache_snapshot(self, block: Block, slot: int, *, periodic: bool) -> None:
        """Gives a pinned block the state at its end. If the block has it already, `slot` is freed."""
        block.periodic = periodic and (block.periodic or not block.resumable)
        if block.slot is None:
            block.slot = slot
            self.tree.emit_event(block, "mamba", "GPU", stored=True)
        else:
            self.snapshot_slots.free([slot])
        self.touch_snapshot(block)

    def touch_snapshot(self, block: Block) -> None:
        block.backed_up = False
        if block.slot is not None:
            self._device_snapshots.touch(block)
        if block.host_state is not None:
            self._host_snapshots.touch(block)

    def invalidate(self, root: Block) -> None:
        """Forgets a block and all below it."""
        if root.in_tree:
            for block in self.tree.remove(root):
                self._free_unpinned(block)
            self._prune(root.parent)

    # Eviction

    def num_expected_pages(self, owner: int | None = None) -> int:
        """Counts the pages that are free, or will be once the transfers under way have ended."""
        if owner is None:
            return self.pages.num_free + sum(self.num_offloading)
        return self.pages.num_free_at(owner) + self.num_offloading[owner]

    def evict(self, num_pages: int, owner: int | None = None) -> None:
        """Evicts the coldest blocks until `num_pages` are expected to be free, or nothing is evictable."""
        while self.evictable and self.num_expected_pages(owner) < num_pages:
            self._evict_block(next(iter(self.evictable)))

    def allocate_snapshot_slot(self) -> int | None:
        """Evicts a snapshot if no slot is free. It never waits: a snapshot that finds no slot is not taken."""
        if not self.snapshot_slots.num_free and (victim := self._device_snapshots.next_victim()):
            self._drop_slot(victim)
            self._prune(victim)
        return self.snapshot_slots.allocate() if self.snapshot_slots.num_free else None

    def _evict_block(self, block: Block) -> None:
        page = block.page
        assert page is not None
        owner = page % self.pages.num_owners
        self.pin(block)  # Making room on the host may drop its last snapshot, which would prune it.
        if self.host and block.resumable and not block.state_ref_count and not self.host.could_hold(block.depth + 1):
            # The prefix's pages would push everything else off the host, and still not fit.
            self._drop_slot(block)
            self._drop_host_state(block)
        self._offload_state(block)
        worth_offloading = block.host_page is None and self._leads_to_snapshot(block)
        if worth_offloading and (copy := self._allocate_on_host(owner)):
            self.num_offloading[owner] += 1
            self._unsent_pages.append((block, page, copy))
        else:
            self._finish_eviction(block)

    def _finish_eviction(self, block: Block) -> None:
        """Ends the eviction's own pin, and frees the page unless a request has pinned it meanwhile."""
        if block.ref_count == 1:
            if block.host_page is None:
                self.invalidate(block)
            self._drop_page(block)
        self.unpin(block)

    def _offload_state(self, block: Block) -> None:
        """Sees that the host has, or will have, the snapshot of a block that is about to lose its slot."""
        block.backed_up = True
        self._restored.pop(block, None)
        if block.host_state is not None:
            self._host_snapshots.touch(block)
        elif block.slot is not None and not block.state_ref_count:
            block.state_ref_count += 1
            if copy := self._allocate_on_host(None, periodic=block.periodic):
                self._unsent_states.append((block, block.slot, copy))
            else:
                block.state_ref_count -= 1

    def _allocate_on_host(self, owner: int | None, *, periodic: bool = False) -> HostCopy | None:
        """Evicts from the host until there is room. A periodic snapshot displaces no snapshot of the other kind."""
        if self.host is None:
            return None
        while (copy := self.host.allocate(owner)) is None:
            if self._restored:
                self._drop_host_duplicates(self._restored.popitem()[0])
            elif (victim := self._host_snapshots.next_victim()) and (victim.periodic or not periodic):
                self._drop_host_state(victim)
                self._prune(victim)
            else:
                break
        return copy

    # Copies and transfers

    def copy_state(self, source_slot: int, target_slot: int) -> None:
        self._ops.copies.append((source_slot, target_slot))

    def start_transfer(
        self,
        pages: list[tuple[int, HostCopy]],
        states: list[tuple[int, HostCopy]],
        on_finish: TransferCallback,
        *,
        to_host: bool,
    ) -> None:
        transfer = KVTransfer(next(self._transfer_ids), to_host, pages, states)
        self._ops.transfers.append(transfer)
        self._transfers[transfer.id] = on_finish

    def finish_transfer(self, transfer_id: int, succeeded: bool) -> None:
        self._transfers.pop(transfer_id)(succeeded)

    def take_ops(self) -> CacheOps:
        """Backs up the coldest snapshots, joins the step's offloads into one transfer, and returns the step's ops."""
        if self.host and (shortfall := self._num_ready_slots - self.snapshot_slots.num_free) > 0:
            for block in [block for block in islice(self._device_snapshots, shortfall) if not block.backed_up]:
                self._offload_state(block)
        if self._unsent_pages or self._unsent_states:
            pages, states = sorted(self._unsent_pages, key=lambda offload: offload[0].depth), self._unsent_states
            self._unsent_pages, self._unsent_states = [], []
            self.start_transfer(
                [(page, copy) for _, page, copy in pages],
                [(slot, copy) for _, slot, copy in states],
                partial(self._finish_offload, pages, states),
                to_host=True,
            )
        ops, self._ops = self._ops, CacheOps()
        ops.awaited = list(self._transfers)
        return ops

    def _finish_offload(self, pages: Offloads, states: Offloads, succeeded: bool) -> None:
        assert self.host is not None
        for block, page, copy in pages:
            self.num_offloading[page % self.pages.num_owners] -= 1
            if succeeded and block.in_tree:
                block.host_page = copy
                self.tree.emit_event(block, "mla_attention", "CPU", stored=True)
            else:
                self.host.free(copy)
        for block, _, copy in states:
            if succeeded and block.in_tree:
                block.host_state = copy
                self._host_snapshots.touch(block)
                self.tree.emit_event(block, "mamba", "CPU", stored=True)
            else:
                self.host.free(copy)
            self.unpin_state(block)
        for block, _, _ in reversed(pages):
            self._finish_eviction(block)

    # Freeing

    @staticmethod
    def _leads_to_snapshot(block: Block) -> bool:
        return block.in_tree and bool(block.children or block.resumable)

    def _prune(self, block: Block | None) -> None:
        """Frees what has become useless, from `block` towards the root."""
        while block is not None:
            if block.page is None and not block.state_ref_count:
                self._drop_slot(block)  # A snapshot leaves the device with its page.
            if not block.in_tree:
                self._free_unpinned(block)
                return
            if block.ref_count or self._leads_to_snapshot(block):
                return
            self.tree.remove(block)
            self._free_unpinned(block)
            block = block.parent

    def _free_unpinned(self, block: Block) -> None:
        """Frees whatever nobody pins of a block that has left the tree."""
        if not block.state_ref_count:
            self._drop_slot(block)
            self._drop_host_state(block)
        if not block.ref_count:
            self._drop_page(block)
            self._drop_host_page(block)

    def _drop_host_duplicates(self, block: Block) -> None:
        """Drops the host's copies of whatever the device has too."""
        self._drop_host_page(block)
        if block.slot is not None and not block.state_ref_count:
            self._drop_host_state(block)

    def _drop_page(self, block: Block) -> None:
        if block.page is not None:
            if not block.state_ref_count:
                self._drop_slot(block)
            self.tree.emit_event(block, "mla_attention", "GPU", stored=False)
            self.evictable.pop(block, None)
            self._restored.pop(block, None)
            self.pages.free([block.page])
            block.page = None

    def _drop_host_page(self, block: Block) -> None:
        if self.host and block.host_page:
            self.tree.emit_event(block, "mla_attention", "CPU", stored=False)
            self.host.free(block.host_page)
            block.host_page = None

    def _drop_slot(self, block: Block) -> None:
        if block.slot is not None:
            self.tree.emit_event(block, "mamba", "GPU", stored=False)
            self._device_snapshots.remove(block)
            self.snapshot_slots.free([block.slot])
            block.slot = None

    def _drop_host_state(self, block: Block) -> None:
        if self.host and block.host_state:
            self.tree.emit_event(block, "mamba", "CPU", stored=False)
            self._host_snapshots.remove(block)
            self.host.free(block.host_state)
            block.host_state = None
