"""This module keeps the timeline of a deployment's devices. Those of one stage take every step together."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

from kimi_launch.orchestrator.simulator.clock import Process
from kimi_launch.orchestrator.simulator.cost.step_cost import StepCosts
from kimi_launch.orchestrator.simulator.usage import Usage
from kimi_launch.workers.step import Prefill, SchedulerOutput, Verify


@dataclass(slots=True)
class SharedStep:
    """This is one step of all replicas. Its times are set once every replica has brought its plan."""

    plans: dict[int, SchedulerOutput] = field(default_factory=dict)
    waiting: list[Process] = field(default_factory=list)
    begins_s: float = 0.0  # in the first stage
    first_stage_ends_s: float = 0.0
    last_stage_begins_s: float = 0.0
    ends_s: float = 0.0  # when the leaders can have its results
    target_s: float = 0.0  # in all stages together
    drafter_s: float = 0.0
    exclusive_s: float = 0.0  # the part of it that no earlier step overlaps


@dataclass(slots=True)
class _Stage:
    costs: StepCosts
    host_free_s: float = 0.0
    device_free_s: float = 0.0


class Devices:
    """Each stage's devices run the steps in the order in which the hosts have queued them."""

    def __init__(self, num_replicas: int, costs: Sequence[StepCosts], usage: Usage) -> None:
        """`costs` has an item for each stage."""
        self._num_replicas = num_replicas
        self._stages = [_Stage(each) for each in costs]
        self._usage = usage
        self._time = asyncio.get_running_loop().time
        self._last_ends_s = 0.0
        self._next = SharedStep()

    def launch(self, replica: int, plan: SchedulerOutput, process: Process) -> SharedStep:
        """Blocks the replica's process for as long as its host would work on the step."""
        step = self._next
        step.plans[replica] = plan
        step.waiting.append(process)
        if len(step.plans) == self._num_replicas:
            self._next = SharedStep()
            hosts_free_s = self._run(step, [step.plans[index] for index in range(self._num_replicas)])
            for each in step.waiting:
                each.resume_at(hosts_free_s)
        process.suspend()
        return step

    def _run(self, step: SharedStep, plans: list[SchedulerOutput]) -> float:
        """Puts the step on the timeline, and returns when the leaders have finished queueing it."""
        first, *later = self._stages
        planned_s = self._time() + max(map(first.costs.host_s, plans))
        if not any(plan.has_work for plan in plans):
            step.begins_s = step.ends_s = max(planned_s, first.device_free_s)
            return planned_s
        step.begins_s = self._run_stage(0, step, plans, planned_s)
        step.first_stage_ends_s = step.ends_s
        for index in range(1, len(self._stages)):
            self._run_stage(index, step, plans, planned_s + first.costs.message_s)
        step.ends_s += first.costs.message_s if later else 0.0
        step.exclusive_s, self._last_ends_s = step.ends_s - max(step.begins_s, self._last_ends_s), step.ends_s
        self._usage.add_step(plans, step.exclusive_s)
        return first.host_free_s

    def _run_stage(self, index: int, step: SharedStep, plans: list[SchedulerOutput], has_plan_s: float) -> float:
        """Moves the step's end on to this stage's, and returns when its devices begin."""
        stage = self._stages[index]
        contexts = _draft_contexts(plans) if stage is self._stages[-1] else []  # Only the last stage drafts.
        cost, draft = stage.costs.step(plans), stage.costs.draft(contexts)
        prepared_s = max(has_plan_s, stage.host_free_s) + cost.prepare_s
        stage.host_free_s = prepared_s + cost.launch_s + draft.prepare_s + draft.launch_s
        begins_s = step.last_stage_begins_s = max(prepared_s, stage.device_free_s, step.ends_s)
        step.ends_s = stage.device_free_s = max(begins_s + cost.device_s + draft.device_s, stage.host_free_s)
        step.target_s += step.ends_s - begins_s - draft.device_s
        step.drafter_s = draft.device_s
        self._usage.add_stage(index, (cost, draft), step.ends_s - begins_s)
        return begins_s


def _draft_contexts(plans: Sequence[SchedulerOutput]) -> list[int]:
    """Returns the lengths of the requests that the busiest replica drafts for."""
    if not (most := max(plans, key=lambda plan: len(plan.proposing))).proposing:
        return []
    positions = dict(zip(most.decode_slots, most.decode_positions, strict=True))
    runs: list[Verify | Prefill] = [*most.verifies, *most.prefills]
    positions |= {run.slot: run.prefix_len + len(run.token_ids) - 1 for run in runs}
    return [positions[slot] for slot in most.proposing]
