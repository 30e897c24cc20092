"""For the scheduler, the manager allocates from the longest cached prefix, grows a request's share and frees it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import numpy as np

from kimi_launch.workers.kv_cache.allocators import FreeList, count_owners, packed
from kimi_launch.workers.kv_cache.block_pool import MAX_EVICTIONS, PageMove, StateMove, TieredBlockPool
from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Match, Node, Priority
from kimi_launch.workers.kv_cache.request_blocks import RequestBlocks
from kimi_launch.workers.kv_cache.snapshots import StateSnapshots
from kimi_launch.workers.kv_cache.turns import Turn
from kimi_launch.workers.messages import CacheEvent, KVSource, TokenIds
from kimi_launch.workers.spec.memory.kv_cache import RESERVED, unit_bytes
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import CacheOps, KVLoad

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
        self.device_hit_tokens = self.host_hit_tokens = self.imported_tokens = 0
        self._snapshots = StateSnapshots(settings, self.block_pool)
        self._slots = FreeList(range(RESERVED + 1, RESERVED + 1 + settings.max_batch_size))
        self._settings = settings
        self._tokens_per_block = settings.tokens_per_block
        self._page_bytes = unit_bytes(settings, "mla_attention") / settings.parallel_config.dcp_size
        self._slot_bytes = unit_bytes(settings, "mamba")
        # The requests that were refused in this step, to wait for eviction, need so many free and so many cached pages.
        self._num_awaited_pages = self._num_awaited_hits = 0
        self._num_finished = 0  # requests freed, transfers ended, resets, and steps that left evictions to the next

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
        cached_pages = pool.num_evictable + sum(pool.num_offloading)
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
        path = self._match(token_ids, hasher, reuse=True).resumable_path()
        return path[-1].end * self._tokens_per_block if path else 0

    def allocate_slots(
        self,
        token_ids: TokenIds,
        hasher: BlockHasher,
        *,
        reuse: bool,
        prefilling: Iterable[RequestBlocks] = (),
        importing: bool = False,
    ) -> RequestBlocks | None:
        """Returns a state slot and pages for all of `token_ids`, or None if they cannot be had in this step.

        With `reuse`, they begin with the longest cached prefix that ends at a state snapshot. The request also
        waits if one of `prefilling` is about to compute more of its prefix. One that is `importing` gets its state
        from elsewhere, and so takes every cached page of its prefix.
        """
        if not self._slots.num_free:
            return None
        pool, match = self.block_pool, self._match(token_ids, hasher, reuse=reuse)
        path = self._restorable(self._paged_path(match) if importing else match.resumable_path())
        num_hits = path[-1].end if path else 0
        if any(node.ref_count and not node.pages for node in path):
            return None  # Another request is restoring these pages.
        if reuse and self._snapshots.await_prefill(token_ids, hasher, num_hits, prefilling):
            return None
        num_pages = self._settings.pages_for(len(token_ids))
        num_shared = sum(node.size for node in path if node.ref_count)
        if num_pages - num_shared > pool.num_expected_pages() + pool.num_evictable:
            return None
        for node in path:
            pool.pin(node)
        if not self._make_room(path, num_pages - num_hits):
            for node in reversed(path):
                pool.unpin(node)
            return None
        blocks, absent = self._allocate(token_ids, hasher, path, num_pages)
        if path:
            self._resume(blocks, path[-1], absent, with_state=not importing)
        if self._snapshots.enabled:
            self._snapshots.begin(blocks, match)
        return blocks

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
        if invalidate and blocks.last:
            pool.invalidate(list(blocks.last.upwards())[-1])
        self._snapshots.release(blocks, invalidate=invalidate)
        pool.pages.free(blocks.pages[blocks.num_shared_pages :] + blocks.duplicates)
        for node in blocks.last.upwards() if blocks.last else ():  # Tails are thus evicted before what they share.
            pool.unpin(node)
        self._slots.free([blocks.slot])
        self._num_finished += 1

    def reset_prefix_cache(self, running: Iterable[RequestBlocks]) -> None:
        """Forgets every cached block, with no events. What a request or a transfer pins is freed once it lets go.

        The running requests cache nothing from here on, or they would bring the forgotten prefixes back.
        """
        for blocks in running:
            blocks.cacheable = False
        self.block_pool.clear()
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

    # A handover between replicas, which `KVConnectorScheduler` explains

    def after_planned_steps(self, on_finish: Callable[[], None]) -> None:
        """Calls back once every rank has run all that is planned so far, which an empty transfer shows."""
        self.block_pool.start_transfer([], [], lambda _: on_finish(), to_host=True)

    def load(
        self, blocks: RequestBlocks, end: int, source: KVSource, remote_pages: list[int], remote_slot: int | None
    ) -> None:
        """Loads the request's pages up to `end` tokens. `remote_pages` has all of the source's, from the first on."""
        lacking = slice(blocks.num_computed_tokens // self._tokens_per_block, self._settings.pages_for(end))
        load = KVLoad(0, source, remote_pages[lacking], blocks.pages[lacking].tolist(), remote_slot, blocks.slot)
        blocks.restoring = True
        self.block_pool.start_load(load, partial(self._finish_load, blocks, end))

    def publish_imported(self, blocks: RequestBlocks) -> None:
        self._snapshots.publish_imported(blocks)

    # Before a planned restart

    def offload_all(self) -> None:
        if self.block_pool.host:
            self.block_pool.evict(self.num_pages)

    # Once a step

    def take_ops(self, num_pages_wanted_soon: int) -> CacheOps:
        """Closes a step's planning, and returns the copies that the ranks must make before that step."""
        # With a host, evicted pages come free some steps later, so what the streams take meanwhile is kept free.
        if self.block_pool.host:
            size, lead = self._tokens_per_block, EVICTION_LEAD_STEPS * (1 + self._settings.max_draft_len)
            self.block_pool.evict(num_pages_wanted_soon + self._slots.num_used * min(lead, size) // size)
        self._num_awaited_pages = self._num_awaited_hits = 0
        self._num_finished += self.block_pool.num_evictions >= MAX_EVICTIONS
        return self.block_pool.take_ops()

    def finish_transfers(self, succeeded_by_id: dict[int, bool]) -> None:
        """Takes the ranks' verdicts on transfers. A request whose restore failed has `restore_failed` set."""
        for transfer_id, succeeded in succeeded_by_id.items():
            self.block_pool.finish_transfer(transfer_id, succeeded)
            self._num_finished += 1

    def take_events(self) -> list[CacheEvent]:
        """Leaves some of a long prefix's events to later steps."""
        return self.block_pool.tree.take_events()

    @property
    def has_events(self) -> bool:
        return self.block_pool.tree.has_events

    def _match(self, token_ids: TokenIds, hasher: BlockHasher, *, reuse: bool) -> Match:
        max_hit_blocks = (len(token_ids) - 1) // self._tokens_per_block  # One token must run, to give logits.
        return self.block_pool.tree.match(token_ids, hasher, max_hit_blocks if reuse else 0)

    def _paged_path(self, match: Match) -> list[Node]:
        return [*match.path[:-1], self.block_pool.split(match.path[-1], match.num_blocks)] if match.path else []

    def _restorable(self, path: list[Node]) -> list[Node]:
        pages = self.block_pool.pages
        # A page comes back to its recorded owner, so a prefix that is too lopsided could never be whole again.
        if path and path[-1].end > pages.owner_capacity and any(absent := self._absent_by_owner(path)):
            present = pages.count_by_owner(packed(b"".join(node.pages for node in path)))
            if max(map(sum, zip(absent, present, strict=True))) > pages.owner_capacity:
                return []
        return path

    def _absent_by_owner(self, path: list[Node]) -> list[int]:
        """Counts the pages that only the host has."""
        absent = [node.host_pages.owners for node in path if node.host_pages and not node.pages]
        return count_owners(np.concatenate(absent), self.block_pool.pages.num_owners) if absent else []

    def _make_room(self, path: list[Node], num_new_pages: int) -> bool:
        """Evicts for a request's new and restored pages, and returns whether they are all free already."""
        pool, pages = self.block_pool, self.block_pool.pages
        to_restore = {owner: count for owner, count in enumerate(self._absent_by_owner(path)) if count}
        num_needed = num_new_pages + sum(to_restore.values())
        if path:  # What is evicted needs room on the host, and must not take this snapshot's.
            pool.pin_state(path[-1])
        pool.evict(num_needed, bounded=True)
        for owner, count in to_restore.items():
            pool.evict(count, owner, bounded=True)
        ready = pages.num_free >= num_needed and all(
            pages.num_free_at(owner) >= count for owner, count in to_restore.items()
        )
        if not ready:
            taken_meanwhile = self._slots.num_used  # by running decodes, which come first
            room = pool.num_expected_pages() + pool.num_evictable - self._num_awaited_hits - taken_meanwhile
            if self._num_awaited_pages + num_needed <= room:  # It can then be admitted together with those before it.
                self._num_awaited_pages += num_needed
                self._num_awaited_hits += sum(len(node.pages) for node in path)
            pool.evict(max(self._num_awaited_pages, num_needed) + taken_meanwhile, bounded=True)
            for owner, count in to_restore.items():
                pool.evict(count + taken_meanwhile, owner, bounded=True)
        if path:
            if not ready:  # It must last until the request is admitted.
                pool.touch_snapshot(path[-1], Priority.HIGH)
            pool.unpin_state(path[-1])
        return ready

    def _allocate(
        self, token_ids: TokenIds, hasher: BlockHasher, path: list[Node], num_pages: int
    ) -> tuple[RequestBlocks, list[PageMove]]:
        """Also returns the moves that would restore the pages which only the host has."""
        page_pool, pages, absent = self.block_pool.pages, packed(), []
        for node in path:
            if node.pages:
                pages += node.pages
            else:
                assert node.host_pages is not None, "a node in the tree has its pages in some tier"
                absent.append(
                    PageMove(node, node.start, page_pool.allocate_at(node.host_pages.owners), node.host_pages)
                )
                pages += absent[-1].pages
        blocks = RequestBlocks(
            token_ids,
            hasher,
            self._slots.allocate(),
            path[-1] if path else None,
            pages,
            pages_per_owner=page_pool.count_by_owner(pages),
            num_computed_tokens=len(pages) * self._tokens_per_block,
            turn=Turn.of_prompt(len(token_ids), self._tokens_per_block),
        )
        pages += page_pool.allocate(num_pages - len(pages), blocks.pages_per_owner)
        return blocks, absent

    def _append_free_page(self, blocks: RequestBlocks) -> None:
        blocks.pages += self.block_pool.pages.allocate(1, blocks.pages_per_owner)

    def _resume(self, blocks: RequestBlocks, last: Node, absent: list[PageMove], *, with_state: bool) -> None:
        """Fills the request's slot from the prefix's snapshot, and restores whatever is only on the host."""
        pool, states = self.block_pool, []
        if with_state and last.slot is not None:
            pool.copy_state(last.slot, blocks.slot)
        elif with_state and last.host_state is not None:
            states.append(StateMove(last, blocks.slot, last.host_state))
        if absent or states:
            blocks.restoring = True
            pool.pin_state(last)
            on_finish = partial(self._finish_restore, blocks, last, absent, with_state)
            pool.start_transfer(absent, states, on_finish, to_host=False)
        elif with_state:  # An import's hit is counted by its source.
            self.device_hit_tokens += blocks.num_computed_tokens

    def _finish_load(self, blocks: RequestBlocks, end: int, succeeded: bool) -> None:
        blocks.restoring, blocks.restore_failed = False, not succeeded
        if succeeded:
            self.imported_tokens += end - blocks.num_computed_tokens
            blocks.num_computed_tokens = end
        if blocks.free_after_restore:
            self.free(blocks)

    def _finish_restore(
        self, blocks: RequestBlocks, last: Node, absent: list[PageMove], with_state: bool, succeeded: bool
    ) -> None:
        pool = self.block_pool
        blocks.restoring, blocks.restore_failed = False, not succeeded
        nodes = [node for move in absent for node in reversed(list(move.node.upwards(move.start)))]
        if succeeded:
            self.host_hit_tokens += blocks.num_computed_tokens * with_state
            for node in nodes:
                blocks.use_pages(node.start, pool.cache_restored_pages(node, blocks.pages[node.start : node.end]))
            blocks.pages_per_owner = pool.pages.count_by_owner(blocks.pages)
            # One that is not shared is about to be superseded, and should displace little.
            priority = Priority.HIGH if last.shared else Priority.LOW
            wanted = with_state and last.in_tree and last.slot is None
            if wanted and (slot := pool.allocate_snapshot_slot(priority)) is not None:
                pool.copy_state(blocks.slot, slot)
                pool.cache_snapshot(last, slot, last.priority)
        else:
            for move in absent:
                pool.pages.free(move.pages)
            pool.invalidate(nodes[0] if nodes else last)
        pool.unpin_state(last)
        if blocks.free_after_restore:
            self.free(blocks)
