"""This module puts the schema's errors in a recipe author's terms: the key, the value, and what would do."""

import reprlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel
from pydantic_core import ErrorDetails

from kimi_launch.orchestrator.recipe.document import KeyPath
from kimi_launch.orchestrator.recipe.hints import hint_for
from kimi_launch.orchestrator.recipe.schema import DRAFTERS, Recipe, drafter_name
from kimi_launch.orchestrator.recipe.sides import SIDES, is_shared
from kimi_launch.orchestrator.recipe.tensorrt_llm import IGNORED, LACKING

_SIZE = "a size in bytes or with a unit, such as 32GiB"
_EXPECTED = {
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "int_from_float": "a whole number",
    "float_parsing": "a number",
    "float_type": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "text",
    "model_type": "a section of keys and values",
    "list_type": "a list",
    "dict_type": "a section of keys and values",
    "byte_size": _SIZE,
    "byte_size_unit": _SIZE,
}


def known_keys(section: type[BaseModel] = Recipe, path: KeyPath = ()) -> Iterator[KeyPath]:
    for name, field in section.model_fields.items():
        yield (*path, name)
        for kind in (field.annotation, *get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                yield from known_keys(kind, (*path, name))


@cache
def _our_keys() -> tuple[KeyPath, ...]:
    return tuple(known_keys())


def unknown_keys(tree: Mapping[Any, Any], path: KeyPath = ()) -> Iterator[KeyPath]:
    """Yields the keys that are neither ours nor TensorRT-LLM's."""
    if path == ("speculative_config",) and drafter_name(tree.get("decoding_type", "SA")) not in DRAFTERS:
        return  # another drafter has keys of its own, and is refused as a whole
    if _is_in_a_side(path):
        yield from ((*path, *key) for key in unknown_keys(tree))
        return
    ours = _our_keys()
    for name, value in tree.items():
        key = (*path, str(name))
        if key not in ours and key not in IGNORED and key not in LACKING:
            yield key
        elif isinstance(value, Mapping) and (_is_in_a_side(key) or any(known[:-1] == key for known in ours)):
            yield from unknown_keys(value, key)


def _is_in_a_side(path: KeyPath) -> bool:
    return len(path) > 1 and path[0] == "disaggregation" and path[1] in SIDES


def unknown_key_complaint(path: KeyPath) -> str:
    inner = path[2:] if _is_in_a_side(path) else path
    if tuple(".".join(inner).split(".")) in _our_keys():
        section, _, name = path[-1].partition(".")
        return f"{path[-1]} is dotted, as only --set takes it; write `{section}:` with `{name}:` indented below"
    nearest, remark, _ = hint_for(inner, _our_keys())
    if nearest and path[0] == "disaggregation" and not is_shared(nearest):
        sides = path[1:2] if _is_in_a_side(path) else SIDES
        nearest = " or ".join(f"disaggregation.{side}.{nearest}" for side in sides)
    unknown = f"unknown key {'.'.join(path)[:80]}"
    if nearest:
        return f"{unknown}; did you mean {nearest}? {remark}".rstrip()
    return f"{unknown}; remove it" + (f": {remark}" if remark else "")


def advice_to_convert(unknown: Sequence[KeyPath]) -> list[str]:
    """Returns a line about `convert` if the unknown keys are another engine's, or those of an srt-slurm file."""
    if any(path == ("resources",) or hint_for(path, _our_keys()).is_foreign for path in unknown):
        return ["`kimi-launch convert FILE` makes a recipe from a file of vLLM's, SGLang's or srt-slurm's"]
    return []


def complaint(error: ErrorDetails) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] == "missing":
        return f"{key} is required"
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] in _EXPECTED:
        message = f"Input should be {_EXPECTED[error['type']]}"
    return f"{key} is {reprlib.repr(error['input'])}; {message.replace('Input should', 'it must', 1)}"
