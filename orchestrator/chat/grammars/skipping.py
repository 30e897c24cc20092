"""This module finds the keywords of a schema that llguidance cannot enforce, so that only they are skipped.

Much depends on a keyword's company, and llguidance does not say where it failed. So the search asks it about trial
schemas. Every trial allows all that the whole schema does, so one that is unsatisfiable proves that the whole is.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple, TypeVar

from kimi_launch.orchestrator.chat.grammars.engine import CompileBudget, check_schema
from kimi_launch.orchestrator.chat.grammars.lark import UnenforceableError, UnsupportedError
from kimi_launch.orchestrator.chat.grammars.raw_strings import listed_values
from kimi_launch.orchestrator.chat.grammars.schema import Node, Schema, with_children

T = TypeVar("T")

# Of two keywords that cannot be enforced together, the one in the later row is skipped.
_KEPT_FIRST = (
    ("anyOf", "$ref"),
    ("type", "enum", "const"),
    ("patternProperties",),
    ("format",),
    ("minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    ("pattern", "multipleOf", "minProperties", "maxProperties"),
)
_RANKS = {key: rank for rank, keys in enumerate(_KEPT_FIRST) for key in keys}


class _Keyword(NamedTuple):
    """This is one use of a keyword. Each member of `patternProperties` is a use of its own."""

    node: int  # the identity of its subschema
    key: str
    pattern: str | None = None


def compile_skipping(schema: Schema, compile_: Callable[[Schema], T], budget: CompileBudget) -> T:
    """Compiles as much of `schema` as can be enforced, or all of a strict one. Raises `UnsupportedError`."""
    try:
        return compile_(schema)
    except UnenforceableError:
        if schema.strict:
            raise

    def without(keywords: Collection[_Keyword]) -> T:
        budget.check()
        return compile_(schema.rewritten(lambda node: _without(node, keywords)))

    keywords = _skippable(schema)
    refused = _refused_patterns(keywords, budget)
    suspects = [keyword for keyword in keywords if keyword.pattern not in refused]
    skipped = set(keywords)
    if refused:  # These are the usual cause.
        with suppress(UnenforceableError):
            return without(skipped.difference(suspects))
    # Keywords are put back a group at a time, and a group that fails is halved.
    compiled, groups = without(skipped), [suspects]
    while groups:
        group = groups.pop()
        try:
            compiled = without(skipped.difference(group))
            skipped.difference_update(group)
        except UnenforceableError:
            if half := len(group) // 2:
                groups += [group[half:], group[:half]]
    return compiled


def _skippable(schema: Schema) -> list[_Keyword]:
    """Lists a union or reference before what it leads to, so that it is not blamed for a keyword in there."""
    keywords: list[_Keyword] = []
    for node in schema.subschemas():
        for key in node:
            if key == "patternProperties":
                keywords += [_Keyword(id(node), key, pattern) for pattern in node[key]]
            elif key in _RANKS and not _always_enforced(node, key):
                keywords.append(_Keyword(id(node), key, node[key] if key == "pattern" else None))
    return sorted(keywords, key=lambda keyword: _RANKS[keyword.key])


def _always_enforced(node: Node, key: str) -> bool:
    if key == "type":
        return "$ref" not in node  # llguidance takes nothing beside a recursive reference.
    if key in ("enum", "const"):  # K3's arguments cannot be listed as a whole.
        return not any(isinstance(value, dict) for values in listed_values(node) for value in values)
    return False


def _refused_patterns(keywords: list[_Keyword], budget: CompileBudget) -> set[str]:
    refused = set()
    for pattern in {keyword.pattern for keyword in keywords if keyword.pattern is not None}:
        budget.check()
        try:
            check_schema({"type": "string", "pattern": pattern})
        except UnenforceableError:
            refused.add(pattern)
        except UnsupportedError:
            pass  # The whole schema decides whether a malformed or empty pattern matters.
    return refused


def _without(node: Node | bool, skipped: Collection[_Keyword]) -> Node | bool:
    if isinstance(node, bool):
        return node
    kept = with_children(node, lambda child: _without(child, skipped))
    for key, value in node.items():
        if _Keyword(id(node), key, value if key == "pattern" else None) in skipped:
            del kept[key]
    patterns = kept.pop("patternProperties", {})
    lost = [patterns.pop(each) for each in list(patterns) if _Keyword(id(node), "patternProperties", each) in skipped]
    if patterns:
        kept["patternProperties"] = patterns
    if lost and "additionalProperties" in kept:
        # The names that a skipped pattern matched now count as additional, and must still be allowed their values.
        kept["additionalProperties"] = {"anyOf": [kept["additionalProperties"], *lost]}
    return kept
