"""Fits drafts into a step as verified runs, and commits what the step keeps of them."""

from kimi_launch.workers.messages import RequestOutput
from kimi_launch.workers.scheduler.roster import Roster, Running
from kimi_launch.workers.scheduler.spec_decode import DraftPlanner, RequestSpecState
from kimi_launch.workers.step import ModelRunnerOutput, SchedulerOutput, Verify


class DraftRuns:
    def __init__(self, roster: Roster, drafts: DraftPlanner) -> None:
        self._settings = roster.settings
        self._roster = roster
        self._drafts = drafts
        self._not_for_drafts = 0  # of this step's tokens

    def begin_step(self) -> None:
        """Set aside a token for each running request, and for prompts half a step, or all of one that cannot be cut."""
        roster, settings = self._roster, self._settings
        self._drafts.begin_step(len(roster.running))
        prompts = sum(
            len(each.request_blocks.token_ids) - 1 - each.request_blocks.num_computed_tokens
            for each in roster.running.values()
        )
        if roster.waiting and roster.cache.slots.free:
            prompts += len(next(iter(roster.waiting.values())).token_ids)
        most = settings.max_num_tokens // 2 if settings.enable_chunked_prefill else prompts
        self._not_for_drafts = len(roster.running) + min(prompts, most)

    def prepare(self, running: Running, drafting: RequestSpecState, end: int, plan: SchedulerOutput) -> None:
        """For a sequence that the step takes up to `end`: see that it can have drafts."""
        sequence, length = running.sequence, len(running.sequence.token_ids)
        self._drafts.index(drafting, end - running.request_blocks.num_computed_tokens)
        if end == length and length + 2 < sequence.length_limit and self._drafts.wants_proposal(drafting):
            plan.proposing.append(running.request_blocks.slot)

    def verify(self, running: Running, drafting: RequestSpecState, budget: int) -> Verify | None:
        """In place of a plain decode, if there are drafts and room for them."""
        drafts, most = self._drafts.drafts(drafting), budget - self._not_for_drafts
        if not drafts or most <= 0:
            return None
        request_blocks, tokens_per_block = running.request_blocks, self._settings.tokens_per_block
        drafts, masks = running.sequence.verifiable(drafts[:most])
        self._roster.extend_at_once(request_blocks, len(request_blocks.token_ids) + len(drafts))
        token_ids = [request_blocks.token_ids[-1], *drafts][
            : len(request_blocks.pages) * tokens_per_block - request_blocks.num_computed_tokens
        ]
        if len(token_ids) == 1:
            return None
        may_end_page = request_blocks.num_computed_tokens % tokens_per_block + len(token_ids) >= tokens_per_block
        snapshot_slot = self._roster.cache.snapshots.rolling_slot(request_blocks) if may_end_page else None
        return Verify(
            request_blocks.slot, request_blocks.num_computed_tokens, token_ids, snapshot_slot, masks[: len(token_ids)]
        )

    def emit(self, plan: SchedulerOutput, sampled: ModelRunnerOutput) -> list[RequestOutput]:
        outputs, emitted = [], plan.emitted(sampled.token_ids)
        self._commit(plan, sampled, [len(token_ids) for _, _, token_ids in emitted[: len(plan.verifies)]])
        for slot, row, token_ids in emitted:
            if running := self._roster.running.get(slot):
                outputs.append(output := running.sequence.extend_by(token_ids, sampled.logprobs, row))
                if running.sequence.drafting:
                    self._drafts.note_proposed(running.sequence.drafting, sampled.drafts.get(slot))
                if output.finish_reason:
                    self._roster.release(running, spoiled=output.finish_reason == "error")
        return outputs

    def _commit(self, plan: SchedulerOutput, sampled: ModelRunnerOutput, kept: list[int]) -> None:
        tokens_per_block = self._settings.tokens_per_block
        for run, tokens in zip(plan.verifies, kept, strict=True):
            running = self._roster.running[run.slot]
            running.request_blocks.num_computed_tokens += tokens
            if (
                run.snapshot_slot is not None
                and running.request_blocks.num_computed_tokens // tokens_per_block > run.prefix_len // tokens_per_block
            ):
                self._roster.cache.snapshots.note_rolled(running.request_blocks)
            if running.sequence.drafting:
                self._drafts.note_verified(running.sequence.drafting, len(run.token_ids) - 1, tokens - 1)
        self._drafts.note_step(plan, sampled, sum(kept) - len(kept))
