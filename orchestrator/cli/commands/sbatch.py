"""This module implements `kimi-launch sbatch`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kimi_launch.orchestrator.cli.options import GpuOption, ModelOption, RecipeArgument, SetOption

if TYPE_CHECKING:
    from kimi_launch.orchestrator.recipe import Recipe
    from kimi_launch.orchestrator.slurm.script import Job


def sbatch(
    context: typer.Context,
    recipe: RecipeArgument,
    submit: Annotated[bool, typer.Option("--submit", help="Submit the job instead of printing it.")] = False,
    model: ModelOption = None,
    gpu: GpuOption = None,
    overrides: SetOption = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="The account to charge.")] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="The partition to run in.")] = None,
    qos: Annotated[str | None, typer.Option(metavar="NAME", help="The quality of service.")] = None,
    time: Annotated[str | None, typer.Option(metavar="LIMIT", help="Such as 90, 4:00:00 or 2-12.")] = None,
    host: Annotated[str | None, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, metavar="N", help="Default: the recipe's, or a free one.")
    ] = None,
    run_dir: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Default: runs/JOB_ID.")] = None,
) -> None:
    """Check a recipe, then print or submit a Slurm job to serve it.

    With `-- COMMAND`, the job runs that once the server is ready, and ends with its status.
    """
    from kimi_launch.orchestrator.recipe import given, read_recipe

    flags = {"model": model, "cluster.gpu": gpu, "server.host": host, "server.port": port}
    flags |= {"slurm.account": account, "slurm.partition": partition, "slurm.qos": qos, "slurm.time": time}
    resolved = read_recipe(recipe, overrides or (), values=given(flags))
    if "port" not in resolved.server.model_fields_set:  # another job may share the node
        resolved = read_recipe(resolved, values={"server.port": 0})
    job = _checked_job(resolved, run_dir, context.obj or [])
    if submit:
        _submit(job)
    else:
        _print(job)


def _checked_job(recipe: "Recipe", run_dir: Path | None, command: list[str]) -> "Job":
    from kimi_launch.orchestrator.hub.models import unfetched
    from kimi_launch.orchestrator.preflight.reading import drafter_named, read_input
    from kimi_launch.orchestrator.preflight.terminal import describe
    from kimi_launch.orchestrator.preflight.verdict import check
    from kimi_launch.orchestrator.slurm.checks import job_warnings
    from kimi_launch.orchestrator.slurm.requeueing import require_requeueable
    from kimi_launch.orchestrator.slurm.resources import job_options, segment_size
    from kimi_launch.orchestrator.slurm.script import Job
    from kimi_launch.orchestrator.slurm.submission import has_segments

    report = check(recipe)
    if not report.ok:
        typer.echo("\n".join(describe(report)), err=True)
        raise typer.Exit(1)
    for warning in report.warnings:
        typer.echo(f"warning: {warning.message}", err=True)
    drafter = drafter_named(read_input(recipe)[0])
    for name in unfetched(recipe, drafter):
        typer.echo(
            f"warning: this machine's Hugging Face cache lacks weights of {name}, so the job may hold its nodes while "
            "it downloads them; run `kimi-launch fetch` with the same recipe first",
            err=True,
        )
    if (segment := segment_size(recipe)) and not has_segments():
        typer.echo("warning: no sbatch here takes --segment, so the job's nodes may be in several racks", err=True)
        segment = None
    job = Job(
        recipe=recipe,
        options=job_options(recipe, report, segment),
        nodes=report.nodes,
        folder=Path.cwd(),
        run_dir=run_dir.absolute() if run_dir else None,
        command=command,
    )
    if recipe.slurm.requeue:
        require_requeueable(recipe, job.options, command)
    for text in job_warnings(job, drafter):
        typer.echo(f"warning: {text}", err=True)
    return job


def _print(job: "Job") -> None:
    from kimi_launch.orchestrator.slurm.checks import require_secrets
    from kimi_launch.orchestrator.slurm.script import job_script
    from kimi_launch.workers.spec.errors import LaunchError

    try:
        require_secrets(job.recipe)
    except LaunchError as error:  # there is still time to mend it before the script is submitted
        typer.echo(f"warning: the job would fail as things stand: {error}", err=True)
    typer.echo(job_script(job).encode(), nl=False)


def _submit(job: "Job") -> None:
    from kimi_launch.orchestrator.slurm.checks import require_secrets
    from kimi_launch.orchestrator.slurm.resources import named_options
    from kimi_launch.orchestrator.slurm.script import job_script
    from kimi_launch.orchestrator.slurm.submission import look_up, require_writable, submit

    require_writable(job.run_dir or job.runs)
    require_secrets(job.recipe)
    job_id, remarks = submit(job_script(job), named_options(job.recipe))
    for remark in remarks:
        typer.echo(remark, err=True)
    typer.echo(f"Submitted batch job {job_id}")
    log, obstacle = look_up(job_id)
    typer.echo(f"  log       {log}", err=True)
    typer.echo(f"  endpoint  {job.run_folder(job_id) / 'endpoint.json'}, once the server is ready", err=True)
    if obstacle:
        typer.echo(
            f"warning: Slurm will not start this job, however long it waits ({obstacle}); run `scancel {job_id}`, "
            "then choose another --partition or --qos, a shorter --time, or a recipe with fewer nodes",
            err=True,
        )
