"""Gives sequences their pages and slots, starting from the longest cached prefix, and takes them back."""

from collections import Counter
from functools import partial

from kimi_launch.workers.kv_cache.allocators import FreeList
from kimi_launch.workers.kv_cache.block_pool import Tiers
from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Block
from kimi_launch.workers.kv_cache.request_blocks import Lease
from kimi_launch.workers.kv_cache.snapshots import Checkpoints
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import CacheOrders


class PrefixCache:
    def __init__(self, settings: EngineSettings, sizes: PoolSizes) -> None:
        self.tiers = Tiers(settings, sizes)
        self.checkpoints = Checkpoints(settings, self.tiers)
        self.slots = FreeList(settings.max_batch_size)
        self.device_hit_tokens = self.host_hit_tokens = 0
        self._settings = settings
        self._page = settings.page_size
        self._endings = 0  # of leases and transfers

    @property
    def changes(self) -> int:
        """Grows whenever a refused `admit` might succeed."""
        return self._endings + self.checkpoints.published

    def admit(self, token_ids: list[int], hasher: BlockHasher, *, reuse: bool, following: int) -> Lease | None:
        """A slot, and pages for all of `token_ids`; None if they cannot be had in this step.

        If it must wait for pages to reach the host, `following` more are sent with them, so that the requests
        behind it need not each wait a step of their own.
        """
        if not self.slots.free:
            return None
        last_boundary = (len(token_ids) - 1) // self._page  # in blocks; one token must run, to give logits
        digests = hasher.digests(token_ids, last_boundary) if reuse and self.checkpoints.enabled else ()
        matched = self.tiers.tree.match(digests)
        path = self._resumable_part(matched)
        needed = self._settings.pages_for(len(token_ids))
        if any(block.page is None and block.users for block in path):
            return None  # another sequence is bringing these pages back
        if reuse and len(path) < last_boundary and self.checkpoints.being_computed(token_ids, hasher, len(path)):
            return None
        if needed - sum(bool(block.users) for block in path) > self.tiers.expected_pages() + len(self.tiers.idle):
            return None
        for block in path:
            self.tiers.pin(block)
        if not self._make_room(path, needed, following):
            self._unpin(path)
            return None
        boundaries = frozenset(blocks * self._page for blocks in (len(matched), last_boundary))
        return self._lease(token_ids, hasher, path, needed, boundaries)

    def add_page(self, lease: Lease) -> None:
        lease.pages.append(self.tiers.pages.take(lease.shares))

    def release(self, lease: Lease, *, spoiled: bool = False) -> None:
        """With `spoiled`, nothing that the sequence wrote or read stays cached."""
        if lease.restoring:
            lease.abandoned = True
            return
        if spoiled and lease.path:
            self.tiers.discard(lease.path[0])
        self.checkpoints.release(lease, spoiled=spoiled)
        if lease.path and not lease.lost:
            self.tiers.touch_checkpoint(lease.path[-1])
        self.tiers.pages.give_back(lease.pages[len(lease.path) :])
        self._unpin(lease.path)
        self.slots.give_back([lease.slot])
        self._endings += 1

    def take_orders(self, pages_wanted_soon: int) -> CacheOrders:
        self.checkpoints.end_step()
        if self.tiers.host:  # a page then comes free only a step after its eviction
            self.tiers.reclaim(pages_wanted_soon)
        return self.tiers.take_orders()

    def end_transfer(self, transfer_id: int, succeeded: bool) -> None:
        self.tiers.end_transfer(transfer_id, succeeded)
        self._endings += 1

    def _resumable_part(self, matched: list[Block]) -> list[Block]:
        end = next((block.depth + 1 for block in reversed(matched) if block.resumable), 0)
        path, pool = matched[:end], self.tiers.pages
        # A page comes back to its recorded owner, so a prefix that is too lopsided could never be whole again.
        if path and pool.owners > 1 and max(Counter(map(self._owner, path)).values()) > pool.rank_pages:
            return []
        return path

    def _owner(self, block: Block) -> int:
        if block.page is not None:
            return block.page % self.tiers.pages.owners
        owner = block.host_page.owner if block.host_page else None
        assert owner is not None, "a listed block has its page in some tier"
        return owner

    def _make_room(self, path: list[Block], needed: int, following: int) -> bool:
        absent = Counter(self._owner(block) for block in path if block.page is None)
        new_pages = needed - len(path) + absent.total()
        if path:  # what is evicted needs room on the host, and must not take this checkpoint's
            path[-1].sparse = False
            path[-1].state_users += 1
            self.tiers.touch_checkpoint(path[-1])
        self.tiers.reclaim(new_pages)
        for owner, pages in absent.items():
            self.tiers.reclaim(pages, owner)
        pool = self.tiers.pages
        ready = pool.free >= new_pages and all(pool.free_at(owner) >= pages for owner, pages in absent.items())
        if not ready:
            taken_meanwhile = self.slots.used  # by running decodes, which come first
            self.tiers.reclaim(new_pages + following + taken_meanwhile)
            for owner, pages in absent.items():
                self.tiers.reclaim(pages + taken_meanwhile, owner)
        if path:
            self.tiers.unpin_state(path[-1])
        return ready

    def _lease(
        self, token_ids: list[int], hasher: BlockHasher, path: list[Block], needed: int, boundaries: frozenset[int]
    ) -> Lease:
        pool = self.tiers.pages
        pages = [pool.take_at(self._owner(block)) if block.page is None else block.page for block in path]
        (slot,) = self.slots.take(1)
        lease = Lease(token_ids, hasher, slot, path, pages, pool.shares(pages), len(path) * self._page, boundaries)
        while len(pages) < needed:
            self.add_page(lease)
        if path:
            self._resume(lease)
        return lease

    def _resume(self, lease: Lease) -> None:
        """Fill the slot, and the pages that are only on the host."""
        last = lease.path[-1]
        absent = [block for block in lease.path if block.page is None]
        pages = [(lease.pages[block.depth], block.host_page) for block in absent if block.host_page]
        states = [(lease.slot, last.host_state)] if last.slot is None and last.host_state else []
        if last.slot is not None:
            self.tiers.orders.copies.append((last.slot, lease.slot))
        if pages or states:
            lease.restoring = True
            last.state_users += 1
            self.tiers.start_transfer(pages, states, partial(self._end_restore, lease, absent), to_host=False)
        else:
            self.device_hit_tokens += lease.cached

    def _end_restore(self, lease: Lease, absent: list[Block], succeeded: bool) -> None:
        last, tiers = lease.path[-1], self.tiers
        lease.restoring, lease.lost = False, not succeeded
        if succeeded:
            self.host_hit_tokens += lease.cached
            tiers.orders.gathers += [lease.pages[block.depth] for block in absent]
            for block in absent:
                lease.use_page(block.depth, tiers.offer_page(block, lease.pages[block.depth]))
                tiers.note_restored(block)
            lease.shares = tiers.pages.shares(lease.pages)
            if last.listed and last.slot is None and (slot := tiers.take_checkpoint_slot()) is not None:
                tiers.orders.copies.append((lease.slot, slot))
                tiers.offer_checkpoint(last, slot, sparse=False)
        else:
            tiers.pages.give_back(lease.pages[block.depth] for block in absent)
            tiers.discard(absent[0] if absent else last)
        tiers.unpin_state(last)
        if lease.abandoned:
            self.release(lease)

    def _unpin(self, path: list[Block]) -> None:
        for block in reversed(path):  # so that tails are evicted before what they share
            self.tiers.unpin(block)
