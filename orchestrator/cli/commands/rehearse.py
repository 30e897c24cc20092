"""This module implements `kimi-launch rehearse`."""

import typer

from kimi_launch.orchestrator.cli.options import GpuOption, ModelOption, RecipeArgument, SetOption, recipe_from
from kimi_launch.orchestrator.cli.signals import until_signalled


def rehearse(
    recipe: RecipeArgument, model: ModelOption = None, gpu: GpuOption = None, overrides: SetOption = None
) -> None:
    """Run a recipe's layout on CPUs with a miniature model.

    The answers must equal a single rank's. Sixteen ranks take about 7 GB of memory.
    """
    from kimi_launch.orchestrator.preflight.verdict import require_feasible

    preflight_input, report = require_feasible(recipe_from(recipe, model, gpu, overrides))
    for warning in report.warnings:
        typer.echo(f"warning: {warning.message}", err=True)
    with until_signalled():
        from kimi_launch.orchestrator.launcher import rehearsal

        difference = rehearsal.rehearse(preflight_input, lambda text: typer.echo(text, err=True))
        typer.echo(f"passed: {report.layout} gave one rank's tokens, with log-probabilities within {difference:.0e}")
        return
    typer.echo("the rehearsal was interrupted", err=True)
    raise typer.Exit(1)
