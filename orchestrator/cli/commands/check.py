"""This module implements `kimi-launch check`."""

import typer

from kimi_launch.orchestrator.cli.options import GpuOption, JsonOption, ModelOption, RecipeArgument, SetOption

_COLOURS = {"refused:": "red", "warning:": "yellow", "ok:": "green"}


def check(
    recipe: RecipeArgument,
    model: ModelOption = None,
    gpu: GpuOption = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Say whether a recipe can work, with no GPU and no weights.

    Exits 1 if it cannot.
    """
    from kimi_launch.orchestrator.preflight import verdict
    from kimi_launch.orchestrator.preflight.terminal import describe

    report = verdict.check(recipe, overrides or (), model=model, gpu=gpu)
    for line in [report.to_json()] if as_json else describe(report):
        typer.secho(line, fg=_COLOURS.get(line.partition(" ")[0]))
    raise typer.Exit(0 if report.ok else 1)
