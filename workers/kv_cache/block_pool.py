"""Where each cached block is: on the device, on the host, or on its way there.

A prefix can resume only at a KDA checkpoint, so a block is kept only while one lies at or below it, and the
host makes room by dropping checkpoints. Pages move to the host when the device needs their room, tails first.
A slot must be free the moment that a request wants it, so the coldest checkpoints are copied there beforehand.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from itertools import count, islice

from kimi_launch.workers.kv_cache.allocators import FreeList, HostSpace, PagePool
from kimi_launch.workers.kv_cache.prefix_tree import Block, EvictionOrder, PrefixTree
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import CacheOps, HostCopy, KVTransfer

Ending = Callable[[bool], None]  # told whether a transfer succeeded on every rank
Stored = list[tuple[Block, int, HostCopy]]  # with the page or slot that is being copied


class TieredBlockPool:
    def __init__(self, settings: EngineSettings, sizes: PoolSizes) -> None:
        self.tree = PrefixTree(settings.cache_events)
        self.pages = PagePool(sizes.pages, settings.parallel_config.dcp_size)
        self.snapshot_slots = FreeList(sizes.snapshots, after=settings.max_batch_size)
        self.host = HostSpace(settings) if settings.host_cache_size else None
        self.idle: OrderedDict[Block, None] = OrderedDict()  # with a device page that nobody uses; coldest first
        self.leaving = [0] * self.pages.owners  # pages on their way to the host, by owner
        self.orders = CacheOps()  # for the next step
        self._device_order, self._host_order = EvictionOrder(), EvictionOrder()
        self._restored: dict[Block, None] = {}  # in both tiers, so their host copies are the first to go
        self._ready_slots = min(settings.max_batch_size, -(-sizes.snapshots // 2))  # kept free or backed up
        self._unsent_pages: Stored = []
        self._unsent_states: Stored = []
        self._endings: dict[int, Ending] = {}
        self._ids = count()

    def pin(self, block: Block) -> None:
        block.ref_count += 1
        self.idle.pop(block, None)

    def unpin(self, block: Block) -> None:
        block.ref_count -= 1
        if not block.ref_count and block.page is not None:
            self.idle[block] = None
        self._tidy(block)

    def unpin_state(self, block: Block) -> None:
        block.state_ref_count -= 1
        self._tidy(block)

    def offer_page(self, block: Block, page: int) -> int:
        """Give a pinned block its rows. Returns the page to use: if it has one already, `page` is freed."""
        if block.page is None:
            block.page = page
            self.tree.announce(block, "mla_attention", "GPU", stored=True)
        elif block.page != page:
            self.pages.give_back([page])
        return block.page

    def offer_checkpoint(self, block: Block, slot: int, *, sparse: bool) -> None:
        """Give a pinned block the state at its end."""
        block.sparse = sparse and (block.sparse or not block.resumable)
        if block.slot is None:
            block.slot = slot
            self.tree.announce(block, "mamba", "GPU", stored=True)
        else:
            self.snapshot_slots.give_back([slot])
        self.touch_checkpoint(block)

    def note_restored(self, block: Block) -> None:
        if block.in_tree:
            self._restored[block] = None

    def touch_checkpoint(self, block: Block) -> None:
        block.backed_up = False
        if block.slot is not None:
            self._device_order.touch(block)
        if block.host_state is not None:
            self._host_order.touch(block)

    def take_checkpoint_slot(self) -> int | None:
        """Never waits: a checkpoint that finds no slot is not made."""
        if not self.snapshot_slots.free and (victim := self._device_order.next_victim()):
            self._drop_slot(victim)
            self._tidy(victim)
        return self.snapshot_slots.take(1)[0] if self.snapshot_slots.free else None

    def expected_pages(self, owner: int | None = None) -> int:
        """Those that are free, or will be once the transfers under way have ended."""
        if owner is None:
            return self.pages.free + sum(self.leaving)
        return self.pages.free_at(owner) + self.leaving[owner]

    def reclaim(self, pages: int, owner: int | None = None) -> None:
        """Evict the coldest pages until that many are expected, or none is idle."""
        while self.idle and self.expected_pages(owner) < pages:
            self._evict(next(iter(self.idle)))

    def discard(self, root: Block) -> None:
        """Forget a block and all below it."""
        if root.in_tree:
            for block in self.tree.remove(root):
                self._free_unused(block)
            self._tidy(root.parent)

    def start_transfer(
        self, pages: list[tuple[int, HostCopy]], states: list[tuple[int, HostCopy]], ending: Ending, *, to_host: bool
    ) -> None:
        transfer = KVTransfer(next(self._ids), to_host, pages, states)
        self.orders.transfers.append(transfer)
        self._endings[transfer.id] = ending

    def end_transfer(self, transfer_id: int, succeeded: bool) -> None:
        self._endings.pop(transfer_id)(succeeded)

    def take_orders(self) -> CacheOps:
        if self.host and (short := self._ready_slots - self.snapshot_slots.free) > 0:
            for block in [block for block in islice(self._device_order, short) if not block.backed_up]:
                self._store_state(block)
        if self._unsent_pages or self._unsent_states:
            pages, states = sorted(self._unsent_pages, key=lambda stored: stored[0].depth), self._unsent_states
            self._unsent_pages, self._unsent_states = [], []
            units = ([(unit, copy) for _, unit, copy in stored] for stored in (pages, states))
            self.start_transfer(next(units), next(units), partial(self._end_store, pages, states), to_host=True)
        orders, self.orders = self.orders, CacheOps()
        orders.awaited = list(self._endings)
        return orders

    def _evict(self, block: Block) -> None:
        page = block.page
        assert page is not None
        owner = page % self.pages.owners
        self.pin(block)  # making room on the host may leave it with no checkpoint to serve
        if self.host and block.resumable and not block.state_ref_count and not self.host.could_hold(block.depth + 1):
            self._drop_slot(block)  # or its pages would push everything else off the host, in vain
            self._drop_host_state(block)
        self._store_state(block)
        wanted = block.host_page is None and self._leads_to_checkpoint(block)
        if wanted and (copy := self._take_host_room(owner)):
            self.leaving[owner] += 1
            self._unsent_pages.append((block, page, copy))
        else:
            self._leave_device(block)

    def _leave_device(self, block: Block) -> None:
        """End the pin of an eviction, and free the page unless a sequence has taken it meanwhile."""
        if block.ref_count == 1:
            if block.host_page is None:
                self.discard(block)
            self._drop_page(block)
        self.unpin(block)

    def _store_state(self, block: Block) -> None:
        """See that the host has, or will have, the checkpoint of a block that is about to lose its slot."""
        block.backed_up = True
        self._restored.pop(block, None)
        if block.host_state is not None:
            self._host_order.touch(block)
        elif block.slot is not None and not block.state_ref_count:
            block.state_ref_count += 1
            if copy := self._take_host_room(None, sparse=block.sparse):
                self._unsent_states.append((block, block.slot, copy))
            else:
                block.state_ref_count -= 1

    def _take_host_room(self, owner: int | None, *, sparse: bool = False) -> HostCopy | None:
        """A sparse checkpoint displaces no other kind."""
        if self.host is None:
            return None
        while (copy := self.host.take(owner)) is None:
            if self._restored:
                self._drop_host_copies(self._restored.popitem()[0])
            elif (victim := self._host_order.next_victim()) and (victim.sparse or not sparse):
                self._drop_host_state(victim)
                self._tidy(victim)
            else:
                break
        return copy

    def _drop_host_copies(self, block: Block) -> None:
        """Of whatever the device has too."""
        self._drop_host_page(block)
        if block.slot is not None and not block.state_ref_count:
            self._drop_host_state(block)

    def _end_store(self, pages: Stored, states: Stored, succeeded: bool) -> None:
        assert self.host is not None
        for block, page, copy in pages:
            self.leaving[page % self.pages.owners] -= 1
            if succeeded and block.in_tree:
                block.host_page = copy
                self.tree.announce(block, "mla_attention", "CPU", stored=True)
            else:
                self.host.give_back(copy)
        for block, _, copy in states:
            if succeeded and block.in_tree:
                block.host_state = copy
                self._host_order.touch(block)
                self.tree.announce(block, "mamba", "CPU", stored=True)
            else:
                self.host.give_back(copy)
            self.unpin_state(block)
        for block, _, _ in reversed(pages):
            self._leave_device(block)

    @staticmethod
    def _leads_to_checkpoint(block: Block) -> bool:
        return block.in_tree and bool(block.children or block.resumable)

    def _tidy(self, block: Block | None) -> None:
        """Free what has become useless, from `block` towards the root."""
        while block is not None:
            if block.page is None and not block.state_ref_count:
                self._drop_slot(block)  # a checkpoint leaves the device with its page
            if not block.in_tree:
                self._free_unused(block)
                return
            if block.ref_count or self._leads_to_checkpoint(block):
                return
            self.tree.remove(block)
            self._free_unused(block)
            block = block.parent

    def _free_unused(self, block: Block) -> None:
        """For a block that has left the tree."""
        if not block.state_ref_count:
            self._drop_slot(block)
            self._drop_host_state(block)
        if not block.ref_count:
            self._drop_page(block)
            self._drop_host_page(block)

    def _drop_page(self, block: Block) -> None:
        if block.page is not None:
            if not block.state_ref_count:
                self._drop_slot(block)
            self.tree.announce(block, "mla_attention", "GPU", stored=False)
            self.idle.pop(block, None)
            self._restored.pop(block, None)
            self.pages.give_back([block.page])
            block.page = None

    def _drop_host_page(self, block: Block) -> None:
        if self.host and block.host_page:
            self.tree.announce(block, "mla_attention", "CPU", stored=False)
            self.host.give_back(block.host_page)
            block.host_page = None

    def _drop_slot(self, block: Block) -> None:
        if block.slot is not None:
            self.tree.announce(block, "mamba", "GPU", stored=False)
            self._device_order.remove(block)
            self.snapshot_slots.give_back([block.slot])
            block.slot = None

    def _drop_host_state(self, block: Block) -> None:
        if self.host and block.host_state:
            self.tree.announce(block, "mamba", "CPU", stored=False)
            self._host_order.remove(block)
            self.host.give_back(block.host_state)
            block.host_state = None
