"""This module writes the grammar of a K3 tool call's body.

The body has an `argument` element for each member, with strings raw and other values as JSON.
"""

from collections.abc import Iterator
from typing import Any

from kimi_launch.orchestrator.chat.grammars.engine import CompileBudget, check_schema
from kimi_launch.orchestrator.chat.grammars.lark import (
    Rules,
    UnenforceableError,
    UnsupportedError,
    either,
    literal,
    regex,
)
from kimi_launch.orchestrator.chat.grammars.raw_strings import listed_values, raw_string
from kimi_launch.orchestrator.chat.grammars.schema import MAX_PROPERTIES, Node, Schema
from kimi_launch.orchestrator.chat.k3.tags import Tags, tag_text

MAX_UNORDERED = 64  # a rule's state has a bit for each argument that has been given

_KINDS: dict[type, str] = {str: "string", int: "number", bool: "boolean", type(None): "null", dict: "object"}
_KINDS |= {list: "array", float: "number"}
_NOT_FOR_ARGUMENTS = ("patternProperties", "minProperties", "maxProperties", "enum", "const")
_ANY_KEY = regex('([^"&]|&amp;|&quot;)*')
_BEFORE_KEY = 'argument key="'


class ArgumentGrammar:
    """An argument grammar turns one tool's JSON schema into the rules for its call's body."""

    def __init__(self, rules: Rules, schema: Schema, tags: Tags, budget: CompileBudget) -> None:
        self._rules = rules
        self._schema = schema
        self._tags = tags
        self._budget = budget

    def body(self) -> str:
        # llguidance vouches here for the patterns, and that each `oneOf` means the same as `anyOf`.
        self._check(self._schema.root, {"type": "object"})
        cases = (case for case in self._paced(self._schema.cases(self._schema.root)) if "object" in _kinds(case))
        if not (options := [option for case in cases if (option := self._members(case))]):
            raise UnsupportedError("no arguments can satisfy it")
        return self._rules.rule(either(options))

    def _members(self, case: list[Node]) -> str | None:
        if found := [key for key in _NOT_FOR_ARGUMENTS if any(key in node for node in case)]:
            raise UnenforceableError(f"`{found[0]}` cannot be enforced on the arguments as a whole")
        required = dict.fromkeys(key for node in case for key in node.get("required", []))
        keys = list(dict.fromkeys(key for node in case for key in node.get("properties", {})) | required)
        if len(keys) > MAX_PROPERTIES:
            raise UnsupportedError(f"it has more than {MAX_PROPERTIES} parameters")
        elements = {}
        for key in keys:
            parts = [node.get("properties", {}).get(key, node.get("additionalProperties", True)) for node in case]
            if element := self._element(literal(_escaped(key)), parts):
                elements[key] = element
            elif key in required:
                return None
        other_key = f"({_ANY_KEY} & ~{either([literal(_escaped(key)) for key in keys])})" if keys else _ANY_KEY
        other = self._element(other_key, [node.get("additionalProperties", True) for node in case])
        others = self._rules.rule(f"{other}*") if other else ""
        if len(elements) > MAX_UNORDERED:
            return " ".join([*(f"{each}{'' if key in required else '?'}" for key, each in elements.items()), others])
        needed = [elements.pop(key) for key in required]
        return f"{others} {self._in_any_order(needed, list(elements.values()), others)}"

    def _in_any_order(self, needed: list[str], optional: list[str], between: str) -> str:
        """The prompt shows the parameters sorted, so a model has no reason to keep to the schema's order."""
        if not needed and not optional:
            return '""'
        name = self._rules.fresh_name()
        options = [
            f"{element} {between} {name}::set_bit({bit}) %if bit_clear({bit})"
            for bit, element in enumerate(needed + optional)
        ]
        done = f'"" %if is_ones([0:{len(needed)}])' if needed else '""'
        self._rules.stateful(name, [done, *options])
        return f"{name}::0x0"

    def _element(self, key: str, parts: list[Node | bool]) -> str | None:
        """Returns the rule for one argument, or None if no value satisfies all of `parts`."""
        cases = [(case, _kinds(case)) for case in self._paced(self._schema.cases({"allOf": parts}))]
        tags, options = self._tags, []
        for kind in dict.fromkeys(_KINDS.values()):
            fitting = [case for case, kinds in cases if kind in kinds]
            if not fitting or not self._possible([*parts, {"type": kind}]):
                continue
            if kind != "string":
                value = self._rules.json(self._schema.standalone(*parts, {"type": kind}))
            elif strings := [string for case in self._paced(fitting) if (string := raw_string(case))]:
                value = self._rules.terminal(either(strings))
            else:
                continue
            after_key = tag_text("argument", key="", type=kind).removeprefix(_BEFORE_KEY)
            head = self._rules.terminal(f"{literal(_BEFORE_KEY)} {key} {literal(after_key)}")
            options.append(f"{head} {tags.sep} {value}")
        if not options:
            return None
        return self._rules.rule(f"{tags.open} {self._rules.rule(either(options))} {tags.closing('argument')}")

    def _paced(self, cases: list[list[Node]]) -> Iterator[list[Node]]:
        self._budget.check()
        for case in cases:
            yield case
            self._budget.check()

    def _possible(self, parts: list[Node | bool]) -> bool:
        """A tag must not be offered if no value can follow it."""
        if all(part is True or (part and part.keys() <= {"type"}) for part in parts):
            return True
        try:
            self._check(*parts)
        except UnsupportedError as error:
            if str(error).startswith("Unsatisfiable"):
                return False
            raise
        return True

    def _check(self, *parts: Node | bool) -> None:
        self._budget.check()
        check_schema(self._schema.standalone(*parts))


def _escaped(key: str) -> str:
    return tag_text("argument", key=key)[len(_BEFORE_KEY) : -1]


def _kinds(case: list[Node]) -> set[str]:
    kinds = set(_KINDS.values())
    for node in case:
        if "type" in node:
            names: list[Any] = node["type"] if isinstance(node["type"], list) else [node["type"]]
            kinds &= {"number" if name == "integer" else name for name in names}
        for values in listed_values(node):
            kinds &= {_KINDS[type(value)] for value in values}
    return kinds
