import json
import random
import re
from dataclasses import replace

import pytest
from jsonschema import Draft202012Validator

from kimi_launch.orchestrator.chat.conversation import Message, ToolCall
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.grammars import engine
from kimi_launch.orchestrator.chat.k3.grammar import k3_constraint
from kimi_launch.orchestrator.chat.k3.prompt import render_turn
from tests.support.grammars import MINI, Model, conversation, json_schema, members, tool

MODEL = Model(MINI)
STRING, INTEGER, ARRAY = {"type": "string"}, {"type": "integer"}, {"type": "array", "items": {"type": "integer"}}
OPTIONAL = members([], a=INTEGER, b=INTEGER)
AHEAD = "^(?!b)"
# A schema that can be enforced, keywords that cannot be with it, and values that between them meet and break both.
CASES = {
    "look-ahead": (
        STRING | {"format": "email"},
        {"pattern": "^(?![.])[a-z.]+@[a-z]+[.][a-z]{2,3}$"},
        ["a@b.org", "A@b.org", "a"],
    ),
    "back-reference": (STRING | {"maxLength": 2}, {"pattern": r"(a)\1"}, ["aa", "b", "aaa"]),
    "word boundary": (STRING | {"minLength": 1}, {"pattern": r"\ba"}, ["a", "ba", ""]),
    "format with length": ({"type": "string", "format": "hostname"}, {"minLength": 200}, ["a", "-"]),
    "not": (INTEGER | {"minimum": 1}, {"not": {"const": 2}}, [1, 2, 0]),
    "if": (INTEGER | {"maximum": 5}, {"if": {"minimum": 3}, "then": {"const": 4}}, [4, 3, 6]),
    "multipleOf": (INTEGER | {"minimum": 0}, {"multipleOf": 2**40}, [0, 1, -1]),
    "huge bounds": (INTEGER, {"minimum": 10**17, "maximum": 10**18}, [10**17, 1, "a"]),
    "uniqueItems": (ARRAY | {"maxItems": 2}, {"uniqueItems": True}, [[1, 2], [1, 1], [1, 2, 3], ["a"]]),
    "contains": (ARRAY, {"contains": {"const": 1}, "unevaluatedItems": False}, [[1], [2], ["a"]]),
    "propertyNames": (OPTIONAL, {"propertyNames": {"const": "a"}}, [{"a": 1}, {"b": 1}, {"a": ""}]),
    "dependent": (OPTIONAL, {"dependentRequired": {"a": ["b"]}}, [{"b": 1}, {"a": 1}, {"b": ""}]),
    "unevaluated": (OPTIONAL, {"unevaluatedProperties": False}, [{"a": 1}, {"c": 1}, {"b": ""}]),
    "minProperties": (OPTIONAL, {"minProperties": 1}, [{"a": 1}, {}, {"b": ""}]),
    "patternProperties": (
        {"type": "object", "patternProperties": {"^a": INTEGER}},
        {"patternProperties": {"^a": INTEGER, AHEAD: {"minimum": 2}}},
        [{"a": 2}, {"a": 1}, {"a": ""}],
    ),
    "overlapping patternProperties": (
        {"type": "object", "patternProperties": {"^a": INTEGER}},
        {"patternProperties": {"^a": INTEGER, "b$": {"minimum": 2}}},
        [{"ab": 2}, {"b": 1}, {"ab": ""}],
    ),
}
PLAIN = [
    (STRING | {"pattern": "^a+$", "maxLength": 2}, {}, ["a", "b", "aaa"]),
    (INTEGER | {"multipleOf": 3, "maximum": 6}, {}, [3, 4, 9]),
    ({"enum": ["x", 1, None]}, {}, ["x", None, "y"]),
]


def as_response(schema, strict=False):
    asked = conversation(response_format=json_schema(schema), reasoning_effort="none")
    constraint = k3_constraint(replace(asked, strict_schema=strict), MODEL.grammars)
    return lambda value: says(constraint, content=[json.dumps(value)])


def as_call(schema, strict=False):
    asked = conversation(tools=[tool("f", schema, strict=strict)], tool_choice="required", reasoning_effort="none")
    constraint = k3_constraint(asked, MODEL.grammars)
    return lambda value: says(constraint, tool_calls=[ToolCall(None, "f", value)])


def says(constraint, **message):
    tokens = MODEL.encode(render_turn(Message(role="assistant", **message), False))
    return all(map(MODEL.grammars.matcher(constraint).accept, tokens))


def valid(schema, value):
    return Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).is_valid(value)


either_way = pytest.mark.parametrize("held", [as_response, as_call])


@either_way
@pytest.mark.parametrize("case", CASES)
def test_only_the_keyword_is_skipped(held, case):
    kept, skipped, (*allowed, last) = CASES[case]
    schema = members(x=kept | skipped, n=INTEGER | {"maximum": 3})
    allows = held(schema)
    assert allows({"x": allowed[0], "n": 3})
    assert allows({"x": allowed[:2][-1], "n": 3})
    assert not allows({"x": last, "n": 3})
    assert not allows({"x": allowed[0], "n": 4})
    with pytest.raises(InvalidRequest, match="without `strict`") as caught:
        held(schema, strict=True)
    assert re.search(f"[`']{next(iter(skipped))}[`']", str(caught.value))


def drawn(generator, definitions, depth):
    """Returns a random schema, the same without what must be skipped, and values to try."""
    if not depth:
        names = [name for name in CASES if name != "format with length"]  # jsonschema cannot check host names alone.
        kept, skipped, values = generator.choice([*map(CASES.get, names), *PLAIN * 3])
        return kept | skipped, kept, values
    (a, kept_a, of_a), (b, kept_b, of_b) = (drawn(generator, definitions, generator.randrange(depth)) for _ in "ab")
    pairs = [(generator.choice(of_a), generator.choice(of_b)) for _ in range(5)] + [(of_a[0], of_b[0])]
    match generator.choice(["object", "tuple", "oneOf", "$ref"]):
        case "object":
            return members(a=a, b=b), members(a=kept_a, b=kept_b), [{"a": x, "b": y} for x, y in reversed(pairs)]
        case "tuple":
            whole, kept = ({"type": "array", "prefixItems": parts} for parts in ([a, b], [kept_a, kept_b]))
            return whole, kept, [list(pair) for pair in reversed(pairs)]
        case "oneOf":
            return {"oneOf": [a, b]}, {"anyOf": [kept_a, kept_b]}, of_a + of_b
    definitions[name := f"d{len(definitions)}"] = a
    return {"$ref": f"#/$defs/{name}"}, kept_a, of_a


@either_way
def test_random_schemas_allow_just_what_jsonschema_does_without_the_skipped_keywords(held):
    verdicts = set()
    for seed in range(40):
        definitions = {}
        whole, kept, values = drawn(random.Random(seed), definitions, 3)
        whole = members(x=whole) | {"$defs": definitions}
        allows = held(whole)
        for value in values:
            verdict = valid(whole, {"x": value}), allows({"x": value})
            assert verdict[1] == valid(kept, value), (seed, value)
            verdicts.add(verdict)
    assert verdicts == {(True, True), (False, True), (False, False)}


LIST = members([], n=INTEGER, next={"$ref": "#", "type": "object"})
TWO_LISTS = {
    "allOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}],
    "$defs": {name: members([], **{name: INTEGER}, next={"$ref": f"#/$defs/{name}"}) for name in "ab"},
}
UNIONS = {"allOf": [{"anyOf": [{"required": [f"{key}{n}"]} for key in "abcd"]} for n in range(9)]}


@either_way
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (members(x={"$ref": "other.json", "type": "integer"}), [{"x": 1}], [{"x": ""}]),
        (members(x=INTEGER) | {"$ref": "other.json"}, [{"x": 1, "y": 1}], [{"x": ""}]),
        (members(x=INTEGER) | {"if": True, "then": members(y=INTEGER)}, [{"x": 1, "y": 1}], [{"y": 1}]),
        (members(x=INTEGER) | {"maxProperties": 1}, [{"x": 1}], [{"x": ""}]),
        (members(x=INTEGER) | {"enum": [{"x": 1}]}, [{"x": 1}], [{"x": ""}]),
        (members(x={"anyOf": [INTEGER, STRING], "oneOf": [INTEGER, {"type": "number"}]}), [{"x": 1}], [{"x": ""}]),
        (
            members(x=STRING) | {"patternProperties": {"^(?!x)": INTEGER}, "additionalProperties": False},
            [{"x": "", "y": 1}],
            [{"x": "", "y": ""}, {"x": 1}],
        ),
        (LIST, [{"next": {"next": {"n": 1}}}], [{"next": {"next": {"n": ""}}}]),
        (TWO_LISTS, [{"a": 1, "next": {"a": 1}}], [{"a": ""}, {"b": ""}, {"next": {"a": ""}}]),
        (members(x=UNIONS, n=INTEGER), [{"x": {f"a{n}": 1 for n in range(9)}, "n": 1}], [{"x": {}, "n": 1}]),
    ],
)
def test_what_stands_beside_a_skipped_keyword_is_neither_lost_nor_narrowed(held, schema, good, bad):
    allows = held(schema)
    assert [allows(value) for value in good + bad] == [True] * len(good) + [False] * len(bad)


def test_a_skipped_keyword_does_not_hide_that_a_schema_is_unsatisfiable():
    with pytest.raises(InvalidRequest, match="Unsatisfiable"):
        as_response(members(a={"pattern": AHEAD}, b=STRING | {"format": "date", "pattern": "^a"}))


def test_the_search_ends_with_the_time_for_compiling(monkeypatch):
    monkeypatch.setattr(engine, "MAX_SCHEMAS_COMPILE_S", -1)
    with pytest.raises(InvalidRequest, match="to compile"):
        as_response({"pattern": AHEAD})
