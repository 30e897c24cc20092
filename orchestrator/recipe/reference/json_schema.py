"""This module writes a JSON Schema of recipes as people write them.

pydantic's own would describe the values only once they are read.
"""

import json
import re
from collections.abc import Iterable
from typing import Any, get_args, get_origin

from pydantic import ByteSize

from kimi_launch.orchestrator.recipe.document import KeyPath
from kimi_launch.orchestrator.recipe.fields import Placeholder, Spelling, comma_separated
from kimi_launch.orchestrator.recipe.reference.keys import Key, Kind, keys_of
from kimi_launch.orchestrator.recipe.tensorrt_llm import IGNORED, LACKING, RENAMED

Schema = dict[str, Any]

_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "max_length": "maxLength"}


def _in_any_case(words: Iterable[str]) -> str:
    """Returns a pattern that matches these words in any case. JSON Schema's patterns have no flag for that."""
    return "^(" + re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", "|".join(words).lower()) + ")$"


# A pattern binds only strings, and a bound only numbers.
_SCALARS: dict[type, Schema] = {
    bool: {"type": ["boolean", "string"], "pattern": _in_any_case(["true", "false", "yes", "no", "on", "off"])},
    int: {"type": ["integer", "string"], "pattern": r"^(\d[\d_]*|[1-9]\d{0,2}([, ]\d{3})+)$"},
    float: {"type": ["number", "string"], "pattern": r"^(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$"},
    ByteSize: {"type": ["number", "string"], "pattern": r"^[\d.,_ ]*\d *([kKmMgGtT][iI]?|[pPeE][iI]?(?=[bB]))?[bB]?$"},
    str: {"type": ["string", "number", "boolean"]},  # the reader takes any scalar as text
}


def json_schema() -> str:
    header = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$comment": "Written by `make docs` from orchestrator/recipe/schema.py.",
        "title": "kimi-launch recipe",
    }
    return json.dumps(header | _section(keys_of(), ()), indent=1) + "\n"


def _section(keys: list[Key], path: KeyPath) -> Schema:
    foreign = {name: f"TensorRT-LLM's name for `{'.'.join(ours)}`." for name, ours in RENAMED.items()}
    foreign |= {name: f"TensorRT-LLM's. Refused if it asks for {feature.name}." for name, feature in LACKING.items()}
    ignored = "|".join(sorted(name[-1] for name in IGNORED if name[:-1] == path))
    schema: Schema = {
        "type": ["object"],
        "properties": {key.path[-1]: _key(key) for key in keys}
        | {name[-1]: {"description": text} for name, text in sorted(foreign.items()) if name[:-1] == path},
        "additionalProperties": False,
    }
    if ignored:  # as a pattern, so that editors do not suggest them
        schema["patternProperties"] = {f"^({ignored})$": {"description": "TensorRT-LLM's. Ignored, with a warning."}}
    if required := [key.path[-1] for key in keys if key.field.is_required()]:
        schema |= {"if": {"minProperties": 1}, "then": {"required": required}}  # an empty section is an absent one
    return schema


def _key(key: Key) -> Schema:
    about: Schema = {"description": re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", key.description)}
    if isinstance(key.field.default, int | float | str):
        about["default"] = key.field.default
    schema = _section(key.children(), key.path) if key.kind.is_section else _value(key.kind)
    schema["type"] = [*schema["type"], "null"]  # a key left empty has its default
    others = [*key.kind.choices, *(rule.number for rule in key.kind.rules if isinstance(rule, Placeholder))]
    return about | ({"anyOf": [{"enum": others}, schema]} if others else schema)


def _value(kind: Kind) -> Schema:
    if kind.choices:
        aliases = [alias for rule in kind.rules if isinstance(rule, Spelling) for alias in rule.aliases]
        return {"type": ["string"], "pattern": _in_any_case([*kind.choices, *aliases])}
    if get_origin(kind.base) is list:
        as_text = {"type": ["array", "string", "integer"], "pattern": r"^[-\d, ]*$"}
        forms: Schema = as_text if comma_separated in kind.rules else {"type": ["array"]}
        return forms | {"items": _value(Kind.of(get_args(kind.base)[0]))}
    if kind.base == dict[str, Any]:  # A side of `disaggregation` has the recipe's own keys.
        return {"type": ["object"], "allOf": [{"anyOf": [{"type": "null"}, {"$ref": "#"}]}]}
    if get_origin(kind.base) is dict:
        return {"type": ["object"], "additionalProperties": _value(Kind.of(get_args(kind.base)[1]))}
    bounds = {word: getattr(rule, name) for rule in kind.rules for name, word in _BOUNDS.items() if hasattr(rule, name)}
    return _SCALARS[kind.base] | bounds
