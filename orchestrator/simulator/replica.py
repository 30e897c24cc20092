"""A simulated replica is the real engine core and scheduler, between stand-ins for its runner, group and channel."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kimi_launch.orchestrator.preflight.deployment_config import InstanceConfig
from kimi_launch.orchestrator.simulator.clock import Process
from kimi_launch.orchestrator.simulator.cost.step_cost import StepCosts
from kimi_launch.orchestrator.simulator.devices import Devices, SharedStep
from kimi_launch.orchestrator.simulator.drafts import SimulatedAutomaton, SimulatedText
from kimi_launch.orchestrator.simulator.usage import Usage
from kimi_launch.workers.batching import NEARLY_DONE
from kimi_launch.workers.engine.core import EngineCore
from kimi_launch.workers.engine.pipeline import PipelinedEngineCore
from kimi_launch.workers.engine.sync import step_sync_for
from kimi_launch.workers.messages import EngineCoreInput, EngineCoreOutputs
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import ModelRunnerOutput, SchedulerOutput


class Rendezvous:
    """The leaders of an instance meet here to gather numbers, as they would over their CPU group."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._arrived: dict[int, tuple[Process, tuple[int, ...]]] = {}
        self._gathered: list[list[int]] = []

    def gather(self, rank: int, process: Process, numbers: tuple[int, ...]) -> list[list[int]]:
        self._arrived[rank] = process, numbers
        if len(self._arrived) < self._size:
            process.suspend()
            return self._gathered
        arrived, self._arrived = self._arrived, {}
        self._gathered = list(map(list, zip(*(arrived[each][1] for each in range(self._size)), strict=True)))
        for other, _ in arrived.values():
            if other is not process:
                other.resume()
        return self._gathered


@dataclass(frozen=True, kw_only=True)
class Shared:
    """These are the parts of a simulation that all replicas of an instance use."""

    settings: EngineSettings
    sizes: PoolSizes
    costs: Sequence[StepCosts]  # of each stage
    text: SimulatedText
    usage: Usage
    devices: Devices
    rendezvous: Rendezvous
    deliver: Callable[[int, EngineCoreOutputs], None]


def shared_parts(
    config: InstanceConfig,
    costs: Sequence[StepCosts],
    text: SimulatedText,
    usage: Usage,
    deliver: Callable[[int, EngineCoreOutputs], None],
) -> Shared:
    """Returns what an instance's replicas share. `deliver` takes a replica's number in the whole deployment."""
    num_replicas = len(config.replicas)
    return Shared(
        settings=config.settings,
        sizes=config.budget.sizes,
        costs=costs,
        text=text,
        usage=usage,
        devices=Devices(num_replicas, costs, usage),
        rendezvous=Rendezvous(num_replicas),
        deliver=lambda index, report: deliver(config.first_replica + index, report),
    )


@dataclass(slots=True)
class _PendingStep:
    plan: SchedulerOutput
    shared: SharedStep
    transfers: dict[int, bool] = field(default_factory=dict)


class SimulatedReplica:
    """This object is the `Runner` of all its stages, the `Leaders` and the channel of the `EngineCore` that it runs."""

    def __init__(self, index: int, shared: Shared) -> None:
        self.steps = self.finished_steps = 0
        self.scheduler = Scheduler(shared.settings, shared.sizes, automata=SimulatedAutomaton)
        self._index, self._shared = index, shared
        self._time = asyncio.get_running_loop().time
        self._transfers: dict[int, float] = {}  # when each that is under way ends
        self._side_stream_free_s = self._loader_free_s = 0.0
        self._channel = _Channel(index, shared)
        parallel_config = shared.settings.parallel_config
        self._is_pipelined = parallel_config.pp_size > 1
        make_core = PipelinedEngineCore if self._is_pipelined else EngineCore
        core = make_core(self.scheduler, self, step_sync_for(parallel_config, self.publish, self))
        self._process = self._channel.process = Process(lambda: core.serve(self._channel))

    def put(self, engine_input: EngineCoreInput) -> None:
        self._channel.put(engine_input)

    def close(self) -> None:
        self._process.kill()

    # The runner

    def start(self, plan: SchedulerOutput) -> _PendingStep:
        step = _PendingStep(plan, self._shared.devices.launch(self._index, plan, self._process))
        self._shared.usage.add_queue(self.scheduler, step.shared.exclusive_s)
        for transfer in plan.cache.transfers:
            begins_s = max(step.shared.last_stage_begins_s, self._side_stream_free_s)
            seconds = max(stage.transfer_s(transfer) for stage in self._shared.costs)
            self._transfers[transfer.id] = self._side_stream_free_s = begins_s + seconds
        for load in plan.cache.loads:
            begins_s = max(step.shared.last_stage_begins_s, self._loader_free_s)
            seconds = max(stage.load_s(load) for stage in self._shared.costs)
            self._transfers[load.id] = self._loader_free_s = begins_s + seconds
        if plan.runs_model:
            self.steps += 1
        step.transfers = self._ended_transfers(plan, wait=not (plan.runs_model or plan.ahead))
        return step

    def sample(self, step: _PendingStep, masks: dict[int, bytes]) -> None:
        raise NotImplementedError("no simulated request has a grammar")

    def wait_until_nearly_done(self, step: _PendingStep) -> None:
        if step.plan.prefills or step.plan.any_prefills:
            begins_s, ends_s = step.shared.begins_s, step.shared.first_stage_ends_s
            self._process.sleep_until(begins_s + NEARLY_DONE * (ends_s - begins_s))

    def is_done(self, step: _PendingStep) -> bool:
        return step.shared.ends_s <= self._time() + _RESOLUTION_S

    def finish(self, step: _PendingStep) -> ModelRunnerOutput:
        plan, shared, text = step.plan, step.shared, self._shared.text
        if plan.runs_model or (self._is_pipelined and plan.has_work):  # Later stages report on every plan.
            self._process.sleep_until(shared.ends_s)
        if not plan.runs_model:
            return ModelRunnerOutput()
        self.finished_steps += 1
        rows = plan.decodes + sum(prefill.samples for prefill in plan.prefills)
        output = ModelRunnerOutput(text.sample(rows), target_s=shared.target_s, drafter_s=shared.drafter_s)
        output.num_kept = text.num_kept(plan.verifies, output.token_ids)
        output.drafts = dict.fromkeys(plan.proposing, text.proposal)
        output.draft_lengths = dict.fromkeys(plan.proposing, text.num_confident)
        return output

    def _ended_transfers(self, plan: SchedulerOutput, *, wait: bool) -> dict[int, bool]:
        awaited = [each for each in plan.cache.awaited if each in self._transfers]
        if wait and awaited:
            self._shared.usage.add_transfer_wait(max(self._transfers[awaited[0]] - self._time(), 0))
            self._process.sleep_until(self._transfers[awaited[0]])
        ended = {each: True for each in awaited if self._transfers[each] <= self._time() + _RESOLUTION_S}
        for transfer_id in ended:
            del self._transfers[transfer_id]
        return ended

    # The CPU group

    def gather_numbers(self, *numbers: int) -> list[list[int]]:
        return self._shared.rendezvous.gather(self._index, self._process, numbers)

    def publish(self, value: object) -> None:
        """Does nothing, since followers are only a part of the step's cost."""


_RESOLUTION_S = 1e-6  # An event loop may wake a sleeper a rounding error early.


class _Channel:
    """This is a replica's connection to the simulated controller."""

    process: Process

    def __init__(self, index: int, shared: Shared) -> None:
        self._index, self._shared = index, shared
        self._inputs: list[EngineCoreInput] = []
        self._asleep = False

    def put(self, engine_input: EngineCoreInput) -> None:
        self._inputs.append(engine_input)
        if self._asleep:
            self._asleep = False
            self._shared.usage.note_sleeping(-1)
            self.process.resume()

    def receive(self, *, wait: bool) -> list[EngineCoreInput]:
        if wait and not self._inputs:
            self._asleep = True
            self._shared.usage.note_sleeping(1)
            self.process.suspend()
        inputs, self._inputs = self._inputs, []
        return inputs

    def send(self, report: EngineCoreOutputs) -> None:
        self._shared.deliver(self._index, report)
