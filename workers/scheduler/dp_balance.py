"""Replicas meet in every expert layer, so one's prefill stalls them all. Here they agree to prefill together."""

from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import Load, SchedulerOutput

BALANCED = 0.8  # A step is balanced if the ranks' mean prefill is this share of the largest.
WAIT_STEPS_A_STREAM = 2  # for each rank's mean; few streams lose little by a stall, and few prompts would come to join


class PrefillBalancer:
    """The balancer holds prefills back until most replicas have one, or for a bounded number of steps.

    Every leader has one. They see the same loads, and so come to the same allowance.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self.allowance = settings.max_num_tokens  # for each rank, in the next step
        self._max_wait_steps = settings.max_prefill_wait_steps
        self._num_waited = 0  # steps

    def note_loads(self, plan: SchedulerOutput, loads: Load[list[int]], most_tokens: int) -> None:
        backlogs, num_ranks = loads.prefill_backlog, len(loads.prefill_backlog)
        max_wait_steps = min(WAIT_STEPS_A_STREAM * sum(loads.num_streams) // num_ranks, self._max_wait_steps)
        self._num_waited = self._num_waited + 1 if any(backlogs) and not plan.any_prefills else 0
        if self._num_waited >= max_wait_steps:
            self.allowance = most_tokens
        else:
            self.allowance = _balanced_size(backlogs, most_tokens)


def _balanced_size(backlogs: list[int], most_tokens: int) -> int:
    """Returns the largest chunk that keeps the step balanced, or 0 if too few ranks have a prompt."""
    if sum(map(bool, backlogs)) < BALANCED * len(backlogs):
        return 0
    size, num_shorter = min(most_tokens, max(backlogs)), 0
    shorter_tokens = 0
    for backlog in sorted(backlogs):
        if backlog >= size:
            break
        num_shorter, shorter_tokens = num_shorter + 1, shorter_tokens + backlog
        # The ranks from here on fill a chunk of any size, so the step is balanced up to this one.
        if (shortfall := num_shorter - (1 - BALANCED) * len(backlogs)) > 0:
            size = min(size, int(shorter_tokens / shortfall))
    return size
