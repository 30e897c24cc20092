"""Plans a step before the last one's tokens are known, while nothing changes but the decodes' positions.

Such a step may run past a stop token. Nothing of that is kept: a commit ignores a slot that has been released, and a
step's state is saved only by the step after it, which is planned once its own token is known to belong.
"""

from kimi_launch.workers.scheduler.roster import EVICTION_LEAD_STEPS, Roster, Running
from kimi_launch.workers.step import StepPlan


class Lookahead:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._followed: StepPlan | None = None  # the latest plan that another was made ahead of

    def plan_after(self, last: StepPlan) -> StepPlan | None:
        """The next token of each sequence in `last`, which has not been committed. None: it must be, first."""
        roster = self._roster
        if not last.overlaps or roster.may_admit():
            return None
        plan, page_size = StepPlan(overlaps=True, ahead=True), roster.settings.page_size
        near_the_end, ending = [], 0  # of their last pages, and of their lengths
        for row, running in enumerate(map(roster.running.get, last.decode_slots)):
            if running is None:
                continue
            lease = running.lease
            if (position := lease.cached + 1) + 1 >= running.sequence.length_limit:
                ending += 1
                continue
            plan.decode_slots.append(lease.slot)
            plan.decode_positions.append(position)
            plan.decode_token_ids.append(row)
            if lease.granted * page_size - position <= EVICTION_LEAD_STEPS:  # also one whose table must be sent again
                near_the_end.append(running)
        absent = len(roster.running) - len(plan.decode_slots) - ending
        if absent and absent > sum(each.lease.restoring for each in roster.running.values()):
            return None
        if not plan.decode_slots or (roster.waiting and ending):
            return None
        if not all(roster.extend_at_once(each.lease, each.lease.cached + 2) for each in near_the_end):
            return None

        self._followed, wanted = last, 0
        for running in near_the_end:
            lease = running.lease
            if (lease.cached + 1) % page_size == 0:
                roster.cache.checkpoints.roll(lease, lease.cached + 1)
            running.grant_pages(plan)
            wanted += roster.wants_page_soon(running, lease.cached + 2)
        plan.cache = roster.cache.take_orders(wanted)
        return plan

    def has_moved_on(self, plan: StepPlan, running: Running) -> bool:
        """Whether the sequence is in a step that follows `plan`. That one has then saved the state that `plan` left."""
        return plan is self._followed and running.lease.cached + 1 < running.sequence.length_limit
