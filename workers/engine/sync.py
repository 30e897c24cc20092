"""This module keeps the ranks on the same step, over CPU groups, and lets them sleep when there is no work.

Each replica's leader schedules, and `PlanBroadcaster` takes its plans to the replica's other ranks in every stage.
Where there are several replicas, `DPSync` first makes their leaders agree on each step.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from kimi_launch.workers.messages import EngineCoreInput
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.step import Load, SchedulerOutput

Step = TypeVar("Step")
Publish = Callable[[object], None]


class Leaders(Protocol):
    """This is the part of `distributed.group.Group` by which the replicas' leaders agree."""

    def gather_numbers(self, *numbers: int) -> list[list[int]]: ...


class Neighbours(Protocol):
    """This is the part of it by which a plan reaches a replica's ranks in one stage."""

    rank: int

    def publish(self, value: object) -> None: ...

    def receive(self) -> Any: ...


class Stages(Protocol):
    """This is the part of `distributed.pipeline_group.PipelineGroup` that carries plans and reports."""

    rank: int
    size: int

    def send_plan(self, plan: object) -> None: ...

    def receive_plan(self) -> Any: ...

    def send_report(self, report: object) -> None: ...

    def receive_report(self, stage: int) -> Any: ...


class Follower(Protocol[Step]):
    """This is the part of a model runner that a rank without a scheduler uses."""

    def start(self, plan: SchedulerOutput) -> Step: ...

    def sample(self, step: Step, masks: dict[int, bytes]) -> None: ...


class PlanBroadcaster:
    """The broadcaster takes what a leader publishes to its replica's first rank in each stage, and on from there."""

    def __init__(self, neighbours: Neighbours, stages: Stages) -> None:
        self._neighbours, self._stages = neighbours, stages

    def publish(self, value: object) -> None:
        self._neighbours.publish(value)
        if self._stages.size > 1:
            self._stages.send_plan(value.without_images() if isinstance(value, SchedulerOutput) else value)

    def receive(self) -> Any:
        """Sleeps until the leader publishes a value, and returns it."""
        if self._neighbours.rank:
            return self._neighbours.receive()
        self._neighbours.publish(value := self._stages.receive_plan())
        return value


class StepSync:
    """A leader passes every plan through this. It publishes those with work, and None when the ranks are to stop."""

    def __init__(self, publish: Publish) -> None:
        self.may_sleep = True  # whether the rank may block until its next input
        self.stopped = False
        self._publish = publish
        self.num_inputs = 0
        self._stop_requested = self._wake_requested = False

    def note_input(self, engine_input: EngineCoreInput) -> None:
        self.num_inputs += 1
        if engine_input.stop:
            self._stop_requested = True
        self._wake_requested |= engine_input.wake_ranks

    def sync(self, plan: SchedulerOutput, scheduler: Scheduler) -> SchedulerOutput:
        """Returns the plan that this rank is to run, which is empty once the ranks have agreed to stop."""
        can_go_on = scheduler.has_requests and not scheduler.is_blocked
        busy = can_go_on or plan.has_work or plan.ahead or scheduler.kv_cache_manager.has_events
        self._agree(plan, scheduler, busy=busy)
        plan.wakes_ranks, self._wake_requested = self._wake_requested, False
        if self.stopped or plan.reaches_ranks:
            self._publish(None if self.stopped else plan)
        return SchedulerOutput() if self.stopped else plan

    def share_masks(self, masks: dict[int, bytes]) -> dict[int, bytes]:
        """Returns the masks of the latest plan, once they are on their way to the ranks that sample with them."""
        self._publish(masks)
        return masks

    def _agree(self, plan: SchedulerOutput, scheduler: Scheduler, *, busy: bool) -> None:
        """Sets `stopped` and `may_sleep`."""
        self.stopped, self.may_sleep = self._stop_requested, not busy


class DPSync(StepSync):
    """The replicas' leaders agree on each step's size, and write it into their plans. They also share their loads.

    Tokens cross replicas in every expert layer, so a replica without requests takes the step too.
    """

    def __init__(self, publish: Publish, leaders: Leaders) -> None:
        super().__init__(publish)
        self._leaders = leaders

    def _agree(self, plan: SchedulerOutput, scheduler: Scheduler, *, busy: bool) -> None:
        own = plan.tokens, len(plan.prefills), len(plan.verifies), len(plan.decode_slots), plan.fits_graph
        shared = self._leaders.gather_numbers(*own, busy, self.num_inputs, self._stop_requested, *scheduler.take_load())
        tokens, prefills, verifies, decodes, fits_graph, busy_ranks, inputs, stop_requested, *loads = shared
        self.stopped, plan.any_prefills, plan.eager = any(stop_requested), any(prefills), not all(fits_graph)
        plan.num_verifies_across_dp, plan.num_decodes_across_dp = sum(verifies), sum(decodes)
        if plan.any_prefills:
            plan.num_tokens_across_dp = tuple(max(count, 1) for count in tokens)
        elif any(tokens):  # Decode steps have one shape on all ranks.
            plan.num_tokens_across_dp = (max(tokens),) * len(tokens)
        scheduler.note_loads(plan, Load(*loads))
        # This rank may already have consumed the input that is about to wake its peers, perhaps with work.
        # It must then wait for them in the next exchange, and not on its own channel.
        ahead_of_peers = min(inputs) < max(inputs) == self.num_inputs
        self.may_sleep = not any(busy_ranks) and not ahead_of_peers


def step_sync_for(parallel_config: ParallelConfig, publish: Publish, leaders: Leaders) -> StepSync:
    return DPSync(publish, leaders) if parallel_config.dp_size > 1 else StepSync(publish)


def follow(plans: PlanBroadcaster, runner: Follower[Step], report: Callable[[Step], None] | None = None) -> None:
    """Runs the plans that the leader publishes, until it stops. Only a rank that is to `report` reads their results."""
    for plan in iter(plans.receive, None):
        step = runner.start(plan)
        if plan.masked:
            runner.sample(step, plans.receive())
        if report:
            report(step)
