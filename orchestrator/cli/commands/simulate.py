"""This module implements `kimi-launch simulate`."""

from pathlib import Path

import typer

from kimi_launch.orchestrator.cli.options import (
    GpuOption,
    JsonOption,
    ModelOption,
    RecipeArgument,
    SetOption,
    recipe_from,
)
from kimi_launch.orchestrator.cli.report_options import OutputOption, PlotOption, check_files, deliver
from kimi_launch.orchestrator.cli.signals import stop_signals
from kimi_launch.orchestrator.cli.simulation_options import AcceptanceOption, ProfileOption
from kimi_launch.orchestrator.cli.workload_options import WorkloadOptions, progress_bar, with_workload_options


@with_workload_options
def simulate(
    recipe: RecipeArgument,
    model: ModelOption = None,
    gpu: GpuOption = None,
    overrides: SetOption = None,
    *,
    options: WorkloadOptions,
    acceptance: AcceptanceOption = None,
    profile: ProfileOption = None,
    as_json: JsonOption = False,
    output: OutputOption = None,
    plot: PlotOption = None,
) -> None:
    """Say how a recipe would serve a trace or agents, with no GPU.

    The real router, schedulers and caches run against a clock. Exits 1 if the recipe is refused, or it is interrupted.
    """
    from kimi_launch.orchestrator.preflight.verdict import require_feasible
    from kimi_launch.orchestrator.simulator import simulation
    from kimi_launch.orchestrator.simulator.cost.profile import read_profile

    inputs, verdict = require_feasible(recipe_from(recipe, model, gpu, overrides))
    if acceptance is not None and not inputs.settings.max_draft_len:
        typer.echo("--acceptance changes nothing, as the recipe has no speculative_config", err=True)
    costs = read_profile(profile, verdict.gpu) if profile else None
    workload, plot = options.workload(), check_files(output, plot, [Path(recipe), options.trace, profile])
    with progress_bar("simulating") as progress:
        report = simulation.simulate(
            inputs,
            workload,
            profile=costs,
            acceptance=acceptance,
            seed=options.seed,
            progress=progress,
            signals=stop_signals(),
        )
    deliver(report, as_json, output, plot)
    raise typer.Exit(0 if report.run.complete else 1)
