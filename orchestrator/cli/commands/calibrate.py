"""This module implements `kimi-launch calibrate`."""

import statistics
from pathlib import Path
from typing import Annotated

import typer

from kimi_launch.orchestrator.cli.options import GpuOption, ModelOption, RecipeArgument, SetOption, recipe_from
from kimi_launch.orchestrator.cli.signals import until_signalled
from kimi_launch.workers.spec.errors import LaunchError


def calibrate(
    recipe: RecipeArgument,
    model: ModelOption = None,
    gpu: GpuOption = None,
    overrides: SetOption = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", dir_okay=False, help="Where to write the profile.")
    ] = Path("kimi-launch-profile.json"),
    seconds: Annotated[
        int, typer.Option(min=1, max=3600, metavar="N", help="Begin no new round of steps after this long.")
    ] = 40,
) -> None:
    """Time a CPU recipe's steps, and write a profile for `simulate`.

    It runs one instance, of the decode side if there are two, with random weights, and wants the machine to itself.
    """
    from kimi_launch.orchestrator.config.topology import gpu_name
    from kimi_launch.orchestrator.preflight.verdict import require_feasible
    from kimi_launch.orchestrator.recipe.sides import sides_of
    from kimi_launch.orchestrator.simulator.cost.profile import write_profile
    from kimi_launch.orchestrator.workloads.files import check_writable

    read = recipe_from(recipe, model, gpu, overrides)
    if not output.parent.is_dir():
        raise typer.BadParameter(f"{output.parent} is not a folder", param_hint="--output")
    check_writable(output, "--output")
    if (name := gpu_name(read)) != "cpu":
        raise LaunchError(
            f"calibrate times CPU ranks, and this recipe runs on {name}; "
            "for a GPU, `python -m benchmarks.gpu kernels layers` writes a profile"
        )
    role, timed = [*sides_of(read).items()][-1]
    if timed.pipeline_parallel_size > 1:
        section = "disaggregation.decode." * (role == "decode")
        raise LaunchError(
            f"calibrate times one pipeline stage, and this recipe has {timed.pipeline_parallel_size}; "
            f"add --set {section}pipeline_parallel_size=1 --set {section}pp_partition=null, "
            "and pass that profile to simulate with stages"
        )
    settings = require_feasible(read)[0].settings
    with until_signalled():
        from kimi_launch.orchestrator.calibration import calibration

        typer.echo(f"timing the steps of {settings.parallel_config.name} for about {seconds} s", err=True)
        profile, errors = calibration.calibrate(settings, read.cluster.env, Path(read.model).name, seconds)
        write_profile(profile, output)
        typer.echo(
            f"the fit is within {statistics.median(errors):.0%} of half of the {len(errors)} timed steps, "
            f"and within {max(errors):.0%} of all\nthe profile is in {output.absolute()}; pass it to simulate --profile"
        )
        return
    typer.echo("the calibration was interrupted", err=True)
    raise typer.Exit(1)
