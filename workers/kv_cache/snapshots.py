"""Where a running sequence's KDA state is saved, and how those checkpoints enter the tree with their pages."""

from kimi_launch.workers.kv_cache.block_pool import Tiers
from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Block
from kimi_launch.workers.kv_cache.request_blocks import Lease, SavedState
from kimi_launch.workers.spec.settings import EngineSettings


class Checkpoints:
    def __init__(self, settings: EngineSettings, tiers: Tiers) -> None:
        self.tiers = tiers
        self.enabled = tiers.checkpoint_slots.capacity > 0
        self.published = 0
        self._saving: list[Lease] = []  # those that make checkpoints in this step
        self._spare_rolls = -(-tiers.checkpoint_slots.capacity // 2)  # they cannot be evicted, so they get only half
        self._page = settings.page_size
        self._interval = settings.pages_for(settings.checkpoint_interval) * self._page

    def plan(self, lease: Lease, end: int) -> tuple[tuple[int, int], ...]:
        """For a prefill up to `end`: (tokens into it, slot) of each state to hand out."""
        if not self.enabled:
            return ()
        start, interval, last = lease.cached, self._interval, min(end, len(lease.token_ids) - 1)
        periodic = range((start // interval + 1) * interval, last + 1, interval) if interval else ()
        chosen = sorted((at for at in lease.boundaries if start < at <= last), reverse=True)
        for at in [*chosen, *(at for at in periodic if at not in lease.boundaries)]:  # in order of worth
            if (slot := self.tiers.take_checkpoint_slot()) is not None:
                lease.saved.append(SavedState(at // self._page, slot, sparse=at not in lease.boundaries))
        lease.saved.sort()
        self._saving += [lease] if lease.saved else []

        # An unfinished prefill keeps its progress in the rolling checkpoint, in case it is preempted.
        states, reached = list(lease.saved), end // self._page
        if end == len(lease.token_ids) or (states and states[-1].blocks == reached):
            self._stop_rolling(lease)
        elif reached > start // self._page and (rolling := self._roll(lease, reached)):
            states.append(rolling)
        return tuple((state.blocks * self._page - start, state.slot) for state in states)

    def being_computed(self, token_ids: list[int], hasher: BlockHasher, block: int) -> bool:
        """Whether this step will put that block into the tree, which is worth a step's wait."""
        others = (lease for lease in self._saving if lease.saved[-1].blocks > block)
        return any(lease.hasher.digest(lease.token_ids, block) == hasher.digest(token_ids, block) for lease in others)

    def end_step(self) -> None:
        self._saving = []

    def roll(self, lease: Lease, end: int) -> None:
        """The steps so far take the sequence to `end`, a page boundary. The next one begins by saving that state."""
        if rolling := self._roll(lease, end // self._page):
            self.tiers.orders.copies.append((lease.slot, rolling.slot))

    def rolling_slot(self, lease: Lease) -> int | None:
        """For a verified run, which may or may not reach a page boundary. If it does, call `note_rolled`."""
        rolling = lease.rolling or self._roll(lease, 0)
        return rolling.slot if rolling else None

    def note_rolled(self, lease: Lease) -> None:
        self._roll(lease, lease.cached // self._page)

    def publish_saved(self, lease: Lease) -> None:
        """Once the step that made them has run."""
        saved, lease.saved = lease.saved, []
        for state in saved:
            self._publish(lease, state)

    def release(self, lease: Lease, *, spoiled: bool) -> None:
        """Publish what a departing sequence has saved, or else free it."""
        for state in [*lease.saved, *([lease.rolling] if lease.rolling else [])]:
            if spoiled or not state.blocks:
                self.tiers.checkpoint_slots.give_back([state.slot])
            else:
                self._publish(lease, state)
        self._spare_rolls += lease.rolling is not None

    def _roll(self, lease: Lease, blocks: int) -> SavedState | None:
        if lease.rolling:
            lease.rolling = SavedState(blocks, lease.rolling.slot)
        elif self._spare_rolls and (slot := self.tiers.take_checkpoint_slot()) is not None:
            self._spare_rolls -= 1
            lease.rolling = SavedState(blocks, slot)
        return lease.rolling

    def _stop_rolling(self, lease: Lease) -> None:
        if lease.rolling:
            self.tiers.checkpoint_slots.give_back([lease.rolling.slot])
            self._spare_rolls += 1
            lease.rolling = None

    def _publish(self, lease: Lease, state: SavedState) -> None:
        """Put a checkpoint into the tree, with the pages that lead to it."""
        tiers, path = self.tiers, lease.path
        if path and not path[-1].listed:
            tiers.checkpoint_slots.give_back([state.slot])
            return
        for digest in lease.hasher.digests(lease.token_ids, state.blocks, len(path)):
            block = tiers.tree.blocks.get(digest) or self._add_block(lease, digest)
            tiers.pin(block)
            path.append(block)
            lease.use_page(block.depth, tiers.offer_page(block, lease.pages[block.depth]))
        lease.shares = tiers.pages.shares(lease.pages)
        tiers.offer_checkpoint(path[state.blocks - 1], state.slot, sparse=state.sparse)
        self.published += 1

    def _add_block(self, lease: Lease, digest: bytes) -> Block:
        depth, parent = len(lease.path), lease.path[-1] if lease.path else None
        token_ids = lease.token_ids[depth * self._page : (depth + 1) * self._page]
        return self.tiers.tree.add(digest, parent, token_ids, lease.hasher.extras.get(depth, ()))
