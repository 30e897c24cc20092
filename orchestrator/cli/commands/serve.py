"""This module implements `kimi-launch serve`."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kimi_launch.orchestrator.cli.options import GpuOption, ModelOption, RecipeArgument, SetOption, recipe_from
from kimi_launch.orchestrator.cli.signals import until_signalled


def serve(
    context: typer.Context,
    recipe: RecipeArgument,
    model: ModelOption = None,
    gpu: GpuOption = None,
    overrides: SetOption = None,
    host: Annotated[str | None, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, metavar="N", help="0 takes any free port.")] = None,
    run_dir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the recipe, the endpoint and the logs here.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join this Ray instead of starting a private one.")
    ] = None,
    node_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="The address or interface by which others reach this node.")
    ] = None,
    nodes_started: Annotated[
        bool, typer.Option("--nodes-started", help="A script runs `kimi-launch join RUN_FOLDER` on the other nodes.")
    ] = False,
) -> None:
    """Check a recipe, start it, and serve until interrupted.

    With `-- COMMAND`, run that once the server is ready, with OPENAI_BASE_URL, OPENAI_API_KEY and their
    ANTHROPIC_ counterparts set, then stop and exit with its status.
    """
    command: list[str] | None = context.obj
    if command and shutil.which(command[0]) is None:
        context.fail(f"Cannot run {command[0]!r}: no such command, or it is not executable.")
    status = None
    with until_signalled() as signals:
        from kimi_launch.orchestrator.cli.client import run_client
        from kimi_launch.orchestrator.cli.welcome import welcome
        from kimi_launch.orchestrator.launcher.deployment import launch

        resolved = recipe_from(recipe, model, gpu, overrides)
        with launch(
            resolved,
            host=host,
            port=port,
            run_dir=run_dir,
            ray_address=ray_address,
            node_address=node_address,
            nodes_started=nodes_started,
        ) as deployment:
            for line in welcome(deployment):
                typer.echo(line, err=True)
            try:
                if command:
                    status = run_client(command, deployment)
                else:
                    deployment.wait()
            finally:
                if signals:
                    with suppress(OSError):  # after a hang-up there is no terminal
                        typer.echo("stopping", err=True)
    if status is None and command:
        status = 128 + signals[0]  # a client that did not finish must not look like one that passed
    raise typer.Exit(status or 0)
