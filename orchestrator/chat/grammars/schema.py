"""This module reduces a caller's JSON schema to the keywords that constrain, with every reference resolved locally."""

import json
import re
from collections.abc import Callable, Iterator
from copy import copy
from itertools import count
from typing import Any
from urllib.parse import unquote

from kimi_launch.orchestrator.chat.conversation import Json
from kimi_launch.orchestrator.chat.grammars.formats import FORMATS
from kimi_launch.orchestrator.chat.grammars.lark import UnenforceableError, UnsupportedError

MAX_SUBSCHEMAS = 5000
MAX_VALUES = 5000  # in all `enum`s, `const`s and `required`s together, nested ones included
MAX_CHARS = 120_000  # of all names, values and patterns
MAX_PATTERN_CHARS = 2000
MAX_BRANCHES = 256  # of one union
MAX_PROPERTIES = 256  # of one object
MAX_REFERENCE_DEPTH = 32  # of unions and references with no object or array between them
MAX_COUNT = 1_000_000  # the largest length or number of items
MAX_BOUND = 10**15  # llguidance finds no pattern for much larger numbers

Node = dict[str, Any]

_MAX_VISITS = 1000
_DEFINITIONS = "#/$defs/"
_CLOSED_PARTS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]", re.DOTALL)  # of a pattern: its escapes and character classes
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_COMBINATIONS = ("allOf", "anyOf", "oneOf")
_NESTING = (*_COMBINATIONS, "prefixItems", "items", "additionalItems", "additionalProperties")
_MEMBERS = ("properties", "patternProperties")
_TYPES = {"string", "number", "integer", "boolean", "null", "object", "array"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_PLAIN = {"type", "enum", "const", "required", "multipleOf"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
# No grammar enforces these. Each comes with the types that its value may have.
_UNENFORCEABLE: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("not", "if", "contains", "propertyNames"), (dict, bool)),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), (dict, bool)),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), dict),
    "uniqueItems": bool,
    "$dynamicRef": str,
    "$recursiveRef": str,
}
_VACUOUS: list[tuple[str, Any]] = [("uniqueItems", False), ("propertyNames", {"type": "string"})]


class Schema:
    """A `Schema` is a JSON schema that has been checked and reduced. Making one may raise `UnsupportedError`.

    Keywords that do not constrain are dropped as annotations, llguidance's own options among them.
    Unless it is strict, so are those that no grammar enforces, and `oneOf` is read as `anyOf`.
    """

    def __init__(self, document: Json, *, strict: bool = True) -> None:
        self.strict = strict
        self._document = document
        self._nodes = self._values = self._chars = 0
        self._pointers: list[str] = []  # by definition number
        self._numbers: dict[str, int] = {}
        self._definitions: list[Node | bool] = []
        self._heights: dict[str, int] = {}
        self.root = self._reduce(document)
        while len(self._definitions) < len(self._pointers):
            self._definitions.append(self._reduce(self._look_up(self._pointers[len(self._definitions)])))
        for number in range(len(self._definitions)):
            self._height({"$ref": f"{_DEFINITIONS}{number}"}, 0)

    def standalone(self, *parts: Node | bool) -> Node:
        """Returns a schema for what satisfies all of `parts`, with the definitions that they need."""
        needed: Node = {}
        pending = list(parts)
        while pending:
            if isinstance(node := pending.pop(), dict):
                pending += _children(node)
                if "$ref" in node and (name := node["$ref"].removeprefix(_DEFINITIONS)) not in needed:
                    needed[name] = self._target(node)
                    pending.append(needed[name])
        return {"allOf": list(parts), "$defs": needed}

    def subschemas(self) -> list[Node]:
        """Lists each subschema that the root leads to, once, and after one that leads to it."""
        found: dict[int, Node] = {}
        pending = [self.root]
        while pending:
            if isinstance(node := pending.pop(), dict) and id(node) not in found:
                found[id(node)] = node
                pending += reversed([*_children(node), *([self._target(node)] if "$ref" in node else [])])
        return list(found.values())

    def rewritten(self, rewrite: Callable[[Node | bool], Node | bool]) -> "Schema":
        """Returns a copy in which `rewrite` has been applied to the root and to each definition."""
        schema = copy(self)
        schema.root, schema._definitions = rewrite(self.root), list(map(rewrite, self._definitions))
        return schema

    def cases(self, node: Node | bool) -> list[list[Node]]:
        """A value satisfies `node` if it satisfies every member of some case, their unions and references aside."""
        return [list(case.values()) for case in self._cases(node, count())]

    def _cases(self, node: Node | bool, visits: Iterator[int]) -> list[dict[int, Node]]:
        """Keys each case by its members' identities, since references can lead to one member many times."""
        if next(visits) > _MAX_VISITS:
            raise UnenforceableError(f"one value's unions and references unfold to more than {_MAX_VISITS:,} parts")
        if isinstance(node, bool):
            return [{}] if node else []
        parts = [*node.get("allOf", []), *([self._target(node)] if "$ref" in node else [])]
        cases = [{id(node): node}]
        for union in [*([part] for part in parts), *(node[key] for key in ("anyOf", "oneOf") if key in node)]:
            factor = [case for branch in union for case in self._cases(branch, visits)]
            if len(cases) * len(factor) > MAX_BRANCHES:
                raise UnenforceableError(f"its unions multiply to more than {MAX_BRANCHES} cases")
            cases = [case | more for case in cases for more in factor]
        return cases

    def _target(self, node: Node) -> Node | bool:
        return self._definitions[int(node["$ref"].removeprefix(_DEFINITIONS))]

    def _reduce(self, given: Any) -> Node | bool:
        self._nodes += 1
        if self._nodes > MAX_SUBSCHEMAS:
            raise UnsupportedError(f"it has more than {MAX_SUBSCHEMAS:,} subschemas")
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise UnsupportedError("each subschema must be an object or a boolean")
        node: Node = {}
        for key, value in given.items():
            if key in (*_COMBINATIONS, "prefixItems") or (key == "items" and isinstance(value, list)):
                node[key] = self._reduce_all(key, value)
            elif key in ("items", "additionalItems", "additionalProperties"):
                node[key] = self._reduce(value)
            elif key in _MEMBERS:
                node[key] = self._reduce_members(key, value)
            elif key == "$ref":
                node |= self._reference(_typed(key, value, str))
            elif key == "pattern":
                node[key] = self._pattern(_typed(key, value, str))
            elif key == "format" and isinstance(value, str) and value in FORMATS:
                node[key] = value
            elif key in _COUNTS:
                node |= _count(key, value)
            elif key in _BOUNDS and type(value) in (int, float) and abs(value) > MAX_BOUND:
                node |= self._tightened(key, given)
            elif key in _PLAIN or key in _BOUNDS:
                node[key] = self._value(key, value)
            elif key in _UNENFORCEABLE and (key, value) not in _VACUOUS:
                _typed(key, value, _UNENFORCEABLE[key])
                self._skip(f"the keyword `{key}` cannot be enforced")
        # The two unions mean the same if the branches exclude one another, as a discriminator's do.
        if "oneOf" in node and ("discriminator" in given or not self.strict):
            if "anyOf" in node:
                node["allOf"] = [*node.get("allOf", []), {"anyOf": node["anyOf"]}]
            node["anyOf"] = node.pop("oneOf")
        return node

    def _skip(self, reason: str) -> None:
        if self.strict:
            raise UnenforceableError(reason)

    def _tightened(self, key: str, given: Node) -> Node:
        """Narrows a huge bound, such as a 64-bit integer's. Whatever is within the result is within the given one."""
        for other in _BOUNDS.intersection(given):
            bound, is_upper = given[other], other in ("maximum", "exclusiveMaximum")
            if type(bound) in (int, float) and (-bound if is_upper else bound) > MAX_BOUND:
                self._skip(f"`{other}` allows no number within {MAX_BOUND:,} of 0")
                return {}
        return {key: MAX_BOUND if given[key] > 0 else -MAX_BOUND}

    def _reduce_all(self, key: str, given: Any) -> list[Node | bool]:
        if not 0 < len(_typed(key, given, list)) <= MAX_BRANCHES:
            raise UnsupportedError(f"`{key}` must have 1 to {MAX_BRANCHES} members")
        return [self._reduce(each) for each in given]

    def _reduce_members(self, key: str, given: Any) -> Node:
        if len(_typed(key, given, dict)) > MAX_PROPERTIES:
            raise UnsupportedError(f"an object has more than {MAX_PROPERTIES} properties")
        name_of = self._text if key == "properties" else self._pattern
        return {name_of(name): self._reduce(each) for name, each in given.items()}

    def _text(self, text: str) -> str:
        self._chars += len(text)
        if self._chars > MAX_CHARS:
            raise UnsupportedError(f"its names, values and patterns have more than {MAX_CHARS:,} characters")
        if _SURROGATE.search(text):
            raise UnsupportedError("it holds half of a surrogate pair")
        return text

    def _pattern(self, pattern: str) -> str:
        if len(pattern) > MAX_PATTERN_CHARS:
            raise UnsupportedError(f"a pattern has more than {MAX_PATTERN_CHARS:,} characters")
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
            raise UnsupportedError("a pattern ends inside an escape")
        if "[" in _CLOSED_PARTS.sub("", pattern):
            raise UnsupportedError("a pattern ends inside a character class")
        return self._text(pattern)

    def _value(self, key: str, value: Any) -> Any:
        if key in ("enum", "required"):
            _typed(key, value, list)
        pending = [value]
        while pending:
            if isinstance(each := pending.pop(), str):
                self._text(each)
            elif isinstance(each, dict | list):
                self._values += len(each)
                if self._values > MAX_VALUES:
                    raise UnsupportedError(f"it lists more than {MAX_VALUES:,} values")
                pending += [*each, *each.values()] if isinstance(each, dict) else each
        if key == "enum" and len([each for each in value if isinstance(each, dict | list)]) > MAX_BRANCHES:
            raise UnsupportedError(f"an `enum` lists more than {MAX_BRANCHES} objects and arrays")
        if key in ("type", "required"):
            for name in value if isinstance(value, list) else [value]:
                if _typed(key, name, str) not in _TYPES and key == "type":
                    raise UnsupportedError(f"{name!r:.80} is not a type")
        # Draft 4 has booleans for the exclusive bounds.
        if (key in _BOUNDS or key == "multipleOf") and not (key.startswith("exclusive") and isinstance(value, bool)):
            if type(value) not in (int, float):
                raise UnsupportedError(f"`{key}` holds a value of the wrong type")
            if key == "multipleOf" and value <= 0:
                raise UnsupportedError("`multipleOf` must be more than 0")
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise UnsupportedError(f"`{key}` holds a number that JSON cannot") from None
        return value

    def _reference(self, pointer: str) -> Node:
        if pointer != "#" and not pointer.startswith("#/"):
            self._skip(f"a `$ref` must point into this schema, as `#/$defs/Name` does, not {pointer!r:.80}")
            return {}
        if pointer not in self._numbers:
            self._numbers[self._text(pointer)] = len(self._pointers)
            self._pointers.append(pointer)
        return {"$ref": f"{_DEFINITIONS}{self._numbers[pointer]}"}

    def _look_up(self, pointer: str) -> Any:
        found: Any = self._document
        for step in unquote(pointer).split("/")[1:]:
            try:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
            except (LookupError, TypeError, ValueError):
                raise UnsupportedError(f"the `$ref` {pointer!r:.80} points to nothing") from None
        return found

    def _height(self, node: Node | bool, depth: int) -> int:
        """Refuses a definition that is made of itself, which llguidance takes and then finds no token for."""
        if isinstance(node, bool):
            return 0
        below = [part for key in _COMBINATIONS for part in node.get(key, [])]
        height = 0
        if depth <= MAX_REFERENCE_DEPTH:
            height = max((1 + self._height(part, depth + 1) for part in below), default=0)
            if reference := node.get("$ref"):
                if reference not in self._heights:
                    self._heights[reference] = 1 + self._height(self._target(node), depth + 1)
                height = max(height, self._heights[reference])
        if depth + height > MAX_REFERENCE_DEPTH:
            raise UnsupportedError(f"its references and unions are circular, or over {MAX_REFERENCE_DEPTH} deep")
        return height


def with_children(node: Node, rewrite: Callable[[Node | bool], Node | bool]) -> Node:
    """Returns a copy of `node` in which `rewrite` has been applied to each subschema that is directly in it."""
    result = dict(node)
    for key, value in node.items():
        if key in _NESTING:
            result[key] = list(map(rewrite, value)) if isinstance(value, list) else rewrite(value)
        elif key in _MEMBERS:
            result[key] = {name: rewrite(member) for name, member in value.items()}
    return result


def _children(node: Node) -> Iterator[Node | bool]:
    for key in _NESTING:
        if key in node:
            yield from node[key] if isinstance(node[key], list) else [node[key]]
    for key in _MEMBERS:
        yield from node.get(key, {}).values()


def _typed(key: str, value: Any, kind: type | tuple[type, ...]) -> Any:
    if not isinstance(value, kind):
        raise UnsupportedError(f"`{key}` holds a value of the wrong type")
    return value


def _count(key: str, value: Any) -> Node:
    if type(value) not in (int, float) or not value >= 0 or value % 1:
        raise UnsupportedError(f"`{key}` must be a whole number, 0 or more")
    if value > MAX_COUNT and key.startswith("min"):
        raise UnsupportedError(f"`{key}` must be at most {MAX_COUNT:,}")
    return {key: int(min(value, MAX_COUNT))}
