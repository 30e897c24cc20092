"""This module implements `kimi-launch plan`."""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kimi_launch.orchestrator.cli.options import JsonOption, ModelOption, SetOption
from kimi_launch.orchestrator.cli.report_options import OutputOption, PlotOption, check_files
from kimi_launch.orchestrator.cli.signals import until_signalled
from kimi_launch.orchestrator.cli.simulation_options import AcceptanceOption, ProfileOption
from kimi_launch.orchestrator.cli.workload_options import WorkloadOptions, with_workload_options
from kimi_launch.workers.spec.errors import LaunchError

if TYPE_CHECKING:
    from kimi_launch.orchestrator.planner.goal import Goal
    from kimi_launch.orchestrator.planner.report import WorkloadPlan
    from kimi_launch.orchestrator.preflight.plan import Plan
    from kimi_launch.orchestrator.recipe import Recipe

DEFAULT_CONTEXT = 131072
_COLUMNS = ("layout", "fits", "weights", "replicas", "tokens", "sequences", "bound", "at context")
_MULTIPLES = {"": 1, "k": 2**10, "m": 2**20}


def _tokens(text: str) -> int:
    match = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3}){1,3}|\d{1,10}(?:\.\d{1,6}(?= ?[km]))?) ?([km]?)", text.strip().lower())
    tokens = round(float(match[1].replace(",", "")) * _MULTIPLES[match[2]]) if match else 0
    if not 2 <= tokens < 2**31:
        raise typer.BadParameter("give a number of tokens from 2 to 2047M, such as 200000, 128K or 1M")
    return tokens


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("give a number above 0")
    return value


@with_workload_options
def plan(
    gpu: Annotated[str, typer.Option("--gpu", metavar="GPU", help="Such as b200 or gb300.")],
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="How many there are.  [default: the fewest for the limits]"),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            parser=_tokens,
            metavar="TOKENS",
            help=f"The longest sequence, such as 1M.  [default: the model's with a workload, else {DEFAULT_CONTEXT}]",
        ),
    ] = None,
    model: ModelOption = None,
    overrides: SetOption = None,
    write: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the best as a new recipe.")] = None,
    *,
    first_token: Annotated[
        float | None,
        typer.Option(callback=_positive, metavar="SECONDS", help="Nine first tokens in ten must come within this."),
    ] = None,
    tokens_per_s: Annotated[
        float | None, typer.Option(callback=_positive, metavar="N", help="Nine answers in ten must be this fast.")
    ] = None,
    effort: Annotated[
        int | None, typer.Option(min=1, max=100, metavar="N", help="Simulate up to N times as much.  [default: 1]")
    ] = None,
    options: WorkloadOptions,
    acceptance: AcceptanceOption = None,
    profile: ProfileOption = None,
    as_json: JsonOption = False,
    output: OutputOption = None,
    plot: PlotOption = None,
) -> None:
    """Find the GPUs and the layout for a workload.

    Without a workload, it compares the layouts for --gpus. The model is Kimi K3, unless --model names another. Exits 1
    if nothing fits, or nothing meets the limits.
    """
    from kimi_launch.orchestrator.recipe import given, read_recipe
    from kimi_launch.orchestrator.recipe.reading import keys_set_by

    flags = {"model": model, "cluster.gpu": gpu, "max_seq_len": context}
    # The plan chooses the ranks of a stage, so they must not be derived from the other sizes.
    recipe = read_recipe({"tensor_parallel_size": 1}, overrides or (), values=given(flags))
    named = keys_set_by(overrides or ())
    if (workload := options.workload_if_any()) is None:
        needing = {"--first-token": first_token, "--tokens-per-s": tokens_per_s, "--acceptance": acceptance}
        for flag in given(needing | {"--effort": effort, "--profile": profile, "--output": output, "--plot": plot}):
            raise typer.BadParameter("it needs a workload: --agents N or --trace FILE", param_hint=flag)
        if gpus is None:
            raise typer.BadParameter("give --gpus N, or a workload: --agents N or --trace FILE")
        raise typer.Exit(0 if _compare_layouts(recipe, named, gpus, write, as_json) else 1)

    from kimi_launch.orchestrator.config.topology import gpu_name
    from kimi_launch.orchestrator.planner.goal import Goal, Limits
    from kimi_launch.orchestrator.simulator.cost.profile import read_profile

    if not (gpus or first_token or tokens_per_s):
        raise typer.BadParameter("give --gpus N, or a limit to find the fewest for: --first-token or --tokens-per-s")
    plot = check_files(output, plot, [options.trace, profile])
    if write:
        _check_new(write, output, plot)
    goal = Goal(
        workload=workload,
        limits=Limits(first_token, tokens_per_s),
        gpus=gpus,
        effort=effort or 1,
        acceptance=acceptance,
        profile=read_profile(profile, gpu_name(recipe)) if profile else None,
    )
    result = _search(recipe, named, goal)
    typer.echo(result.to_json() if as_json else "\n".join(result.table()))
    if write and (best := result.best):
        _write(write, best.layout, f"{best.gpus} x {result.gpu}", best.recipe)
    elif write:
        typer.echo(f"did not write {write}", err=True)
    _save(result, output, plot)
    raise typer.Exit(0 if result.best else 1)


def _search(recipe: "Recipe", named: list[str], goal: "Goal") -> "WorkloadPlan":
    from kimi_launch.orchestrator.planner.search import search
    from kimi_launch.orchestrator.preflight.reading import read_input

    with until_signalled():
        return search(read_input(recipe)[0], goal, named, lambda line: typer.echo(line, err=True))
    raise LaunchError("the search was interrupted, and nothing was written")


def _save(result: "WorkloadPlan", output: Path | None, plot: Path | None) -> None:
    from kimi_launch.orchestrator.planner.plot import draw
    from kimi_launch.orchestrator.workloads.files import save_figure, writing

    if output:
        with writing(output, "--output"):
            output.write_text(result.to_json() + "\n")
    if plot:
        save_figure(lambda: draw(result), plot)
        typer.echo(f"the plot is in {plot}", err=True)


def _compare_layouts(recipe: "Recipe", named: list[str], gpus: int, write: Path | None, as_json: bool) -> bool:
    """Prints the layouts for the GPUs, and returns whether any fits."""
    from kimi_launch.orchestrator.preflight.plan import make_plan
    from kimi_launch.orchestrator.preflight.reading import read_input
    from kimi_launch.orchestrator.recipe import read_recipe

    if recipe.disaggregation:
        advice = "give a workload too: --agents N or --trace FILE"
        raise typer.BadParameter(f"only a workload can divide GPUs for disaggregation; {advice}", param_hint="--set")
    inputs, _ = read_input(read_recipe(recipe, values=_sizes(recipe, named, gpus)))
    if inputs.recipe.max_seq_len is None:
        inputs = inputs.changed({"max_seq_len": min(DEFAULT_CONTEXT, inputs.settings.max_seq_len)})
    result = make_plan(inputs)
    typer.echo(json.dumps(asdict(result), indent=2) if as_json else "\n".join(_table(result)))
    if write and result.best:
        best = next(option for option in result.layouts if option.layout == result.best)
        _write(write, best.layout, f"{result.gpus} x {result.gpu}", best.recipe)
    elif write:
        typer.echo(f"did not write {write}", err=True)
    return result.best is not None


def _sizes(recipe: "Recipe", named: list[str], gpus: int) -> dict[str, int]:
    """Returns the three sizes whose product is the GPUs. The first that the user has left open takes what remains."""
    names = ("tensor_parallel_size", "pipeline_parallel_size", "instances")
    fixed = {name: getattr(recipe, name) for name in names if name in named}
    if recipe.pp_partition:
        fixed.setdefault("pipeline_parallel_size", len(recipe.pp_partition))
    free, (rest, left_over) = [name for name in names if name not in fixed], divmod(gpus, math.prod(fixed.values()))
    if left_over or (rest > 1 and not free):
        product = " x ".join(f"{name}={size}" for name, size in fixed.items())
        raise typer.BadParameter(f"give {'a multiple of ' * bool(free)}{product}", param_hint="--gpus")
    others = dict.fromkeys(free, 1) if "tensor_parallel_size" in fixed else {}
    return fixed | others | dict.fromkeys(free[:1], rest)


def _table(result: "Plan") -> Iterator[str]:
    from kimi_launch.orchestrator.config.hardware import size_text
    from kimi_launch.orchestrator.utils.text import columns

    rows: list[tuple[str, ...]] = [_COLUMNS]
    for option in result.layouts:
        bounds = (option.bound_tokens_per_s, option.bound_tokens_per_s_at_context)
        usable = (f"{option.capacity.kv_tokens:,}", f"{option.capacity.sequences_at_max_len:,}")
        figures = (*usable, *(f"{bound:,.0f}" if bound else "-" for bound in bounds)) if option.fits else ("-",) * 4
        fits = "best" if option.layout == result.best else "yes" if option.fits else "no"
        rows.append((option.layout, fits, size_text(option.weights_bytes), str(option.replicas), *figures))
    yield f"{result.gpus} x {result.gpu} on {result.layouts[0].nodes} node(s), sequences of {result.context:,} tokens"
    yield from columns(rows)
    yield "Cache figures are for one replica. The bound, in tokens a second for one user,"
    yield "is the GPU's bandwidth over the bytes that one rank of each stage reads in a"
    yield "step. It is not a forecast: launches and collectives come on top."
    for option in result.layouts:
        for message in option.problems.values():
            yield f"{option.layout}: {message.splitlines()[0]}"
        if option.layout == result.best:
            yield from (f"warning: {message}" for message in option.warnings.values())
    if result.fewest_gpus_that_fit and not result.best:
        yield f"no layout fits; try --gpus {result.fewest_gpus_that_fit}"
    elif not result.best:
        if result.layouts[0].problems.keys() == {"memory"}:
            yield "no layout fits; try a larger GPU, a smaller --model or a shorter --context"
        else:
            yield "no layout fits"


def _check_new(path: Path, *others: Path | None) -> None:
    """Refuses a bad path now, and not after the search."""
    from kimi_launch.orchestrator.workloads.files import check_writable

    if os.path.lexists(path):
        raise LaunchError(f"cannot write {path}: File exists; choose a new name for --write")
    if any(os.path.realpath(path) == os.path.realpath(other) for other in others if other):
        raise typer.BadParameter("--output or --plot would overwrite it; choose another file", param_hint="--write")
    check_writable(path, "--write")


def _write(path: Path, layout: str, hardware: str, recipe: dict[str, Any]) -> None:
    import yaml

    try:
        with path.open("x") as file:
            file.write(f"# {layout} on {hardware}\n{yaml.safe_dump(recipe, sort_keys=False)}")
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}; choose a new name for --write") from None
    typer.echo(f"wrote {layout} to {path}", err=True)
