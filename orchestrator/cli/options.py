"""This module defines the arguments that several commands share."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

if TYPE_CHECKING:
    from kimi_launch.orchestrator.recipe import Recipe

RecipeArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe such as demo or tep16_b200.")
]
ModelOption = Annotated[
    str | None, typer.Option("--model", metavar="MODEL", help="A folder, a hub id or a bundled model.")
]
GpuOption = Annotated[str | None, typer.Option("--gpu", metavar="GPU", help="Such as b200, gb300 or cpu.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=YAML", help="Change one dotted key of the recipe. May be repeated."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def recipe_from(source: str, model: str | None, gpu: str | None, overrides: list[str] | None) -> "Recipe":
    from kimi_launch.orchestrator.recipe import given, read_recipe

    return read_recipe(source, overrides or (), values=given({"model": model, "cluster.gpu": gpu}))


class CommandWithRecipe(TyperCommand):
    """This command refuses a stray word with advice, since it is most often a setting without its `--set` or `=`."""

    advice = "To change the recipe, write --set KEY=VALUE."

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_extra_args = True
        if strays := super().parse_args(ctx, args):
            ctx.fail(f"Did not expect {strays[0]!r}. {self.advice}")
        return []


class CommandWithClient(CommandWithRecipe):
    """This command takes `-- COMMAND...` and leaves it in `context.obj`. A stray word before `--` stays an error."""

    advice = f"{CommandWithRecipe.advice} A client's command goes after `--`."

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" not in args:
            return super().parse_args(ctx, args)
        split = args.index("--")
        ctx.obj = args[split + 1 :]
        if not ctx.obj:
            ctx.fail("Give a command after `--`.")
        return super().parse_args(ctx, args[:split])

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]
