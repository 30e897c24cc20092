"""Each rank of a calibration runs this. On a CPU a call returns when its work is done, so a clock can time it."""

import os
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch

from kimi_launch.kernels.suite import Kernels
from kimi_launch.orchestrator.calibration import steps
from kimi_launch.workers.distributed import parallel_state
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.runner.cpu_graphs import replays_steps
from kimi_launch.workers.runner.model_runner import ModelRunner
from kimi_launch.workers.runner.spec_decode.dspark_proposer import Anchor
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.startup.dummy_rank import DummyRank
from kimi_launch.workers.startup.fallbacks import Fallbacks
from kimi_launch.workers.startup.kernel_choice import KernelSelector
from kimi_launch.workers.startup.warm_up import prepare_tapes
from kimi_launch.workers.step import ModelRunnerOutput, NewRequestData, PageTableUpdate, SchedulerOutput

ADDRESS = "127.0.0.1"
REPEATS = 3  # in a row, of a step without prefills, as in serving

# Median seconds, by what was timed and its index or size. An operator's index is that of the step that called it.
Times = dict[tuple[str, int], float]


class _Clock:
    """The clock collects the times of each thing, and those of the operators that ran within it."""

    def __init__(self) -> None:
        self.times: dict[tuple[str, int], list[float]] = defaultdict(list)
        self._operators: Counter[str] = Counter()

    def listening(self, kernels: Kernels) -> Kernels:
        timed: dict[str, Any] = {f.name: partial(self._call, f.name, getattr(kernels, f.name)) for f in fields(kernels)}
        return replace(kernels, **timed)

    def time(self, name: str, index: int, work: Callable[[], object]) -> None:
        self._operators.clear()
        began = time.perf_counter_ns()
        work()
        self.times[name, index].append((time.perf_counter_ns() - began) / 1e9)
        for operator, nanoseconds in self._operators.items() if name == "step" else ():
            self.times[operator, index].append(nanoseconds / 1e9)

    def _call(self, operator: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        began = time.perf_counter_ns()
        result = kernel(*args, **kwargs)
        self._operators[operator] += time.perf_counter_ns() - began
        return result


def time_rank(
    rank: int, settings: EngineSettings, env: dict[str, str], port: int, seconds: float, results: "SimpleQueue[Times]"
) -> None:
    """Times everything in rounds, until `seconds` have passed. The first round only warms up, unless it is the last."""
    os.environ.update(env)
    torch.set_num_threads(int(env["OMP_NUM_THREADS"]))
    device, clock, layout = torch.device("cpu"), _Clock(), settings.parallel_config
    state = parallel_state.connect(layout, rank, device, ADDRESS, port)
    unchecked = replace(settings, self_check=False)
    runner = _runner(KernelSelector(unchecked, state, Fallbacks(unchecked, state), None).select(), clock)
    deadline, rounds = time.monotonic() + seconds, 0
    while not rounds or all(state.cpu_group.gather_numbers(time.monotonic() < deadline)[0]):
        if rounds == 1:
            clock.times.clear()
        _time_steps(runner, clock, steps.timed_plans(settings, rank // layout.attn_tp_size, rounds))
        _time_collectives(state.world_group, clock)
        _time_scheduler(settings, clock)
        rounds += 1
    if rank == 0:
        results.put({key: statistics.median(times) for key, times in clock.times.items()})
    state.cpu_group.gather_numbers(0)  # nobody hangs up on a peer that is still receiving
    parallel_state.disconnect()


def _runner(ctx: ModelContext, clock: _Clock) -> ModelRunner:
    """Returns a runner with random weights, whose sequences all have their pages."""
    settings, owners = ctx.settings, ctx.settings.parallel_config.dcp_size
    slots, width = range(1, 1 + steps.sequences(settings)), settings.pages_for(steps.longest_context(settings))
    runner = DummyRank.build(ctx, PoolSizes(-(-len(slots) * width // owners)), clock.listening).runner
    if replays_steps(ctx):  # The clock then hears no operator of a decode.
        prepare_tapes(runner)
    runner.page_tables.update(
        [PageTableUpdate(slot, 0, [owners + (slot - 1) * width + page for page in range(width)]) for slot in slots]
    )
    requests = [NewRequestData(slot, SamplingParams(temperature=1.0, seed=slot), [], []) for slot in slots]
    runner.execute_model(replace(steps.timed_plans(settings, 0)[0], new_requests=requests))
    return runner


def _time_steps(runner: ModelRunner, clock: _Clock, plans: list[SchedulerOutput]) -> None:
    def run(plan: SchedulerOutput) -> None:
        runner.execute_model(plan)
        if runner.proposer:
            runner.proposer.flush_context_kv()

    for index, plan in enumerate(plans):
        for _ in range(1 if plan.prefills else REPEATS):
            clock.time("step", index, partial(run, plan))
    for index, contexts in enumerate(steps.drafted_contexts(runner.settings)):
        assert runner.proposer is not None
        anchors = [Anchor(slot, length) for slot, length in enumerate(contexts, 1)]
        clock.time("draft", index, partial(runner.proposer.propose, anchors))


def _time_collectives(group: Group, clock: _Clock) -> None:
    for size in steps.COLLECTIVE_BYTES if group.size > 1 else ():
        message, each = torch.zeros(group.size, size // 4 // group.size), [1] * group.size
        for _ in range(REPEATS):
            clock.time("all_reduce", size, partial(group.all_reduce, message))
            clock.time("all_gather", size, partial(group.all_gather, message[0]))
            clock.time("all_to_all", size, partial(group.all_to_all, message, each, each))
            clock.time("exchange", 0, partial(group.gather_numbers, 0))


def _time_scheduler(settings: EngineSettings, clock: _Clock) -> None:
    """Times the real scheduler's decode steps, for one sequence and for many."""
    for batch in {1, steps.sequences(settings)}:
        scheduler = Scheduler(settings, PoolSizes(batch * settings.pages_for(2 + REPEATS)))
        for index in range(batch):
            scheduler.add_request(Request(id=index, prompt=[0], max_tokens=1 + REPEATS, sampling=SamplingParams()))
        for _ in range(1 + REPEATS):
            clock.time("schedule", batch, partial(_schedule, scheduler))


def _schedule(scheduler: Scheduler) -> None:
    plan = scheduler.schedule()
    scheduler.update_from_output(plan, ModelRunnerOutput([0] * len(plan.sampled_rows()[0])))
