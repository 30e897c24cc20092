"""This module decides where a request's KDA state is saved, and enters those snapshots in the prefix tree."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

from kimi_launch.workers.kv_cache.block_pool import TieredBlockPool
from kimi_launch.workers.kv_cache.hashing import BlockHasher
from kimi_launch.workers.kv_cache.prefix_tree import Match, Node, Priority
from kimi_launch.workers.kv_cache.request_blocks import PendingSnapshot, Purpose, RequestBlocks
from kimi_launch.workers.kv_cache.turns import NEAR_END, OUTPUT_END, PROMPT_END, ResumePredictor
from kimi_launch.workers.messages import TokenIds
from kimi_launch.workers.spec.settings import EngineSettings


class StateSnapshots:
    """This class decides at which page boundaries a request's state is saved, and publishes the snapshots for reuse.

    A prefill saves the state where the request has `wanted` it and at periodic intervals, and those are published as
    its step is planned. A request also has one rolling snapshot, which is overwritten at each later page boundary and
    published when the request is freed, so that a next turn or a preempted request resumes from there.

    A conversation has one snapshot of high priority, where its next turn is expected to resume and supersede it.
    """

    def __init__(self, settings: EngineSettings, block_pool: TieredBlockPool) -> None:
        self.enabled = block_pool.snapshot_slots.capacity > 0
        self.version = 0  # It grows with each snapshot that is published, or that a prefill could not take.
        self._pool = block_pool
        self._predictor = ResumePredictor()
        # Rolling snapshots cannot be evicted, so they may take only half of the slots.
        self._num_spare_rolling = -(-block_pool.snapshot_slots.capacity // 2)
        self._tokens_per_block = settings.tokens_per_block
        self._interval = settings.pages_for(settings.periodic_snapshot_interval)  # in blocks

    def begin(self, blocks: RequestBlocks, match: Match) -> None:
        """Chooses a new request's snapshots, and revalues those on its way. It has pinned the match up to its hit."""
        pool, hit, places = self._pool, blocks.last, blocks.turn.places
        pool.note_request()
        path = list(hit.upwards()) if hit else []
        for node in path:
            if node.shared and len(node.children) > 1:  # A system prompt is in use while its conversations are.
                pool.touch_snapshot(node, Priority.HIGH)
        continues = self._continues(blocks, match, next((n.end for n in path if n.shared and n.resumable), 0))
        if continues:
            for node in [*match.path, *_same_turn_below(match.path[-1])]:
                if node is not hit and node.turn and node.priority is not Priority.SUPERSEDED:
                    pool.touch_snapshot(node, Priority.SUPERSEDED)
            blocks.next_resumes_at = hit
        if hit:
            hit.shared |= hit.end == match.num_blocks and not continues
            pool.touch_snapshot(hit, Priority.HIGH if continues else max(hit.priority, Priority.LOW))
        blocks.want_snapshot(match.num_blocks, Purpose.FALLBACK if continues else Purpose.BRANCH)
        blocks.want_snapshot(places[NEAR_END], Purpose.NEAR_END)
        blocks.want_snapshot(places[PROMPT_END], Purpose.FALLBACK)
        blocks.want_snapshot(places[max(self._predictor.best, PROMPT_END)], Purpose.NEXT_TURN)

    def plan_prefill(self, blocks: RequestBlocks, end: int) -> tuple[tuple[int, int], ...]:
        """Returns the snapshots that a prefill up to `end` is to take, each as (tokens into the chunk, slot)."""
        if not (self.enabled and blocks.cacheable):
            return ()
        size, interval, start = self._tokens_per_block, self._interval, blocks.num_computed_tokens
        first, last, reached = start // size + 1, min(end, len(blocks.token_ids) - 1) // size, end // size
        periodic = range(-(-first // interval) * interval, last + 1, interval) if interval else ()
        wanted = dict.fromkeys(periodic, Purpose.PERIODIC)
        wanted |= {at: purpose for at, purpose in blocks.wanted.items() if first <= at <= last}
        if end == len(blocks.token_ids):
            self.stop_rolling(blocks)
        for at, purpose in sorted(wanted.items(), key=lambda item: -item[1]):
            if purpose is Purpose.NEXT_TURN:  # It may thus take the slot of the one that it supersedes.
                self._move_on(blocks)
            if (slot := self._pool.allocate_snapshot_slot(_priority(purpose))) is not None:
                blocks.saved.append(PendingSnapshot(at, slot, purpose))
            else:
                self.version += 1
        blocks.saved.sort()

        # An unfinished prefill keeps its progress in the rolling snapshot, in case it is preempted.
        snapshots = list(blocks.saved)
        if snapshots and snapshots[-1].num_blocks == reached:
            self.stop_rolling(blocks)
        elif first <= reached and end < len(blocks.token_ids):
            purpose = Purpose.FALLBACK if blocks.next_resumes_at else Purpose.NEXT_TURN
            if rolling := self._roll(blocks, reached, purpose):
                snapshots.append(rolling)
        return tuple((snapshot.num_blocks * size - start, snapshot.slot) for snapshot in snapshots)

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
                other.want_snapshot(bisect_left(range(most // size), True, first, key=differs), Purpose.BRANCH)
                return True
        return False

    def roll(self, blocks: RequestBlocks, end: int) -> None:
        """Has the next step begin by saving the state. The steps so far take the request to `end`, a page boundary."""
        if rolling := self._roll(blocks, end // self._tokens_per_block, self._output_purpose):
            self._pool.copy_state(blocks.slot, rolling.slot)

    def rolling_slot(self, blocks: RequestBlocks) -> int | None:
        """Returns the slot that a verification writes if it reaches a page boundary. Call `note_rolled` if it does."""
        rolling = blocks.rolling or self._roll(blocks, 0, self._output_purpose)
        return rolling.slot if rolling else None

    def note_rolled(self, blocks: RequestBlocks, end: int) -> None:
        self._roll(blocks, end // self._tokens_per_block, self._output_purpose)

    def stop_rolling(self, blocks: RequestBlocks) -> None:
        if blocks.rolling:
            self._pool.snapshot_slots.free([blocks.rolling.slot])
            self._num_spare_rolling += 1
            blocks.rolling = None

    def publish_saved(self, blocks: RequestBlocks) -> None:
        """Publishes a prefill's snapshots, once the step that takes them has been planned."""
        saved, blocks.saved = blocks.saved, []
        for snapshot in saved:
            self._publish(blocks, snapshot)

    def publish_imported(self, blocks: RequestBlocks) -> None:
        """Publishes the state that an import has brought, if that lies at a page boundary."""
        num_blocks, rest = divmod(blocks.num_computed_tokens, self._tokens_per_block)
        if rest or not (self.enabled and blocks.cacheable):
            return
        purpose = blocks.wanted.get(num_blocks, Purpose.FALLBACK)
        if purpose is Purpose.NEXT_TURN:
            self._move_on(blocks)
        if (slot := self._pool.allocate_snapshot_slot(_priority(purpose))) is not None:
            self._pool.copy_state(blocks.slot, slot)
            self._publish(blocks, PendingSnapshot(num_blocks, slot, purpose))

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
        if blocks.last is None or blocks.restore_failed:
            return
        num_tokens = min(blocks.num_computed_tokens, len(blocks.token_ids))
        blocks.turn.end(blocks.token_ids, blocks.hasher, num_tokens // self._tokens_per_block)
        if blocks.next_resumes_at:
            blocks.next_resumes_at.turn = blocks.turn
        for node in filter(None, (blocks.next_resumes_at, blocks.last)):
            self._pool.touch_snapshot(node, node.priority)

    @property
    def _output_purpose(self) -> Purpose:
        return Purpose.NEXT_TURN if self._predictor.best == OUTPUT_END else Purpose.FALLBACK

    def _continues(self, blocks: RequestBlocks, match: Match, num_shared_blocks: int) -> bool:
        """Tells whether a request is the next turn of the one whose blocks it matches, and learns where it departs."""
        earlier = match.path[-1].turn if match.path else None
        if earlier is None or not earlier.digests:
            return False
        predictor, limit = self._predictor, blocks.turn.places[PROMPT_END]
        reached = earlier.places_reached(blocks.token_ids, blocks.hasher, limit)
        expected = reached[predictor.best] > num_shared_blocks
        predictor.note(reached, num_shared_blocks)
        repeats = earlier.num_prompt_tokens == len(blocks.token_ids) and reached[PROMPT_END] == limit
        if repeats or earlier.continued or not expected:
            return False
        earlier.continued = True
        return True

    def _move_on(self, blocks: RequestBlocks) -> None:
        """Lowers the priority of the snapshot that the request's conversation has depended on."""
        if node := blocks.next_resumes_at:
            self._pool.touch_snapshot(node, Priority.LOW if node.turn is blocks.turn else Priority.SUPERSEDED)
            blocks.next_resumes_at = None

    def _roll(self, blocks: RequestBlocks, num_blocks: int, purpose: Purpose) -> PendingSnapshot | None:
        if blocks.rolling:
            blocks.rolling = PendingSnapshot(num_blocks, blocks.rolling.slot, purpose)
        elif self._num_spare_rolling:
            slot = self._pool.allocate_snapshot_slot(Priority.LOW)
            if slot is None and purpose is Purpose.NEXT_TURN:  # Its own snapshot goes before another conversation's.
                self._move_on(blocks)
                slot = self._pool.allocate_snapshot_slot(Priority.HIGH)
            if slot is not None:
                self._num_spare_rolling -= 1
                blocks.rolling = PendingSnapshot(num_blocks, slot, purpose)
        return blocks.rolling

    def _publish(self, blocks: RequestBlocks, snapshot: PendingSnapshot) -> None:
        """Puts a snapshot into the tree, with the pages that lead to it."""
        pool, purpose = self._pool, snapshot.purpose
        if not blocks.cacheable or (blocks.last and not blocks.last.in_tree):
            pool.snapshot_slots.free([snapshot.slot])
            return
        node = self._publish_pages(blocks, snapshot.num_blocks)
        if purpose is Purpose.NEXT_TURN:
            self._move_on(blocks)
            blocks.next_resumes_at = node
        if not node.resumable:
            node.shared, node.device_only, node.turn = False, True, None
        node.shared |= purpose is Purpose.BRANCH
        node.device_only &= purpose is Purpose.NEAR_END
        if purpose is not Purpose.PERIODIC:  # Those serve edits, so no later turn supersedes them.
            node.turn = blocks.turn
        pool.cache_snapshot(node, snapshot.slot, _priority(purpose))
        self.version += 1

    def _publish_pages(self, blocks: RequestBlocks, end: int) -> Node:
        """Shares the request's first `end` pages, and returns the node that ends with them."""
        pool, switched = self._pool, False
        nodes, matched = pool.tree.match(blocks.token_ids, blocks.hasher, end, blocks.last)
        if nodes:
            nodes[-1] = pool.split(nodes[-1], matched)
        if matched < end:
            nodes.append(pool.tree.add(nodes[-1] if nodes else blocks.last, blocks.token_ids, blocks.hasher, end))
        for node in nodes:
            pool.pin(node)
            blocks.last = node
            own = blocks.pages[node.start : node.end]
            if blocks.offered and node.pages:
                blocks.duplicates += own
            else:
                pool.cache_pages(node, own)
            switched |= blocks.use_pages(node.start, node.pages)
        if switched:
            blocks.pages_per_owner = pool.pages.count_by_owner(blocks.pages)
        assert blocks.last is not None
        return pool.split(next(node for node in blocks.last.upwards() if node.start < end), end)


def _priority(purpose: Purpose) -> Priority:
    return Priority.HIGH if purpose >= Purpose.NEXT_TURN else Priority.LOW


def _same_turn_below(node: Node) -> Iterator[Node]:
    """Yields the nodes that the same request cached after this one, up to any branch."""
    turn = node.turn
    while len(node.children) == 1:
        (node,) = node.children.values()
        if node.turn not in (turn, None):
            return
        yield node
