"""Keeps the ranks on the same step, over the CPU group, and lets them sleep when there is no work.

Under TEP one rank schedules, and `PlanBroadcaster` sends its plans to the others. Under DEP every rank schedules its
own requests, and `DPSync` makes the ranks agree on each step.
"""

from abc import ABC, abstractmethod
from typing import Any, Protocol, TypeVar

from kimi_launch.workers.messages import EngineCoreInput
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.step import Load, SchedulerOutput

Step = TypeVar("Step")


class CpuGroup(Protocol):
    """These are the collectives of `distributed.group.Group` by which the ranks stay in step."""

    def gather_numbers(self, *numbers: int) -> list[list[int]]: ...

    def publish(self, value: object) -> None: ...

    def receive(self) -> Any: ...


class Follower(Protocol[Step]):
    """This is the part of a model runner that a TEP follower uses."""

    def start(self, plan: SchedulerOutput) -> Step: ...

    def sample(self, step: Step, masks: dict[int, bytes]) -> None: ...


class StepSync(ABC):
    """A rank that schedules passes every plan through this before it runs the plan."""

    def __init__(self, cpu_group: CpuGroup) -> None:
        self.may_sleep = True  # whether the rank may block until its next input
        self.stopped = False
        self._cpu_group = cpu_group
        self._num_inputs = 0
        self._stop_requested = False

    def note_input(self, engine_input: EngineCoreInput) -> None:
        self._num_inputs += 1
        if engine_input.stop:
            self._stop_requested = True

    def sync(self, plan: SchedulerOutput, scheduler: Scheduler) -> SchedulerOutput:
        """Returns the plan that this rank is to run, which is empty once the ranks have agreed to stop."""
        busy = scheduler.has_requests or plan.has_work or scheduler.kv_cache_manager.has_events
        self._exchange(plan, scheduler, busy=busy)
        return SchedulerOutput() if self.stopped else plan

    def share_masks(self, masks: dict[int, bytes]) -> dict[int, bytes]:
        """Returns the masks of the latest plan, once every rank that samples with them has them."""
        return masks

    @abstractmethod
    def _exchange(self, plan: SchedulerOutput, scheduler: Scheduler, *, busy: bool) -> None:
        """Communicates with the other ranks, and sets `stopped` and `may_sleep`."""


class PlanBroadcaster(StepSync):
    """The TEP leader broadcasts each plan that has work to its followers, and None when they are to stop."""

    def share_masks(self, masks: dict[int, bytes]) -> dict[int, bytes]:
        self._cpu_group.publish(masks)
        return masks

    def _exchange(self, plan: SchedulerOutput, scheduler: Scheduler, *, busy: bool) -> None:
        self.stopped, self.may_sleep = self._stop_requested, not busy
        if self.stopped or plan.has_work:
            self._cpu_group.publish(None if self.stopped else plan)


class DPSync(StepSync):
    """The DEP ranks agree on each step's size, and write it into their plans. They also learn each other's loads.

    Tokens cross ranks in every expert layer, so a rank without requests takes the step too.
    """

    def _exchange(self, plan: SchedulerOutput, scheduler: Scheduler, *, busy: bool) -> None:
        own = plan.tokens, len(plan.prefills), len(plan.verifies), len(plan.decode_slots)
        tokens, prefills, verifies, decodes, busy_ranks, inputs, stop_requested, *loads = (
            self._cpu_group.gather_numbers(*own, busy, self._num_inputs, self._stop_requested, *scheduler.take_load())
        )
        self.stopped, plan.any_prefills = any(stop_requested), any(prefills)
        plan.num_verifies_across_dp, plan.num_decodes_across_dp = sum(verifies), sum(decodes)
        if plan.any_prefills:
            plan.num_tokens_across_dp = tuple(max(count, 1) for count in tokens)
        elif any(tokens):  # Decode steps have one shape on all ranks.
            plan.num_tokens_across_dp = (max(tokens),) * len(tokens)
        scheduler.note_loads(plan, Load(*loads))
        # This rank may already have consumed the input that is about to wake its peers, perhaps with work.
        # It must then wait for them in the next exchange, and not on its own channel.
        ahead_of_peers = min(inputs) < max(inputs) == self._num_inputs
        self.may_sleep = not any(busy_ranks) and not ahead_of_peers


def step_sync_for(parallel_config: ParallelConfig, cpu_group: CpuGroup) -> StepSync:
    return DPSync(cpu_group) if parallel_config.dp_size > 1 else PlanBroadcaster(cpu_group)


def follow(cpu_group: CpuGroup, runner: Follower[Step]) -> None:
    """Runs, on a TEP follower, the plans that the leader broadcasts until it stops. A follower reads no results."""
    for plan in iter(cpu_group.receive, None):
        step = runner.start(plan)
        if plan.masked:
            runner.sample(step, cpu_group.receive())
