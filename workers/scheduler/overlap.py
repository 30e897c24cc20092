"""Overlap scheduling: plans a step before the last one's tokens are known, while only the decodes' positions change.

Such a step may run past a stop token. Nothing of that is kept: a commit ignores a slot that has been freed, and a
step's state is saved only by the step after it, which is planned once its own token is known to belong.
"""

from collections.abc import Mapping

from kimi_launch.workers.kv_cache.manager import EVICTION_LEAD_STEPS
from kimi_launch.workers.scheduler.request import RequestState
from kimi_launch.workers.step import SchedulerOutput


def plan_next_decodes(
    last: SchedulerOutput, running: Mapping[int, RequestState], tokens_per_block: int, *, any_waiting: bool
) -> tuple[SchedulerOutput, list[RequestState]] | None:
    """Returns a plan with the next decode of each request in `last`, and the requests whose pages need attention.

    Returns None when `last` must be committed before the next step is planned. This changes no request.
    """
    plan, near_page_end, num_finishing = SchedulerOutput(overlaps=True, ahead=True), [], 0
    for row, state in enumerate(map(running.get, last.decode_slots)):
        if state is None:
            continue
        blocks = state.blocks
        position = blocks.num_computed_tokens + 1
        if position + 1 >= state.length_limit:
            num_finishing += 1
            continue
        if state.matcher and state.matcher.free_tokens() < 2:
            return None  # The matcher has not seen the token of `last`, and the one after it may need a mask.
        plan.decode_slots.append(blocks.slot)
        plan.decode_positions.append(position)
        plan.decode_token_ids.append(row)
        # This also catches a request whose page table must be sent again.
        if blocks.num_synced_pages * tokens_per_block - position <= EVICTION_LEAD_STEPS:
            near_page_end.append(state)

    num_left_out = len(running) - len(plan.decode_slots) - num_finishing
    if num_left_out and num_left_out > sum(1 for state in running.values() if state.blocks.restoring):
        return None  # A request that was not in `last` could run now.
    if not plan.decode_slots or (any_waiting and num_finishing):
        return None  # Nothing goes on, or a finishing request may make room for a waiting one.
    return plan, near_page_end
