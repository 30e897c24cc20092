"""This module implements `kimi-launch plan`."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kimi_launch.orchestrator.cli.options import JsonOption, ModelOption, SetOption
from kimi_launch.workers.spec.errors import LaunchError

if TYPE_CHECKING:
    from kimi_launch.orchestrator.preflight.plan import Plan

DEFAULT_CONTEXT = 131072
_COLUMNS = ("layout", "fits", "weights", "replicas", "tokens", "sequences", "bound", "at context")


def plan(
    gpu: Annotated[str, typer.Option("--gpu", metavar="GPU", help="Such as b200 or gb300.")],
    gpus: Annotated[int, typer.Option(min=1, max=1024, metavar="N", help="How many there are.")],
    context: Annotated[
        int | None, typer.Option(min=2, metavar="TOKENS", help=f"The longest sequence.  [default: {DEFAULT_CONTEXT}]")
    ] = None,
    model: ModelOption = None,
    overrides: SetOption = None,
    write: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the best as a new recipe.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare the layouts for some GPUs.

    The model is Kimi K3, unless --model names another. Exits 1 if no layout fits.
    """
    from kimi_launch.orchestrator.preflight.plan import make_plan
    from kimi_launch.orchestrator.preflight.reading import read_input
    from kimi_launch.orchestrator.recipe import given, read_recipe

    flags = {"model": model, "cluster.gpu": gpu, "tensor_parallel_size": gpus, "max_seq_len": context}
    recipe = read_recipe({}, overrides or (), values=given(flags))
    if recipe.disaggregation:
        advice = "plan each side's GPUs without it, and then compare whole recipes with `kimi-launch simulate`"
        raise typer.BadParameter(f"plan does not divide GPUs for disaggregation; {advice}", param_hint="--set")
    if gpus % recipe.instances:
        raise typer.BadParameter(f"give a multiple of instances={recipe.instances}", param_hint="--gpus")
    preflight_input, _ = read_input(read_recipe(recipe, values={"tensor_parallel_size": gpus // recipe.instances}))
    if preflight_input.recipe.max_seq_len is None:
        preflight_input = preflight_input.changed(
            {"max_seq_len": min(DEFAULT_CONTEXT, preflight_input.settings.max_seq_len)}
        )
    result = make_plan(preflight_input)
    typer.echo(json.dumps(asdict(result), indent=2) if as_json else "\n".join(_table(result)))
    if write and result.best:
        _write(result, write)
        typer.echo(f"wrote {result.best} to {write}", err=True)
    elif write:
        typer.echo(f"did not write {write}", err=True)
    raise typer.Exit(0 if result.best else 1)


def _table(result: "Plan") -> Iterator[str]:
    from kimi_launch.orchestrator.config.hardware import size_text

    rows: list[tuple[str, ...]] = [_COLUMNS]
    for option in result.layouts:
        bounds = (option.bound_tokens_per_s, option.bound_tokens_per_s_at_context)
        usable = (f"{option.capacity.kv_tokens:,}", f"{option.capacity.sequences_at_max_len:,}")
        figures = (*usable, *(f"{bound:,.0f}" if bound else "-" for bound in bounds)) if option.fits else ("-",) * 4
        fits = "best" if option.layout == result.best else "yes" if option.fits else "no"
        rows.append((option.layout, fits, size_text(option.weights_bytes), str(option.replicas), *figures))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"{result.gpus} x {result.gpu} on {result.layouts[0].nodes} node(s), sequences of {result.context:,} tokens"
    for name, *cells in rows:
        yield "  ".join([name.ljust(widths[0]), *(c.rjust(w) for c, w in zip(cells, widths[1:], strict=True))])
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


def _write(result: "Plan", path: Path) -> None:
    import yaml

    recipe = next(option.recipe for option in result.layouts if option.layout == result.best)
    try:
        with path.open("x") as file:
            file.write(f"# {result.best} on {result.gpus} x {result.gpu}\n{yaml.safe_dump(recipe, sort_keys=False)}")
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}; choose a new name for --write") from None
