"""What is public and needs no server. Run as a module, it records that in the folder given."""

import argparse
import dataclasses
import inspect
import json
import re
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import typer

import kimi_launch
from tests.release.facts import fields, kimi_launch_command, save

ROOT = Path(__file__).parents[2]
CHECKS = {
    "accepted": "tep16_dcp16_dspark_b200 --set kv_cache_config.host_cache_size=8GiB --set print_iter_log=true",
    "refused": "dep16_gb300 --set kv_cache_config.dtype=fp8",
    "small ranks": "mini --set cluster.host_memory=1MiB",
    "small nodes": "mini --gpu h100 --set cluster.host_memory=1MiB",
    "indivisible": "mini --set tensor_parallel_size=7",
    "unsupported": "mini --set max_beam_width=2",
    "no tuning": "mini --set kernels.tuning=./absent.json",
    "no model": "mini --model ./absent",
}


def command_group():
    """What `python -m kimi_launch` would hand its arguments to."""
    with patch.object(typer.Typer, "__call__", autospec=True) as call:
        kimi_launch_command("--help")
    return typer.main.get_command(call.call_args.args[0])


def commands():
    group, facts = command_group(), {}
    for name, command in {"kimi-launch": group, **group.commands}.items():
        required = [each for each in command.params if each.required]
        facts[name] = f"a command with {len(required)} required"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for parameter in command.params:
            takes = "nothing" if getattr(parameter, "is_flag", False) else "a value"
            about = f"takes {takes}{', repeated' if parameter.multiple else ''}; default {parameter.default}"
            spellings = [f"argument {arguments.index(parameter)}"] if parameter in arguments else parameter.opts
            for spelling in spellings:
                facts[f"{name} {spelling}"] = about
                if parameter.envvar:
                    facts[f"{name} {spelling} from ${parameter.envvar}"] = "read"
    for line in ("-h", "--help", "--version", "help check", "check mini", "check no_such_recipe", "check"):
        facts[f"`{line}`"] = f"exits {kimi_launch_command(*line.split())[0]}"
    facts["`mini --help`"] = re.search(r"kimi-launch \w+", kimi_launch_command("mini", "--help")[1])[0]
    return facts | {f"slurm/{file.name}": "shipped" for file in (ROOT / "slurm").glob("*.sbatch")}


def gpu_benchmark_flags():
    stop = patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse, suppress(SystemExit):
        runpy.run_module("benchmarks.gpu", run_name="__main__")
    facts = {}
    for action in parse.call_args.args[0]._actions:
        for flag in action.option_strings:
            facts[flag] = f"takes {action.nargs}" + ("" if action.choices else f"; default {action.default}")
            facts |= {f"{flag} {choice}": "permitted" for choice in action.choices or ()}
    return facts


def _keys(section, prefix=""):
    for name, key in section.get("properties", {}).items():
        yield prefix + name, key
        yield from _keys(key, f"{prefix}{name}.")
    for pattern, key in section.get("patternProperties", {}).items():
        yield from ((prefix + name, key) for name in _alternatives(pattern))


def _alternatives(pattern):
    """The words of a pattern such as `^([oO][nN]|[oO][fF][fF])$`, or none if it is of another kind."""
    words = re.fullmatch(r"\^\(([\w|-]+)\)\$", re.sub(r"\[([a-z])[A-Z]\]", r"\1", pattern))
    return words[1].split("|") if words else []


def _schema_keys():
    return dict(_keys(json.loads((ROOT / "recipes" / "recipe.schema.json").read_text())))


def recipe_keys():
    """From the JSON Schema, which a test of the docs keeps equal to the code."""
    ours = {name: key for name, key in _schema_keys().items() if not key["description"].startswith("TensorRT-LLM's")}
    return {name: f"default {json.dumps(key.get('default'))}" for name, key in ours.items()}


def _values(key):
    if key["description"].startswith("TensorRT-LLM's. Ignored"):
        return [1]
    if key["description"].startswith("TensorRT-LLM's. Refused"):
        return [None, 1, 0, -1, "auto", "main", "hf", "trtllm", "decode", "float32"]
    values = [None]
    for form in key.get("anyOf", [key]):
        values += form.get("enum", [])
        values += [form[bound] for bound in ("minimum", "maximum") if bound in form]
        values += [True, False] if "true" in (words := _alternatives(form.get("pattern", ""))) else words
    return values


def _check(pairs, model):
    drafting = {"decoding_type": "SA", "max_draft_len": 2}
    recipe = {"cluster": {"gpu": "cpu"}, "max_seq_len": 256, "speculative_config": drafting}
    try:
        return kimi_launch.check(recipe, pairs, model=model)
    except kimi_launch.RecipeError:
        return None


def is_read(pair):
    return _check([pair], "./absent") is not None  # with no model, the check stops once the recipe is read


def is_accepted(pairs):
    return (report := _check(pairs, "mini-k3")) is not None and report.ok


def recipe_values():
    """The `--set` pairs that are read, and TensorRT-LLM's that are tolerated. Tests try each, so a range may widen."""
    facts = {}
    for name, key in _schema_keys().items():
        for pair in (f"{name}={json.dumps(value)}" for value in _values(key)):
            if key["description"].startswith("TensorRT-LLM's."):
                facts |= {pair: "tolerated"} if is_accepted([pair]) else {}
            elif is_read(pair):
                facts[pair] = "read"
    return facts


def shipped_recipes():
    reports = {file.stem: kimi_launch.check(file.stem) for file in (ROOT / "recipes").glob("*.yaml")}
    return {
        name: f"{each.model} as {each.layout} on {each.nodes} nodes of {each.gpu}, ok={each.ok}"
        for name, each in reports.items()
    }


def preflight_json():
    facts = {}
    for case, words in CHECKS.items():
        status, output = kimi_launch_command("check", *words.split(), "--json")
        report = json.loads(output)
        facts[f"check, {case}"] = f"exits {status}"
        for remedy in (remedy for problem in report["problems"] for remedy in problem["remedies"]):
            remedy["set"] = type(remedy["set"])()  # which keys help is advice, as is `fix`
        report["fix"] = report["fix"] and type(report["fix"])()
        facts |= {name: kind for name, kind in fields("check", report, ("code", "name")).items() if kind}
    status, output = kimi_launch_command("plan", "--gpu", "b200", "--gpus", 16, "--json")
    return facts | {"plan, fitting": f"exits {status}"} | fields("plan", json.loads(output), ("layout",))


def attributes(path, value):
    """The public attributes of a result, and of the results in it."""
    if isinstance(value, list | tuple):
        return {name: kind for each in value for name, kind in attributes(f"{path}[]", each).items()}
    if not dataclasses.is_dataclass(value):
        return {}
    facts = {}
    for name in (name for name in dir(value) if not name.startswith("_")):
        if callable(part := getattr(value, name)):
            facts |= parameters(f"{path}.{name}", part)
        else:
            facts |= {f"{path}.{name}": "a path" if isinstance(part, Path) else "an attribute"}
            facts |= attributes(f"{path}.{name}", part)
    return facts


def parameters(path, function):
    listed = inspect.signature(function).parameters.values()
    facts = {path: f"a function with {sum(each.default is each.empty for each in listed)} required"}
    for place, each in enumerate(listed):
        facts[f"{path}({each.name}=)"] = "required" if each.default is each.empty else f"default {each.default!r}"
        if each.kind is not each.KEYWORD_ONLY:
            facts[f"{path}(argument {place})"] = each.name
    return facts


def python_names():
    public, facts = {name: getattr(kimi_launch, name) for name in kimi_launch.__all__}, {}
    for name, value in public.items():
        if inspect.isclass(value):
            bases = (base for base, kind in (public | {"Exception": Exception}).items() if kind in value.__mro__)
            facts |= {f"{name} as {base}": "a class" for base in bases}
        else:
            facts |= parameters(name, value)
    for case in ("accepted", "refused"):
        recipe, *words = CHECKS[case].split()
        report = kimi_launch.check(recipe, words[1::2])
        facts |= {"check()": f"a Report: {isinstance(report, kimi_launch.Report)}"} | attributes("Report", report)
    return facts


TOPICS = (commands, gpu_benchmark_flags, recipe_keys, shipped_recipes, preflight_json, python_names)

if __name__ == "__main__":
    out = Path(sys.argv[1])
    for topic in (*TOPICS, recipe_values):
        save(out, topic.__name__, topic())
