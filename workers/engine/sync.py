"""Keeps the ranks on the same step, over the CPU group, and lets them sleep when there is none."""

from collections.abc import Iterator

from kimi_launch.workers.distributed.parallel_state import Mesh
from kimi_launch.workers.messages import Command
from kimi_launch.workers.step import StepPlan


class Lockstep:
    """A leader's side. Under TEP it sends each plan to the followers. Under DEP every rank leads, and they
    agree on each step's size: tokens cross ranks in every expert layer, so a rank without requests takes
    the step too.
    """

    def __init__(self, mesh: Mesh) -> None:
        self.may_sleep = True  # until the next command
        self.stopped = False
        self._mesh = mesh
        self._commands = 0
        self._stopping = False

    def note(self, command: Command) -> None:
        self._commands += 1
        self._stopping |= command.stop

    def share(self, plan: StepPlan, *, has_requests: bool) -> StepPlan:
        """The plan that this rank is to run, which is empty once the ranks have agreed to stop."""
        busy = has_requests or plan.has_work
        if self._mesh.layout.replicas > 1:
            self._agree(plan, busy)
        else:
            self.stopped, self.may_sleep = self._stopping, not busy
            if self.stopped or plan.has_work:
                self._mesh.host.publish(None if self.stopped else plan)
        return StepPlan() if self.stopped else plan

    def _agree(self, plan: StepPlan, busy: bool) -> None:
        tokens, prefills, verifies, busy_ranks, commands, stopping = self._mesh.host.gather_numbers(
            plan.tokens, len(plan.prefills), len(plan.verifies), busy, self._commands, self._stopping
        )
        self.stopped, plan.any_prefills, plan.any_verifies = any(stopping), any(prefills), any(verifies)
        if plan.any_prefills:
            plan.rank_tokens = tuple(max(count, 1) for count in tokens)
        elif any(tokens):  # decode steps have one shape on all ranks
            plan.rank_tokens = (max(tokens),) * len(tokens)
        # A rank that is ahead in its mail has used up the command that is about to wake the others,
        # perhaps with work, so it must wait for them in the next agreement and not in its mailbox.
        ahead = min(commands) < max(commands) == self._commands
        self.may_sleep = not any(busy_ranks) and not ahead


def follow(mesh: Mesh) -> Iterator[StepPlan]:
    """A TEP follower's side: the leader's plans, until it stops."""
    return iter(mesh.host.receive, None)
