"""This module runs one workload against one recipe's simulated deployment, and reports on it."""

import asyncio
import gc
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

from kimi_launch.orchestrator.config.resolve import layout_name
from kimi_launch.orchestrator.config.topology import total_ranks
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.simulator import findings
from kimi_launch.orchestrator.simulator.clock import run_simulated
from kimi_launch.orchestrator.simulator.cost.profile import Profile
from kimi_launch.orchestrator.simulator.deployment import SimulatedDeployment
from kimi_launch.orchestrator.workloads.report import Served, WorkloadReport
from kimi_launch.orchestrator.workloads.run import Interrupted, Progress, Run, Workload

_ALLOCATIONS_A_COLLECTION = 200_000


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

    async def main() -> WorkloadReport:
        with closing(SimulatedDeployment(inputs, profile=profile, acceptance=acceptance, seed=seed)) as deployment:
            run = await _until_signalled(asyncio.create_task(workload.run(deployment, progress)), signals)
            return _report(run, inputs, deployment)

    with _rare_collections():
        return run_simulated(main())


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Every garbage collection walks the long lists of tokens, which at the usual rate takes much of a run."""
    usual = gc.get_threshold()
    gc.set_threshold(_ALLOCATIONS_A_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


async def _until_signalled(running: asyncio.Task[Run], signals: Sequence[int]) -> Run:
    loop, caught = asyncio.get_running_loop(), list[int]()

    def interrupt(number: int, _: object) -> None:
        if not caught:
            loop.call_soon(running.cancel)
        caught.append(number)

    with ExitStack() as stack:
        for number in signals:  # The loop's own handlers would need a real selector.
            stack.callback(signal.signal, number, signal.signal(number, interrupt))
        try:
            return await running
        except Interrupted as interrupted:
            if not caught:
                raise
            return interrupted.run


def _report(run: Run, inputs: PreflightInput, deployment: SimulatedDeployment) -> WorkloadReport:
    recipe, settings = inputs.recipe, inputs.settings
    notes = [f"Step costs: {deployment.profile.source}."]
    if settings.max_draft_len:
        notes.append(
            f"A draft's chance, if those before it were accepted, is {deployment.acceptance:g} (--acceptance)."
        )
    if recipe.disaggregation:
        notes.append(findings.prefill_side_note(run.counters))
    served = Served(
        model=recipe.model, layout=layout_name(recipe), gpus=total_ranks(recipe), gpu=deployment.profile.gpu
    )
    report = WorkloadReport(
        run,
        served,
        simulated=True,
        step_time=findings.step_time(run.counters, settings),
        stages_busy=findings.stages_busy(run.counters, settings),
        notes=notes,
    )
    return replace(report, bottleneck=findings.bottleneck(run.counters, report.figures, settings))
