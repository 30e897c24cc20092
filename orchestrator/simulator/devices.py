"""This module keeps the timeline of a deployment's devices, which take every step together."""

import asyncio
from dataclasses import dataclass, field

from kimi_launch.orchestrator.simulator.clock import Process
from kimi_launch.orchestrator.simulator.cost.step_cost import StepCosts
from kimi_launch.orchestrator.simulator.usage import Usage
from kimi_launch.workers.step import SchedulerOutput


@dataclass(slots=True)
class SharedStep:
    """This is one step of all replicas. Its times are set once every replica has brought its plan."""

    plans: dict[int, SchedulerOutput] = field(default_factory=dict)
    waiting: list[Process] = field(default_factory=list)
    begins_s: float = 0.0
    ends_s: float = 0.0
    drafter_s: float = 0.0  # This is the end of it.


class Devices:
    """The devices run the steps in the order in which the hosts have queued them."""

    def __init__(self, num_replicas: int, costs: StepCosts, usage: Usage) -> None:
        self._num_replicas = num_replicas
        self._costs = costs
        self._usage = usage
        self._time = asyncio.get_running_loop().time
        self._free_s = 0.0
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
        """Puts the step on the timeline, and returns when the hosts have finished queueing it."""
        planned_s = self._time() + max(map(self._costs.host_s, plans))
        step.begins_s = step.ends_s = max(planned_s, self._free_s)
        if not any(plan.has_work for plan in plans):
            return planned_s
        cost, launch_s = self._costs.step(plans), 0.0
        if (most := max(plans, key=lambda plan: len(plan.proposing))).proposing:
            positions = dict(zip(*most.sampled_rows(), strict=True))
            draft = self._costs.draft([positions[slot] for slot in most.proposing])
            step.drafter_s, launch_s = draft.device_s, draft.prepare_s + draft.launch_s
            self._usage.add_parts(draft.parts)
        prepared_s = planned_s + cost.prepare_s
        queued_s = prepared_s + cost.launch_s + launch_s
        step.begins_s = max(prepared_s, self._free_s)
        step.ends_s = self._free_s = max(step.begins_s + cost.device_s + step.drafter_s, queued_s)
        self._usage.add_step(plans, cost, step.ends_s - step.begins_s)
        return queued_s
