"""This module implements `kimi-launch fetch`."""

from pathlib import Path
from typing import TYPE_CHECKING

import typer

from kimi_launch.orchestrator.cli.options import GpuOption, ModelOption, RecipeArgument, SetOption, recipe_from
from kimi_launch.orchestrator.cli.signals import until_signalled

if TYPE_CHECKING:
    from kimi_launch.orchestrator.hub.models import Role


def fetch(
    recipe: RecipeArgument, model: ModelOption = None, gpu: GpuOption = None, overrides: SetOption = None
) -> None:
    """Download and verify a recipe's weights ahead of a launch.

    Prints the model's folder, then the drafter's. Run it again to resume.
    """
    from kimi_launch.orchestrator.preflight.reading import drafter_named
    from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible

    with until_signalled():
        preflight_input, _ = require_feasible(recipe_from(recipe, model, gpu, overrides))
        config = prepare(preflight_input)
        _report("model", preflight_input.recipe.model, config.settings.checkpoint)
        if drafter := drafter_named(preflight_input):
            folders = (instance.settings.drafter_checkpoint for instance in config.instances)
            _report("drafter", drafter, next(filter(None, folders), None))
        return
    typer.echo("the download was interrupted; run the same command to resume it", err=True)
    raise typer.Exit(1)


def _report(role: "Role", name: str, folder: Path | None) -> None:
    from kimi_launch.orchestrator.hub.models import local_folder

    if folder is None:
        typer.echo(f"no weights to fetch for {role} {name}: load_format is dummy", err=True)
        return
    if local_folder(name, role):
        typer.echo(f"nothing to fetch: {role} {name} is on this machine, and verified", err=True)
    else:
        typer.echo(f"{role} {name} is in the cache, and verified", err=True)
    typer.echo(folder)
