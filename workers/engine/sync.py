"""Keeps the ranks on the same step, over the CPU group, and lets them sleep when there is none."""

from collections.abc import Iterator

from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.messages import EngineCoreInput
from kimi_launch.workers.step import SchedulerOutput


class StepSync:
    """A leader's side. Under TEP it sends each plan to the followers. Under DEP every rank leads, and they
    agree on each step's size: tokens cross ranks in every expert layer, so a rank without requests takes
    the step too.
    """

    def __init__(self, parallel_state: ParallelState) -> None:
        self.may_sleep = True  # until the next command
        self.stopped = False
        self._parallel_state = parallel_state
        self._commands = 0
        self._stopping = False

    def note(self, command: EngineCoreInput) -> None:
        self._commands += 1
        self._stopping |= command.stop

    def share(self, plan: SchedulerOutput, *, has_requests: bool) -> SchedulerOutput:
        """The plan that this rank is to run, which is empty once the ranks have agreed to stop."""
        busy = has_requests or plan.has_work
        if self._parallel_state.parallel_config.dp_size > 1:
            self._agree(plan, busy)
        else:
            self.stopped, self.may_sleep = self._stopping, not busy
            if self.stopped or plan.has_work:
                self._parallel_state.cpu_group.publish(None if self.stopped else plan)
        return SchedulerOutput() if self.stopped else plan

    def _agree(self, plan: SchedulerOutput, busy: bool) -> None:
        tokens, prefills, verifies, busy_ranks, commands, stopping = self._parallel_state.cpu_group.gather_numbers(
            plan.tokens, len(plan.prefills), len(plan.verifies), busy, self._commands, self._stopping
        )
        self.stopped, plan.any_prefills, plan.any_verifies = any(stopping), any(prefills), any(verifies)
        if plan.any_prefills:
            plan.num_tokens_across_dp = tuple(max(count, 1) for count in tokens)
        elif any(tokens):  # decode steps have one shape on all ranks
            plan.num_tokens_across_dp = (max(tokens),) * len(tokens)
        # A rank that is ahead in its mail has used up the command that is about to wake the others,
        # perhaps with work, so it must wait for them in the next agreement and not in its mailbox.
        ahead = min(commands) < max(commands) == self._commands
        self.may_sleep = not any(busy_ranks) and not ahead


def follow(parallel_state: ParallelState) -> Iterator[SchedulerOutput]:
    """A TEP follower's side: the leader's plans, until it stops."""
    return iter(parallel_state.cpu_group.receive, None)
