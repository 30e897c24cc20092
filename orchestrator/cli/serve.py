"""`kimi-launch serve`."""

import json
import shlex
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kimi_launch.orchestrator.cli.options import (
    GpuOption,
    ModelOption,
    RecipeArgument,
    SetOption,
    recipe_from,
)
from kimi_launch.orchestrator.cli.signals import until_signalled

if TYPE_CHECKING:
    from kimi_launch.orchestrator.deployment import Deployment


def serve(
    context: typer.Context,
    recipe: RecipeArgument,
    model: ModelOption = None,
    gpu: GpuOption = None,
    overrides: SetOption = None,
    host: Annotated[str | None, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="0 takes any free port.")] = None,
    run_dir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep the recipe, the endpoint and the logs here.")
    ] = None,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Join this Ray instead of starting a private one.")
    ] = None,
) -> None:
    """Check a recipe, start it, and serve until interrupted.

    With `-- COMMAND`, run that once the server is ready, with OPENAI_BASE_URL and OPENAI_API_KEY set,
    then stop and exit with its status.
    """
    command: list[str] | None = context.obj
    if command and shutil.which(command[0]) is None:
        context.fail(f"Cannot run {command[0]!r}: no such command, or it is not executable.")
    with until_signalled():
        from kimi_launch.orchestrator.cli.client import run_client
        from kimi_launch.orchestrator.deployment import launch

        resolved = recipe_from(recipe, model, gpu, overrides)
        with launch(resolved, host=host, port=port, run_dir=run_dir, ray_address=ray_address) as deployment:
            typer.echo(_welcome(deployment), err=True)
            if command:
                status = run_client(command, deployment)
            else:
                deployment.wait()
        raise typer.Exit(status)


def _welcome(deployment: "Deployment") -> str:
    server = deployment.recipe.server
    lines = [f"{server.served_model_name} is ready at {deployment.url}"]
    if deployment.dashboard_url:
        token_file = deployment.dashboard_token_file
        token = f"the token in {token_file}" if token_file else "the cluster's token"
        lines.append(f"  dashboard  {deployment.dashboard_url}  (sign in with {token})")
    curl = f"curl {deployment.url}/v1/completions -H 'Content-Type: application/json'"
    if server.api_key_file is not None:
        curl += f' -H "Authorization: Bearer $(cat {shlex.quote(str(server.api_key_file))})"'
    body = json.dumps({"prompt": "Hello", "max_tokens": 16})
    return "\n".join([*lines, f"  logs       {deployment.run_dir}", f"  try        {curl} -d '{body}'"])
