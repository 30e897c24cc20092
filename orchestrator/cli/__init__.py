"""This package is the `kimi-launch` command. Each subcommand imports what is heavy only when it runs."""

import os
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from kimi_launch.orchestrator.cli.commands import (
    bench,
    calibrate,
    chat,
    check,
    convert,
    doctor,
    fetch,
    join,
    plan,
    rehearse,
    restart,
    sbatch,
    serve,
    simulate,
    status,
)
from kimi_launch.orchestrator.cli.options import CommandWithClient, CommandWithRecipe
from kimi_launch.workers.spec.errors import LaunchError


class _Commands(TyperGroup):
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Shipped recipes"):
            formatter.write_text(", ".join(_shipped_recipes()))


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("serve", cls=CommandWithClient)(serve.serve)
app.command("check", cls=CommandWithRecipe)(check.check)
app.command("plan", cls=CommandWithRecipe)(plan.plan)
app.command("convert", cls=convert.CommandWithForeignWords)(convert.convert)
app.command("simulate", cls=CommandWithRecipe)(simulate.simulate)
app.command("calibrate", cls=CommandWithRecipe)(calibrate.calibrate)
app.command("rehearse", cls=CommandWithRecipe)(rehearse.rehearse)
app.command("sbatch", cls=CommandWithClient)(sbatch.sbatch)
app.command("join")(join.join)
app.command("chat")(chat.chat)
app.command("status")(status.status)
app.command("restart")(restart.restart)
app.command("fetch", cls=CommandWithRecipe)(fetch.fetch)
app.command("bench")(bench.bench)
app.command("doctor", cls=CommandWithRecipe)(doctor.doctor)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"kimi-launch {version('kimi-launch')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Serve a sharded Kimi K3 or K3.1 from a recipe.

    `kimi-launch RECIPE` is short for `kimi-launch serve RECIPE`.

    Try `kimi-launch demo`, which needs no GPU and no weights.
    """


def with_default_command(arguments: Sequence[str]) -> list[str]:
    """Puts `serve` first, unless the first word is a command or was meant for one."""
    commands = [str(command.name) for command in app.registered_commands]
    if not arguments or arguments[0] in (*commands, "-h", "--help", "--version"):
        return list(arguments)
    first, *rest = arguments
    if first.isalpha() and not os.path.isfile(first) and first not in _shipped_recipes():
        if first == "help":
            return [*rest[:1], "--help"]
        if get_close_matches(first, commands) or (rest and not rest[0].startswith("-")):
            return list(arguments)  # Typer refuses it, and suggests a command
    return ["serve", *arguments]


def _shipped_recipes() -> list[str]:
    from kimi_launch.orchestrator.recipe.reading import shipped_recipes

    return shipped_recipes()


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits 0 when done, 1 when refused or failed, and 2 for bad usage or an unreadable recipe."""
    try:
        app(with_default_command(sys.argv[1:] if arguments is None else arguments), prog_name="kimi-launch")
    except LaunchError as error:
        from kimi_launch.orchestrator.recipe import RecipeError

        typer.echo(f"kimi-launch: {error}", err=True)
        sys.exit(2 if isinstance(error, RecipeError) else 1)
