"""Plans a step before the last one's tokens are known, while nothing changes but the decodes' positions.

Such a step may run past a stop token. Nothing of that is kept: a commit ignores a slot that has been released, and a
step's state is saved only by the step after it, which is planned once its own token is known to belong.
"""

from kimi_launch.workers.scheduler.roster import EVICTION_LEAD_STEPS, Roster, Running
from kimi_launch.workers.step import SchedulerOutput


class Lookahead:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._followed: SchedulerOutput | None = None  # the latest plan that another was made ahead of

    def plan_after(self, last: SchedulerOutput) -> SchedulerOutput | None:
        """The next token of each sequence in `last`, which has not been committed. None: it must be, first."""
        roster = self._roster
        if not last.overlaps or roster.may_admit():
            return None
        plan, tokens_per_block = SchedulerOutput(overlaps=True, ahead=True), roster.settings.tokens_per_block
        near_the_end, ending = [], 0  # of their last pages, and of their lengths
        for row, running in enumerate(map(roster.running.get, last.decode_slots)):
            if running is None:
                continue
            request_blocks = running.request_blocks
            if (position := request_blocks.num_computed_tokens + 1) + 1 >= running.sequence.length_limit:
                ending += 1
                continue
            plan.decode_slots.append(request_blocks.slot)
            plan.decode_positions.append(position)
            plan.decode_token_ids.append(row)
            if (
                request_blocks.num_synced_pages * tokens_per_block - position <= EVICTION_LEAD_STEPS
            ):  # also one whose table must be sent again
                near_the_end.append(running)
        absent = len(roster.running) - len(plan.decode_slots) - ending
        if absent and absent > sum(each.request_blocks.restoring for each in roster.running.values()):
            return None
        if not plan.decode_slots or (roster.waiting and ending):
            return None
        if not all(
            roster.extend_at_once(each.request_blocks, each.request_blocks.num_computed_tokens + 2)
            for each in near_the_end
        ):
            return None

        self._followed, wanted = last, 0
        for running in near_the_end:
            request_blocks = running.request_blocks
            if (request_blocks.num_computed_tokens + 1) % tokens_per_block == 0:
                roster.cache.snapshots.roll(request_blocks, request_blocks.num_computed_tokens + 1)
            running.grant_pages(plan)
            wanted += roster.wants_page_soon(running, request_blocks.num_computed_tokens + 2)
        plan.cache = roster.cache.take_orders(wanted)
        return plan

    def has_moved_on(self, plan: SchedulerOutput, running: Running) -> bool:
        """Whether the sequence is in a step that follows `plan`. That one has then saved the state that `plan` left."""
        return plan is self._followed and running.request_blocks.num_computed_tokens + 1 < running.sequence.length_limit
