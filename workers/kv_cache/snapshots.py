"""Where a running request's KDA state is saved, and how those snapshots enter the prefix tree with their pages."""

from bisect import bisect_left
from collections.abc import Iterable

from kimi_launch.workers.kv_cache.block_pool import TieredBlockPool
from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Block
from kimi_launch.workers.kv_cache.request_blocks import PendingSnapshot, RequestBlocks
from kimi_launch.workers.messages import TokenIds
from kimi_launch.workers.spec.settings import EngineSettings


class StateSnapshots:
    """This class decides at which page boundaries a request's state is saved, and publishes the snapshots for reuse.

    A prefill saves the state at the request's `snapshot_positions` and at periodic intervals, and those are published
    as its step is planned. A request also has one rolling snapshot, which is overwritten at each later page boundary
    and published when the request is freed, so that a next turn or a preempted request resumes from there.
    """

    def __init__(self, settings: EngineSettings, block_pool: TieredBlockPool) -> None:
        self.enabled = block_pool.snapshot_slots.capacity > 0
        self.version = 0  # It grows with each snapshot that is published, or that a prefill could not take.
        self._pool = block_pool
        # Rolling snapshots cannot be evicted, so they may take only half of the slots.
        self._num_spare_rolling = -(-block_pool.snapshot_slots.capacity // 2)
        self._tokens_per_block = settings.tokens_per_block
        self._interval = settings.pages_for(settings.periodic_snapshot_interval) * settings.tokens_per_block

    def plan_prefill(self, blocks: RequestBlocks, end: int) -> tuple[tuple[int, int], ...]:
        """Returns the snapshots that a prefill up to `end` is to take, each as (tokens into the chunk, slot)."""
        if not (self.enabled and blocks.cacheable):
            return ()
        tokens_per_block, interval, positions = self._tokens_per_block, self._interval, blocks.snapshot_positions
        start, last = blocks.num_computed_tokens, min(end, len(blocks.token_ids) - 1)
        periodic = range((start // interval + 1) * interval, last + 1, interval) if interval else ()
        chosen = sorted((at for at in positions if start < at <= last), reverse=True)
        for at in [*chosen, *(at for at in periodic if at not in positions)]:  # The most useful get slots first.
            if (slot := self._pool.allocate_snapshot_slot()) is not None:
                blocks.saved.append(PendingSnapshot(at // tokens_per_block, slot, periodic=at not in positions))
            else:
                self.version += 1
        blocks.saved.sort()

        # An unfinished prefill keeps its progress in the rolling snapshot, in case it is preempted.
        snapshots, reached = list(blocks.saved), end // tokens_per_block
        if end == len(blocks.token_ids) or (snapshots and snapshots[-1].num_blocks == reached):
            self.stop_rolling(blocks)
        elif reached > start // tokens_per_block and (rolling := self._roll(blocks, reached)):
            snapshots.append(rolling)
        return tuple((snapshot.num_blocks * tokens_per_block - start, snapshot.slot) for snapshot in snapshots)

    def await_prefill(
        self, token_ids: TokenIds, hasher: BlockHasher, depth: int, prefilling: Iterable[RequestBlocks]
    ) -> bool:
        """Tells whether a prefill under way will go further than `depth` blocks along these tokens.

        It is then asked for a snapshot where the two part, which is worth waiting for.
        """
        size = self._tokens_per_block
        for other in prefilling if self.enabled else ():
            first, most = max(depth, other.num_computed_tokens // size), min(len(token_ids), len(other.token_ids)) - 1

            def differs(block: int, other: RequestBlocks = other) -> bool:
                return other.hasher.digest(other.token_ids, block) != hasher.digest(token_ids, block)

            if other.cacheable and first < most // size and not differs(first):
                shared = bisect_left(range(most // size), True, first, key=differs)
                other.snapshot_positions |= {shared * size}
                return True
        return False

    def roll(self, blocks: RequestBlocks, end: int) -> None:
        """Has the next step begin by saving the state. The steps so far take the request to `end`, a page boundary."""
        if rolling := self._roll(blocks, end // self._tokens_per_block):
            self._pool.copy_state(blocks.slot, rolling.slot)

    def rolling_slot(self, blocks: RequestBlocks) -> int | None:
        """Returns the slot that a verification writes if it reaches a page boundary. Call `note_rolled` if it does."""
        rolling = blocks.rolling or self._roll(blocks, 0)
        return rolling.slot if rolling else None

    def note_rolled(self, blocks: RequestBlocks, end: int) -> None:
        self._roll(blocks, end // self._tokens_per_block)

    def publish_saved(self, blocks: RequestBlocks) -> None:
        """Publishes a prefill's snapshots, once the step that takes them has been planned."""
        saved, blocks.saved = blocks.saved, []
        for snapshot in saved:
            self._publish(blocks, snapshot)

    def release(self, blocks: RequestBlocks, *, invalidate: bool) -> None:
        """Publishes what a departing request has saved, or with `invalidate` frees it."""
        pending = list(blocks.saved)
        if blocks.rolling:
            pending.append(blocks.rolling)
            self._num_spare_rolling += 1
        for snapshot in pending:
            if invalidate or not snapshot.num_blocks:
                self._pool.snapshot_slots.free([snapshot.slot])
            else:
                self._publish(blocks, snapshot)

    def _roll(self, blocks: RequestBlocks, num_blocks: int) -> PendingSnapshot | None:
        if blocks.rolling:
            blocks.rolling = PendingSnapshot(num_blocks, blocks.rolling.slot)
        elif self._num_spare_rolling and (slot := self._pool.allocate_snapshot_slot()) is not None:
            self._num_spare_rolling -= 1
            blocks.rolling = PendingSnapshot(num_blocks, slot)
        return blocks.rolling

    def stop_rolling(self, blocks: RequestBlocks) -> None:
        if blocks.rolling:
            self._pool.snapshot_slots.free([blocks.rolling.slot])
            self._num_spare_rolling += 1
            blocks.rolling = None

    def _publish(self, blocks: RequestBlocks, snapshot: PendingSnapshot) -> None:
        """Puts a snapshot into the tree, with the pages that lead to it."""
        pool, path = self._pool, blocks.path
        if not blocks.cacheable or (path and not path[-1].in_tree):
            pool.snapshot_slots.free([snapshot.slot])
            return
        for digest in blocks.hasher.digests(blocks.token_ids, snapshot.num_blocks, len(path)):
            block = pool.tree.blocks.get(digest) or self._add_block(blocks, digest)
            pool.pin(block)
            path.append(block)
            blocks.use_page(block.depth, pool.cache_page(block, blocks.pages[block.depth]))
        blocks.pages_per_owner = pool.pages.count_by_owner(blocks.pages)
        pool.cache_snapshot(path[snapshot.num_blocks - 1], snapshot.slot, periodic=snapshot.periodic)
        self.version += 1

    def _add_block(self, blocks: RequestBlocks, digest: bytes) -> Block:
        depth, parent = len(blocks.path), blocks.path[-1] if blocks.path else None
        token_ids = blocks.token_ids[depth * self._tokens_per_block : (depth + 1) * self._tokens_per_block]
        return self._pool.tree.add(digest, parent, token_ids, blocks.hasher.extras.get(depth, ()))
