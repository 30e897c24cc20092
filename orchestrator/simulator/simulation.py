"""This module runs one workload against one recipe's simulated deployment, and reports on it."""

import asyncio
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from kimi_launch.orchestrator.config.resolve import gpu_name, ranks_per_node
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.simulator import findings
from kimi_launch.orchestrator.simulator.clock import run_simulated
from kimi_launch.orchestrator.simulator.cost.model import CostModel
from kimi_launch.orchestrator.simulator.cost.profile import Profile, shipped_profile
from kimi_launch.orchestrator.simulator.deployment import SimulatedDeployment
from kimi_launch.orchestrator.simulator.drafts import default_acceptance
from kimi_launch.orchestrator.workloads.report import Served, WorkloadReport
from kimi_launch.orchestrator.workloads.run import Progress, Run, Workload


def simulate(
    inputs: PreflightInput,
    workload: Workload,
    *,
    profile: Profile | None = None,
    acceptance: float | None = None,
    seed: int = 0,
    progress: Progress = lambda _: None,
    signals: Sequence[int] = (),
) -> WorkloadReport:
    """Simulates a recipe that preflight has accepted. Any of `signals` ends it early, with a report of what it has."""
    settings, gpu = inputs.settings, gpu_name(inputs.recipe)
    profile = profile or shipped_profile(gpu)
    costs = CostModel(settings, profile, ranks_per_node(inputs.recipe))
    chance = default_acceptance(settings) if acceptance is None else acceptance

    async def serve() -> Run:
        with ExitStack() as stack:
            deployment = stack.enter_context(closing(SimulatedDeployment(inputs, costs, acceptance=chance, seed=seed)))
            loop, running = asyncio.get_running_loop(), asyncio.create_task(workload.run(deployment, progress))
            for number in signals:  # The loop's own handlers need a real selector.
                previous = signal.signal(
                    number, lambda *_: loop.call_soon(lambda: running.cancelling() or running.cancel())
                )
                stack.callback(signal.signal, number, previous)
            return await running

    run = run_simulated(serve())
    notes = [f"Step costs: {profile.source}."]
    if settings.max_draft_len:
        notes.append(f"Each draft is accepted with a chance of {chance:g}, if those before it were; see --acceptance.")
    parallel_config = settings.parallel_config
    served = Served(model=inputs.recipe.model, layout=parallel_config.name, gpus=parallel_config.world_size, gpu=gpu)
    report = WorkloadReport(run, served, simulated=True, step_time=findings.step_time(run.counters), notes=notes)
    return replace(report, bottleneck=findings.bottleneck(run.counters, report.figures, settings))
