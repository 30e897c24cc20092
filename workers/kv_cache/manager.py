"""Gives sequences their pages and slots, starting from the longest cached prefix, and takes them back."""

from collections import Counter
from functools import partial

from kimi_launch.workers.kv_cache.allocators import FreeList
from kimi_launch.workers.kv_cache.block_pool import TieredBlockPool
from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Block
from kimi_launch.workers.kv_cache.request_blocks import RequestBlocks
from kimi_launch.workers.kv_cache.snapshots import StateSnapshots
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import CacheOps


class KVCacheManager:
    def __init__(self, settings: EngineSettings, sizes: PoolSizes) -> None:
        self.block_pool = TieredBlockPool(settings, sizes)
        self.snapshots = StateSnapshots(settings, self.block_pool)
        self.slots = FreeList(settings.max_batch_size)
        self.device_hit_tokens = self.host_hit_tokens = 0
        self._settings = settings
        self._page = settings.tokens_per_block
        self._endings = 0  # of leases and transfers

    @property
    def changes(self) -> int:
        """Grows whenever a refused `admit` might succeed."""
        return self._endings + self.snapshots.published

    def admit(self, token_ids: list[int], hasher: BlockHasher, *, reuse: bool, following: int) -> RequestBlocks | None:
        """A slot, and pages for all of `token_ids`; None if they cannot be had in this step.

        If it must wait for pages to reach the host, `following` more are sent with them, so that the requests
        behind it need not each wait a step of their own.
        """
        if not self.slots.free:
            return None
        last_boundary = (len(token_ids) - 1) // self._page  # in blocks; one token must run, to give logits
        digests = hasher.digests(token_ids, last_boundary) if reuse and self.snapshots.enabled else ()
        matched = self.block_pool.tree.match(digests)
        path = self._resumable_part(matched)
        needed = self._settings.pages_for(len(token_ids))
        if any(block.page is None and block.ref_count for block in path):
            return None  # another sequence is bringing these pages back
        if reuse and len(path) < last_boundary and self.snapshots.being_computed(token_ids, hasher, len(path)):
            return None
        if needed - sum(bool(block.ref_count) for block in path) > self.block_pool.expected_pages() + len(
            self.block_pool.idle
        ):
            return None
        for block in path:
            self.block_pool.pin(block)
        if not self._make_room(path, needed, following):
            self._unpin(path)
            return None
        boundaries = frozenset(blocks * self._page for blocks in (len(matched), last_boundary))
        return self._lease(token_ids, hasher, path, needed, boundaries)

    def add_page(self, request_blocks: RequestBlocks) -> None:
        request_blocks.pages.append(self.block_pool.pages.take(request_blocks.shares))

    def release(self, request_blocks: RequestBlocks, *, spoiled: bool = False) -> None:
        """With `spoiled`, nothing that the sequence wrote or read stays cached."""
        if request_blocks.restoring:
            request_blocks.abandoned = True
            return
        if spoiled and request_blocks.path:
            self.block_pool.discard(request_blocks.path[0])
        self.snapshots.release(request_blocks, spoiled=spoiled)
        if request_blocks.path and not request_blocks.lost:
            self.block_pool.touch_checkpoint(request_blocks.path[-1])
        self.block_pool.pages.give_back(request_blocks.pages[len(request_blocks.path) :])
        self._unpin(request_blocks.path)
        self.slots.give_back([request_blocks.slot])
        self._endings += 1

    def take_orders(self, pages_wanted_soon: int) -> CacheOps:
        self.snapshots.end_step()
        if self.block_pool.host:  # a page then comes free only a step after its eviction
            self.block_pool.reclaim(pages_wanted_soon)
        return self.block_pool.take_orders()

    def end_transfer(self, transfer_id: int, succeeded: bool) -> None:
        self.block_pool.end_transfer(transfer_id, succeeded)
        self._endings += 1

    def _resumable_part(self, matched: list[Block]) -> list[Block]:
        end = next((block.depth + 1 for block in reversed(matched) if block.resumable), 0)
        path, pool = matched[:end], self.block_pool.pages
        # A page comes back to its recorded owner, so a prefix that is too lopsided could never be whole again.
        if path and pool.owners > 1 and max(Counter(map(self._owner, path)).values()) > pool.rank_pages:
            return []
        return path

    def _owner(self, block: Block) -> int:
        if block.page is not None:
            return block.page % self.block_pool.pages.owners
        owner = block.host_page.owner if block.host_page else None
        assert owner is not None, "a listed block has its page in some tier"
        return owner

    def _make_room(self, path: list[Block], needed: int, following: int) -> bool:
        absent = Counter(self._owner(block) for block in path if block.page is None)
        new_pages = needed - len(path) + absent.total()
        if path:  # what is evicted needs room on the host, and must not take this checkpoint's
            path[-1].sparse = False
            path[-1].state_ref_count += 1
            self.block_pool.touch_checkpoint(path[-1])
        self.block_pool.reclaim(new_pages)
        for owner, pages in absent.items():
            self.block_pool.reclaim(pages, owner)
        pool = self.block_pool.pages
        ready = pool.free >= new_pages and all(pool.free_at(owner) >= pages for owner, pages in absent.items())
        if not ready:
            taken_meanwhile = self.slots.used  # by running decodes, which come first
            self.block_pool.reclaim(new_pages + following + taken_meanwhile)
            for owner, pages in absent.items():
                self.block_pool.reclaim(pages + taken_meanwhile, owner)
        if path:
            self.block_pool.unpin_state(path[-1])
        return ready

    def _lease(
        self, token_ids: list[int], hasher: BlockHasher, path: list[Block], needed: int, boundaries: frozenset[int]
    ) -> RequestBlocks:
        pool = self.block_pool.pages
        pages = [pool.take_at(self._owner(block)) if block.page is None else block.page for block in path]
        (slot,) = self.slots.take(1)
        request_blocks = RequestBlocks(
            token_ids, hasher, slot, path, pages, pool.shares(pages), len(path) * self._page, boundaries
        )
        while len(pages) < needed:
            self.add_page(request_blocks)
        if path:
            self._resume(request_blocks)
        return request_blocks

    def _resume(self, request_blocks: RequestBlocks) -> None:
        """Fill the slot, and the pages that are only on the host."""
        last = request_blocks.path[-1]
        absent = [block for block in request_blocks.path if block.page is None]
        pages = [(request_blocks.pages[block.depth], block.host_page) for block in absent if block.host_page]
        states = [(request_blocks.slot, last.host_state)] if last.slot is None and last.host_state else []
        if last.slot is not None:
            self.block_pool.orders.copies.append((last.slot, request_blocks.slot))
        if pages or states:
            request_blocks.restoring = True
            last.state_ref_count += 1
            self.block_pool.start_transfer(
                pages, states, partial(self._end_restore, request_blocks, absent), to_host=False
            )
        else:
            self.device_hit_tokens += request_blocks.num_computed_tokens

    def _end_restore(self, request_blocks: RequestBlocks, absent: list[Block], succeeded: bool) -> None:
        last, tiers = request_blocks.path[-1], self.block_pool
        request_blocks.restoring, request_blocks.lost = False, not succeeded
        if succeeded:
            self.host_hit_tokens += request_blocks.num_computed_tokens
            tiers.orders.gathers += [request_blocks.pages[block.depth] for block in absent]
            for block in absent:
                request_blocks.use_page(block.depth, tiers.offer_page(block, request_blocks.pages[block.depth]))
                tiers.note_restored(block)
            request_blocks.shares = tiers.pages.shares(request_blocks.pages)
            if last.in_tree and last.slot is None and (slot := tiers.take_checkpoint_slot()) is not None:
                tiers.orders.copies.append((request_blocks.slot, slot))
                tiers.offer_checkpoint(last, slot, sparse=False)
        else:
            tiers.pages.give_back(request_blocks.pages[block.depth] for block in absent)
            tiers.discard(absent[0] if absent else last)
        tiers.unpin_state(last)
        if request_blocks.abandoned:
            self.release(request_blocks)

    def _unpin(self, path: list[Block]) -> None:
        for block in reversed(path):  # so that tails are evicted before what they share
            self.block_pool.unpin(block)
