"""Where a running sequence's KDA state is saved, and how those checkpoints enter the tree with their pages."""

from kimi_launch.workers.kv_cache.block_pool import TieredBlockPool
from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Block
from kimi_launch.workers.kv_cache.request_blocks import PendingSnapshot, RequestBlocks
from kimi_launch.workers.spec.settings import EngineSettings


class StateSnapshots:
    def __init__(self, settings: EngineSettings, tiers: TieredBlockPool) -> None:
        self.tiers = tiers
        self.enabled = tiers.snapshot_slots.capacity > 0
        self.published = 0
        self._saving: list[RequestBlocks] = []  # those that make checkpoints in this step
        self._spare_rolls = -(-tiers.snapshot_slots.capacity // 2)  # they cannot be evicted, so they get only half
        self._page = settings.tokens_per_block
        self._interval = settings.pages_for(settings.periodic_snapshot_interval) * self._page

    def plan(self, request_blocks: RequestBlocks, end: int) -> tuple[tuple[int, int], ...]:
        """For a prefill up to `end`: (tokens into it, slot) of each state to hand out."""
        if not self.enabled:
            return ()
        start, interval, last = (
            request_blocks.num_computed_tokens,
            self._interval,
            min(end, len(request_blocks.token_ids) - 1),
        )
        periodic = range((start // interval + 1) * interval, last + 1, interval) if interval else ()
        chosen = sorted((at for at in request_blocks.boundaries if start < at <= last), reverse=True)
        for at in [*chosen, *(at for at in periodic if at not in request_blocks.boundaries)]:  # in order of worth
            if (slot := self.tiers.take_checkpoint_slot()) is not None:
                request_blocks.saved.append(
                    PendingSnapshot(at // self._page, slot, sparse=at not in request_blocks.boundaries)
                )
        request_blocks.saved.sort()
        self._saving += [request_blocks] if request_blocks.saved else []

        # An unfinished prefill keeps its progress in the rolling checkpoint, in case it is preempted.
        states, reached = list(request_blocks.saved), end // self._page
        if end == len(request_blocks.token_ids) or (states and states[-1].blocks == reached):
            self._stop_rolling(request_blocks)
        elif reached > start // self._page and (rolling := self._roll(request_blocks, reached)):
            states.append(rolling)
        return tuple((state.blocks * self._page - start, state.slot) for state in states)

    def being_computed(self, token_ids: list[int], hasher: BlockHasher, block: int) -> bool:
        """Whether this step will put that block into the tree, which is worth a step's wait."""
        others = (request_blocks for request_blocks in self._saving if request_blocks.saved[-1].blocks > block)
        return any(
            request_blocks.hasher.digest(request_blocks.token_ids, block) == hasher.digest(token_ids, block)
            for request_blocks in others
        )

    def end_step(self) -> None:
        self._saving = []

    def roll(self, request_blocks: RequestBlocks, end: int) -> None:
        """The steps so far take the sequence to `end`, a page boundary. The next one begins by saving that state."""
        if rolling := self._roll(request_blocks, end // self._page):
            self.tiers.orders.copies.append((request_blocks.slot, rolling.slot))

    def rolling_slot(self, request_blocks: RequestBlocks) -> int | None:
        """For a verified run, which may or may not reach a page boundary. If it does, call `note_rolled`."""
        rolling = request_blocks.rolling or self._roll(request_blocks, 0)
        return rolling.slot if rolling else None

    def note_rolled(self, request_blocks: RequestBlocks) -> None:
        self._roll(request_blocks, request_blocks.num_computed_tokens // self._page)

    def publish_saved(self, request_blocks: RequestBlocks) -> None:
        """Once the step that made them has run."""
        saved, request_blocks.saved = request_blocks.saved, []
        for state in saved:
            self._publish(request_blocks, state)

    def release(self, request_blocks: RequestBlocks, *, spoiled: bool) -> None:
        """Publish what a departing sequence has saved, or else free it."""
        for state in [*request_blocks.saved, *([request_blocks.rolling] if request_blocks.rolling else [])]:
            if spoiled or not state.blocks:
                self.tiers.snapshot_slots.give_back([state.slot])
            else:
                self._publish(request_blocks, state)
        self._spare_rolls += request_blocks.rolling is not None

    def _roll(self, request_blocks: RequestBlocks, blocks: int) -> PendingSnapshot | None:
        if request_blocks.rolling:
            request_blocks.rolling = PendingSnapshot(blocks, request_blocks.rolling.slot)
        elif self._spare_rolls and (slot := self.tiers.take_checkpoint_slot()) is not None:
            self._spare_rolls -= 1
            request_blocks.rolling = PendingSnapshot(blocks, slot)
        return request_blocks.rolling

    def _stop_rolling(self, request_blocks: RequestBlocks) -> None:
        if request_blocks.rolling:
            self.tiers.snapshot_slots.give_back([request_blocks.rolling.slot])
            self._spare_rolls += 1
            request_blocks.rolling = None

    def _publish(self, request_blocks: RequestBlocks, state: PendingSnapshot) -> None:
        """Put a checkpoint into the tree, with the pages that lead to it."""
        tiers, path = self.tiers, request_blocks.path
        if path and not path[-1].in_tree:
            tiers.snapshot_slots.give_back([state.slot])
            return
        for digest in request_blocks.hasher.digests(request_blocks.token_ids, state.blocks, len(path)):
            block = tiers.tree.blocks.get(digest) or self._add_block(request_blocks, digest)
            tiers.pin(block)
            path.append(block)
            request_blocks.use_page(block.depth, tiers.offer_page(block, request_blocks.pages[block.depth]))
        request_blocks.shares = tiers.pages.shares(request_blocks.pages)
        tiers.offer_checkpoint(path[state.blocks - 1], state.slot, sparse=state.sparse)
        self.published += 1

    def _add_block(self, request_blocks: RequestBlocks, digest: bytes) -> Block:
        depth, parent = len(request_blocks.path), request_blocks.path[-1] if request_blocks.path else None
        token_ids = request_blocks.token_ids[depth * self._page : (depth + 1) * self._page]
        return self.tiers.tree.add(digest, parent, token_ids, request_blocks.hasher.extras.get(depth, ()))
