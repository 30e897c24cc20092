"""This module implements `kimi-launch doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from kimi_launch.orchestrator.cli.options import GpuOption, JsonOption, ModelOption, SetOption, recipe_from
from kimi_launch.orchestrator.cli.signals import until_signalled
from kimi_launch.workers.spec.errors import LaunchError

_COLOURS = {"FAILED": "red", "warning:": "yellow", "unmet": "yellow", "ok": "green"}


def doctor(
    recipe: Annotated[
        str | None, typer.Argument(metavar="RECIPE", help="Whose shapes and kernels to try. Default: K3 as TEP16.")
    ] = None,
    model: ModelOption = None,
    gpu: GpuOption = None,
    overrides: SetOption = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", dir_okay=False, help="Where to write the report.")
    ] = Path("kimi-launch-doctor.json"),
    as_json: JsonOption = False,
) -> None:
    """Test this machine's GPUs and kernels, and write a report.

    Needs no weights, network or cluster. Without a GPU, Triton's kernels are interpreted. Exits 1 if a check fails.
    """
    from kimi_launch.orchestrator.doctor.check_settings import DEFAULT_RECIPE, default_changes
    from kimi_launch.orchestrator.doctor.diagnose import diagnose

    changes = [*(() if recipe else default_changes(of_k3=model is None)), *(overrides or ())]
    read = recipe_from(recipe or DEFAULT_RECIPE, model, gpu, changes)
    if not output.parent.is_dir():
        raise typer.BadParameter(f"{output.parent} is not a folder", param_hint="--output")

    def say(line: str) -> None:
        typer.secho(line, fg=_COLOURS.get(line.partition(" ")[0]), err=as_json)

    with until_signalled():
        report = diagnose(read, say, lambda text: typer.secho(f"  {text}", dim=True, err=True))
        if as_json:
            typer.echo(report.to_json())
        try:
            output.write_text(report.to_json() + "\n")
        except OSError as error:
            raise LaunchError(f"cannot write {output}: {error.strerror}; name another file with --output") from None
        say(f"{report.tally()}; the report is in {output.absolute()}")
        raise typer.Exit(0 if report.ok else 1)
    typer.echo("the doctor was interrupted", err=True)
    raise typer.Exit(1)
