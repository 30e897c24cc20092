"""This module implements `kimi-launch convert`."""

from enum import StrEnum
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kimi_launch.orchestrator.cli.options import GpuOption, ModelOption, SetOption

_OWN_OPTIONS = ("--gpu", "--model", "--set", "--engine")


class EngineName(StrEnum):
    """These are the engines whose options can be converted."""

    vllm = "vllm"
    sglang = "sglang"


class CommandWithForeignWords(TyperCommand):
    """This command takes every word but its own options as an argument, so that a command line needs no quotes."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own: list[str] = []
        foreign: list[str] = []
        for index, word in enumerate(args):
            if word == "--":
                foreign += args[index + 1 :]
                break
            is_value = bool(own) and own[-1] in _OWN_OPTIONS
            is_own = is_value or word in ("-h", "--help") or word.partition("=")[0] in _OWN_OPTIONS
            (own if is_own else foreign).append(word)
        if own and own[-1] in _OWN_OPTIONS:
            ctx.fail(f"Give a value after {own[-1]}.")
        return super().parse_args(ctx, [*own, "--", *foreign])


def convert(
    words: Annotated[
        list[str],
        typer.Argument(metavar="FILE_OR_COMMAND_LINE", help="Scripts or YAML files, a command line, or - for stdin."),
    ],
    model: ModelOption = None,
    gpu: GpuOption = None,
    overrides: SetOption = None,
    engine: Annotated[
        EngineName | None, typer.Option(help="Whose options they are, where neither a command nor their names say.")
    ] = None,
) -> None:
    """Print the recipe for vLLM's or SGLang's options.

    It also reads srt-slurm files. What has no equivalent is listed on stderr, with preflight's verdict. A command line
    is only read, and never run.
    """
    from kimi_launch.orchestrator.convert import conversion

    result = conversion.convert(words, overrides or (), model=model, gpu=gpu, engine=engine.value if engine else None)
    typer.echo(result.text, nl=False)
    for line in [*result.notes, *conversion.verdict_on(result.recipe)]:
        typer.echo(line, err=True)
