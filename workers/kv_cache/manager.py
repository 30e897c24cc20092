"""The KV cache as the scheduler sees it: allocation from the longest cached prefix, growth, and freeing."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from kimi_launch.workers.kv_cache.allocators import FreeList
from kimi_launch.workers.kv_cache.block_pool import TieredBlockPool
from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Block
from kimi_launch.workers.kv_cache.request_blocks import RequestBlocks
from kimi_launch.workers.kv_cache.snapshots import StateSnapshots
from kimi_launch.workers.messages import CacheEvent, TokenIds
from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import CacheOps

EVICTION_LEAD_STEPS = 8  # that an evicted page may take to reach the host, before a decode has to wait for it


class KVCacheUsage(NamedTuple):
    """This says how full the cache is. `SchedulerStats` explains the fields."""

    used_pages: int
    used_bytes: int
    cached_bytes: int
    host_bytes: int


class KVCacheManager:
    """The KV cache manager gives requests their pages of MLA rows and their slots of KDA state, and takes them back.

    This is the scheduler's only way into the cache. It keeps books and moves no data: the copies that it needs are
    collected in `CacheOps`, which the ranks carry out with the next step.
    """

    def __init__(self, settings: EngineSettings, sizes: PoolSizes) -> None:
        self.block_pool = TieredBlockPool(settings, sizes)
        self.device_hit_tokens = self.host_hit_tokens = 0
        self._snapshots = StateSnapshots(settings, self.block_pool)
        self._slots = FreeList(settings.max_batch_size)
        self._settings = settings
        self._tokens_per_block = settings.tokens_per_block
        self._page_bytes = unit_bytes(settings, "mla_attention") / settings.parallel_config.dcp_size
        self._slot_bytes = unit_bytes(settings, "mamba")
        self._num_finished = 0  # requests freed, transfers ended and resets

    @property
    def num_free_slots(self) -> int:
        return self._slots.num_free

    @property
    def num_used_slots(self) -> int:
        """Counts the running requests, and the aborted ones whose restore has yet to end."""
        return self._slots.num_used

    @property
    def num_pages(self) -> int:
        return self.block_pool.pages.capacity

    @property
    def num_expected_pages(self) -> int:
        """Counts the pages that are free, or will be once they have reached the host."""
        return self.block_pool.num_expected_pages()

    @property
    def version(self) -> int:
        """Grows whenever an `allocate_slots` that was refused might now succeed."""
        return self._num_finished + self._snapshots.version

    def usage(self) -> KVCacheUsage:
        pool = self.block_pool
        cached_pages = len(pool.evictable) + sum(pool.num_offloading)
        used_pages = pool.pages.num_used - cached_pages
        return KVCacheUsage(
            used_pages=used_pages,
            used_bytes=int(used_pages * self._page_bytes) + self._slots.num_used * self._slot_bytes,
            cached_bytes=int(cached_pages * self._page_bytes) + pool.snapshot_slots.num_used * self._slot_bytes,
            host_bytes=pool.host.used_bytes if pool.host else 0,
        )

    # A request's pages and slot

    def num_cached_tokens(self, token_ids: TokenIds, hasher: BlockHasher) -> int:
        """Returns the hit that `allocate_slots` would give now, and changes nothing."""
        max_hit_blocks = (len(token_ids) - 1) // self._tokens_per_block
        matched = self.block_pool.tree.match(
            hasher.digests(token_ids, max_hit_blocks) if self._snapshots.enabled else ()
        )
        return next((block.depth + 1 for block in reversed(matched) if block.resumable), 0) * self._tokens_per_block

    def allocate_slots(
        self, token_ids: TokenIds, hasher: BlockHasher, *, reuse: bool, prefilling: Iterable[RequestBlocks] = ()
    ) -> RequestBlocks | None:
        """Returns a state slot and pages for all of `token_ids`, or None if they cannot be had in this step.

        With `reuse`, they begin with the longest cached prefix that ends at a state snapshot. The request also
        waits if one of `prefilling` is about to compute more of its prefix.
        """
        if not self._slots.num_free:
            return None
        pool = self.block_pool
        max_hit_blocks = (len(token_ids) - 1) // self._tokens_per_block  # One token must run, to give logits.
        digests = hasher.digests(token_ids, max_hit_blocks) if reuse and self._snapshots.enabled else ()
        matched = pool.tree.match(digests)
        path = self._resumable_prefix(matched)
        if any(block.page is None and block.ref_count for block in path):
            return None  # Another request is restoring these pages.
        if reuse and self._snapshots.await_prefill(token_ids, hasher, len(path), prefilling):
            return None
        num_pages = self._settings.pages_for(len(token_ids))
        num_shared = sum(1 for block in path if block.ref_count)
        if num_pages - num_shared > pool.num_expected_pages() + len(pool.evictable):
            return None
        for block in path:
            pool.pin(block)
        if not self._make_room(path, num_pages):
            self._unpin(path)
            return None
        # Later requests are likeliest to resume where this one branches off, and at the end of its prompt.
        snapshot_positions = frozenset(count * self._tokens_per_block for count in (len(matched), max_hit_blocks))
        return self._allocate(token_ids, hasher, path, num_pages, snapshot_positions)

    def append_page(self, blocks: RequestBlocks, num_starved: int) -> bool:
        """Adds a page if one is free after eviction, which also makes room for `num_starved` waiting decodes."""
        self.block_pool.evict(1 + num_starved)
        if not self.block_pool.pages.num_free:
            return False
        self._append_free_page(blocks)
        return True

    def append_spare_pages(self, blocks: RequestBlocks, num_tokens: int, num_starved: int) -> bool:
        """Adds pages towards `num_tokens`, leaving one for each starved decode. Returns whether they now suffice."""
        while len(blocks.pages) * self._tokens_per_block < num_tokens:
            self.block_pool.evict(1 + num_starved)
            if self.block_pool.pages.num_free <= num_starved:
                return False
            self._append_free_page(blocks)
        return True

    def free(self, blocks: RequestBlocks, *, invalidate: bool = False) -> None:
        """Takes back all that a request holds. With `invalidate`, nothing that it wrote or read stays cached."""
        if blocks.restoring:
            blocks.free_after_restore = True
            return
        pool = self.block_pool
        if invalidate and blocks.path:
            pool.invalidate(blocks.path[0])
        self._snapshots.release(blocks, invalidate=invalidate)
        if blocks.path and not blocks.restore_failed:
            pool.touch_snapshot(blocks.path[-1])
        pool.pages.free(blocks.pages[len(blocks.path) :])
        self._unpin(blocks.path)
        self._slots.free([blocks.slot])
        self._num_finished += 1

    def reset_prefix_cache(self, running: Iterable[RequestBlocks]) -> None:
        """Forgets every cached block, with no events. What a request or a transfer pins is freed once it lets go.

        The running requests cache nothing from here on, or they would bring the forgotten prefixes back.
        """
        for blocks in running:
            blocks.cacheable = False
        pool = self.block_pool
        for root in [block for block in pool.tree.blocks.values() if block.parent is None]:
            pool.invalidate(root)
        pool.tree.take_events()
        self._num_finished += 1

    # A request's state snapshots, which `StateSnapshots` explains

    def plan_prefill_snapshots(self, blocks: RequestBlocks, end: int) -> tuple[tuple[int, int], ...]:
        return self._snapshots.plan_prefill(blocks, end)

    def publish_prefill_snapshots(self, blocks: RequestBlocks) -> None:
        self._snapshots.publish_saved(blocks)

    def roll_snapshot(self, blocks: RequestBlocks, end: int) -> None:
        self._snapshots.roll(blocks, end)

    def rolling_snapshot_slot(self, blocks: RequestBlocks) -> int | None:
        return self._snapshots.rolling_slot(blocks)

    def note_snapshot_rolled(self, blocks: RequestBlocks, end: int) -> None:
        self._snapshots.note_rolled(blocks, end)

    def discard_rolling_snapshot(self, blocks: RequestBlocks) -> None:
        self._snapshots.stop_rolling(blocks)

    # Once a step

    def take_ops(self, num_pages_wanted_soon: int) -> CacheOps:
        """Closes a step's planning, and returns the copies that the ranks must make before that step."""
        if self.block_pool.host:  # An evicted page then comes free a step later at best, so eviction starts early.
            self.block_pool.evict(num_pages_wanted_soon)
        return self.block_pool.take_ops()

    def finish_transfers(self, succeeded_by_id: dict[int, bool]) -> None:
        """Takes the ranks' verdicts on transfers. A request whose restore failed has `restore_failed` set."""
        for transfer_id, succeeded in succeeded_by_id.items():
            self.block_pool.finish_transfer(transfer_id, succeeded)
            self._num_finished += 1

    def take_events(self) -> list[CacheEvent]:
        return self.block_pool.tree.take_events()

    def _resumable_prefix(self, matched: list[Block]) -> list[Block]:
        """Returns the matched blocks up to the last one that has a state snapshot."""
        end = next((block.depth + 1 for block in reversed(matched) if block.resumable), 0)
        path, pages = matched[:end], self.block_pool.pages
        # A page comes back to its recorded owner, so a prefix that is too lopsided could never be whole again.
        if path and pages.num_owners > 1 and max(Counter(map(self._owner, path)).values()) > pages.owner_capacity:
            return []
        return path

    def _owner(self, block: Block) -> int:
        if block.page is not None:
            return block.page % self.block_pool.pages.num_owners
        owner = block.host_page.owner if block.host_page else None
        assert owner is not None, "a block in the tree has its page in some tier"
        return owner

    def _make_room(self, path: list[Block], num_pages: int) -> bool:
        """Evicts for a request's new and restored pages, and returns whether they are all free already."""
        pool, pages = self.block_pool, self.block_pool.pages
        to_restore = Counter(self._owner(block) for block in path if block.page is None)
        num_needed = num_pages - len(path) + to_restore.total()
        if path:  # What is evicted needs room on the host, and must not take this snapshot's.
            path[-1].periodic = False
            pool.pin_state(path[-1])
            pool.touch_snapshot(path[-1])
        pool.evict(num_needed)
        for owner, count in to_restore.items():
            pool.evict(count, owner)
        ready = pages.num_free >= num_needed and all(
            pages.num_free_at(owner) >= count for owner, count in to_restore.items()
        )
        if not ready:
            taken_meanwhile = self._slots.num_used  # by running decodes, which come first
            pool.evict(num_needed + taken_meanwhile)
            for owner, count in to_restore.items():
                pool.evict(count + taken_meanwhile, owner)
        if path:
            pool.unpin_state(path[-1])
        return ready

    def _allocate(
        self, token_ids: TokenIds, hasher: BlockHasher, path: list[Block], num_pages: int, positions: frozenset[int]
    ) -> RequestBlocks:
        page_pool = self.block_pool.pages
        pages = [page_pool.allocate_at(self._owner(block)) if block.page is None else block.page for block in path]
        blocks = RequestBlocks(
            token_ids,
            hasher,
            self._slots.allocate(),
            path,
            pages,
            pages_per_owner=page_pool.count_by_owner(pages),
            num_computed_tokens=len(path) * self._tokens_per_block,
            snapshot_positions=positions,
        )
        while len(pages) < num_pages:
            self._append_free_page(blocks)
        if path:
            self._resume(blocks)
        return blocks

    def _append_free_page(self, blocks: RequestBlocks) -> None:
        blocks.pages.append(self.block_pool.pages.allocate(blocks.pages_per_owner))

    def _resume(self, blocks: RequestBlocks) -> None:
        """Fills the request's slot from the prefix's snapshot, and restores whatever is only on the host."""
        pool, last = self.block_pool, blocks.path[-1]
        absent = [block for block in blocks.path if block.page is None]
        pages = [(blocks.pages[block.depth], block.host_page) for block in absent if block.host_page]
        states = [(blocks.slot, last.host_state)] if last.slot is None and last.host_state else []
        if last.slot is not None:
            pool.copy_state(last.slot, blocks.slot)
        if pages or states:
            blocks.restoring = True
            pool.pin_state(last)
            pool.start_transfer(pages, states, partial(self._finish_restore, blocks, absent), to_host=False)
        else:
            self.device_hit_tokens += blocks.num_computed_tokens

    def _finish_restore(self, blocks: RequestBlocks, absent: list[Block], succeeded: bool) -> None:
        pool, last = self.block_pool, blocks.path[-1]
        blocks.restoring, blocks.restore_failed = False, not succeeded
        if succeeded:
            self.host_hit_tokens += blocks.num_computed_tokens
            for block in absent:
                blocks.use_page(block.depth, pool.cache_restored_page(block, blocks.pages[block.depth]))
            blocks.pages_per_owner = pool.pages.count_by_owner(blocks.pages)
            if last.in_tree and last.slot is None and (slot := pool.allocate_snapshot_slot()) is not None:
                pool.copy_state(blocks.slot, slot)
                pool.cache_snapshot(last, slot, periodic=False)
        else:
            pool.pages.free(blocks.pages[block.depth] for block in absent)
            pool.invalidate(absent[0] if absent else last)
        pool.unpin_state(last)
        if blocks.free_after_restore:
            self.free(blocks)

    def _unpin(self, path: list[Block]) -> None:
        for block in reversed(path):  # Tails are thus evicted before the blocks that they share.
            self.block_pool.unpin(block)
