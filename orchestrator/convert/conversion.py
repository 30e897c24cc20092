"""This module takes what a user gives to `kimi-launch convert` to a recipe's text, and to preflight's verdict on it."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from kimi_launch.orchestrator.convert.commands import servers_in
from kimi_launch.orchestrator.convert.deployment import recipe_of
from kimi_launch.orchestrator.convert.engines import engine_of, translate
from kimi_launch.orchestrator.convert.files import read_text, read_yaml
from kimi_launch.orchestrator.convert.notes import Notes, printable
from kimi_launch.orchestrator.convert.options import Options
from kimi_launch.orchestrator.convert.server import Server
from kimi_launch.orchestrator.convert.srt_slurm import SrtSlurmFile, is_srt_slurm
from kimi_launch.orchestrator.preflight import verdict
from kimi_launch.orchestrator.preflight.terminal import refusal
from kimi_launch.orchestrator.recipe import Recipe, RecipeError, given, read_recipe
from kimi_launch.orchestrator.recipe.complaints import unknown_keys
from kimi_launch.orchestrator.recipe.foreign_flags import ENGINE_NAMES, Engine, flag_named

# The first line that is not a comment tells YAML and JSON from shell.
_YAML_START = re.compile(r"""---\s|%YAML|\{\s*"|["']?[\w.-]+["']?[ \t]*:(\s|$)""")


class Conversion(NamedTuple):
    """This is a converted recipe, with its YAML and the lines that tell what changed or was left out."""

    recipe: Recipe
    text: str
    notes: list[str]


def convert(
    words: Sequence[str],
    overrides: Sequence[str] = (),
    *,
    model: str | None = None,
    gpu: str | None = None,
    engine: str | None = None,
) -> Conversion:
    """Converts files, a command line in one word, or a command line's words. Raises only `RecipeError`."""
    notes, chosen = Notes(), next((name for name in ENGINE_NAMES if name == engine), None)
    servers = [server for name, text in _texts(words) for server in _servers(name, text, notes, chosen)]
    for server in servers:
        server.keys |= given({"model": model})
    tree = recipe_of(servers, notes)
    try:
        recipe = read_recipe(tree, overrides, values=given({"cluster.gpu": gpu}))
    except RecipeError as error:
        raise RecipeError(f"these options give no valid recipe:\n{error}") from None
    has_keys = recipe.server.api_key_file or recipe.server.api_keys_file
    if recipe.server.host not in ("127.0.0.1", "localhost", "::1") and not has_keys:
        notes.remark("outside a Slurm job, this server.host needs server.api_key_file or server.api_keys_file")
    values = _with_units(recipe.model_dump(mode="json", exclude_unset=True))
    text = yaml.dump(values, Dumper=_Dumper, sort_keys=False, width=120)
    return Conversion(recipe, text, list(notes.lines()))


def verdict_on(recipe: Recipe) -> Iterator[str]:
    if recipe.cluster.gpu is None:
        yield "next: the input names no GPU, so pass --gpu to `convert` or to `check` for preflight's verdict"
        return
    report = verdict.check(recipe)
    if report.ok:
        yield f"ok: preflight accepts {report.layout} on {report.ranks} x {report.gpu}; `check` has the details"
        return
    yield f"preflight would refuse {report.layout} on {report.ranks} x {report.gpu}; `convert` takes --set too"
    yield from map(printable, refusal(report))


def _texts(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields each input's name and text."""
    if all(word == "-" or os.path.exists(os.path.expanduser(word)) for word in words):
        yield from ((word, read_text(word)) for word in words)
    elif len(words) == 1 and re.search(r"\s|^--", words[0]):
        yield "the command line", words[0]
    elif len(words) == 1 or all(word.endswith((".yaml", ".yml", ".sh")) for word in words):
        yield from ((word, read_text(word)) for word in words)  # This names the file that is missing.
    else:
        yield "the command line", shlex.join(words)


def _servers(name: str, text: str, notes: Notes, engine: Engine | None) -> list[Server]:
    text = re.sub(r"(?m)^[ \t]*```.*", "", text)  # a code fence that was copied along
    first = next((line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")), "")
    if not _YAML_START.match(text.lstrip() if first.startswith("{") else f"{first}\n"):
        if servers := servers_in(text, Path(name).parent, notes, engine):
            return servers
        raise RecipeError(
            f"{name[:200]} starts no server; expected `vllm serve`, `sglang serve`, their `python -m` forms, their "
            "YAML, or an srt-slurm file"
        )
    tree = read_yaml(text, name, notes)
    if is_srt_slurm(tree):
        return SrtSlurmFile(tree, notes).servers()
    if "services" in tree or "apiVersion" in tree:
        raise RecipeError(f"{name} is for Compose or Kubernetes; give the container's command line instead")
    # Both engines' `tensor_parallel_size` is also ours, so only a key that they lack marks a recipe.
    if not engine and not any(unknown_keys(tree)) and any(map(_is_only_ours, tree)):
        raise RecipeError(f"{name} is a recipe already, or a TensorRT-LLM file; give it to `kimi-launch check`")
    options = Options(engine or engine_of(tree), notes)
    options.read_mapping(tree)
    notes.remark(f"the file is read as {ENGINE_NAMES[options.engine]}'s options")
    return [translate(options)]


def _is_only_ours(key: str) -> bool:
    return key in Recipe.model_fields and key != "speculative_config" and flag_named(key) is None


def _with_units(values: dict[str, Any]) -> dict[str, Any]:
    """Writes the host tier's size as people do, where that is exact. The schema has made it a number of bytes."""
    cache = values.get("kv_cache_config", {})
    for unit, size in (("GB", 10**9), ("GiB", 2**30)):
        if isinstance(total := cache.get("host_cache_size"), int) and total and total % size == 0:
            cache["host_cache_size"] = f"{total // size}{unit}"
    return values


class _Dumper(yaml.SafeDumper):
    """This dumper writes sections as blocks, and a list of numbers on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, flow_style=all(isinstance(each, int) for each in sequence))

    def ignore_aliases(self, data: Any) -> bool:
        return True
