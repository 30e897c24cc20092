import datetime
import enum
import json
import uuid
from dataclasses import replace
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest

from kimi_launch.orchestrator.chat.conversation import Message, ToolCall
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.grammars.lark import UnsupportedError
from kimi_launch.orchestrator.chat.grammars.schema import Schema
from kimi_launch.orchestrator.chat.k3.grammar import k3_constraint
from kimi_launch.orchestrator.chat.k3.prompt import render_turn
from kimi_launch.orchestrator.chat.markup import open_tag
from tests.support.grammars import MERGED, MINI, Model, conversation, json_schema, members, partial, tool

MODELS = {"bytes": Model(MINI), "merges": Model(MERGED)}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SYNTAX = 'a"&/\\\n\x7f😀 | <[259]> %json {} // '


class Unit(enum.Enum):
    CELSIUS = "c"
    FAHRENHEIT = "f"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None"


class Visit(pydantic.BaseModel):
    city: str = pydantic.Field(description="Where", max_length=8)
    unit: Unit = pydantic.Field(description="A reference with a sibling")
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    note: str | None = None
    pair: tuple[int, bool]
    engine_address: uuid.UUID


TYPES = members(s=STRING, i=INTEGER, b={"type": "boolean"}, z={"type": "null"}, a={"type": "array", "items": INTEGER})
# A schema, arguments that satisfy it, and some that do not.
CASES = {
    "types": (TYPES, [{"z": None, "a": [1, 2], "s": '"<|close|>\n', "i": -3, "b": True}], [{"s": ""}]),
    "optional": (
        members(["b"], a=INTEGER, b=STRING, c=False),
        [{"b": ""}, {"b": "é", "a": 1}],
        [{}, {"a": 1}, {"b": 1}, {"b": "", "a": 1.5}, {"b": "", "c": 1}, {"b": "", "d": 1}, '{"b": "", "b": ""}'],
    ),
    "values": (
        members([], e={"enum": ["1", 2, None, "", [3]]}, c={"const": "x"}, t={"type": "string", "enum": ["y", 4]}),
        [{"e": "1"}, {"e": 2}, {"e": None}, {"e": ""}, {"e": [3]}, {"c": "x", "t": "y"}],
        [{"e": 1}, {"e": "2"}, {"c": "xx"}, {"t": 4}],
    ),
    "strings": (
        members(
            [],
            whole={"type": "string", "pattern": r"^\d{2}/[$^|]$"},
            within={"type": "string", "pattern": "a|^b|(c$)", "maxLength": 3},
            sized={"type": "string", "minLength": 2, "maxLength": 3},
        ),
        [{"whole": "12/$"}, {"within": "xax"}, {"within": "bx"}, {"within": "xc"}, {"sized": "世界\n"}],
        [{"whole": "12/$x"}, {"within": "xb"}, {"within": "cx"}, {"within": "aaaa"}, {"sized": "世"}],
    ),
    "unions": (
        members(
            [],
            nullable={"type": ["string", "null"], "maxLength": 2},
            any={"anyOf": [{"const": "all"}, {"type": "integer", "minimum": 5}, members(x=INTEGER)]},
            one={"oneOf": [{"type": "string", "pattern": "^a$"}, {"type": "boolean"}]},
            half={"type": ["integer", "string"], "minimum": 2, "maximum": 1},
        ),
        [{"nullable": None}, {"nullable": "ab"}, {"any": "all"}, {"any": 7}, {"any": {"x": 1}}, {"one": False}],
        [{"nullable": "null"}, {"any": 4}, {"any": "some"}, {"any": {}}, {"one": "b"}, {"half": 1}],
    ),
    "references": (
        {
            "$ref": "#/definitions/a~1b",
            "definitions": {"a/b": members(["n"], n={"$ref": "#/$defs/n", "maxLength": 1}, next={"$ref": "#"})},
            "$defs": {"n": {"enum": ["x", "yy"]}, "unused": {"not": {}}},
        },
        [{"n": "x", "next": {"n": "x"}}],
        [{"n": "yy"}, {"n": "x", "next": {}}],
    ),
    "additional": (
        members(a=STRING) | {"additionalProperties": INTEGER},
        [{"x": 1, "a": "", 'a"&': 2}],
        [{"a": "", "x": ""}, '{"a": "", "a": 1}'],
    ),
    "either": (
        {"anyOf": [members(a=STRING) | {"additionalProperties": False}, members(a=INTEGER, b=INTEGER)]},
        [{"a": "x"}, {"b": 1, "a": 2}],
        [{"a": 1}, {"a": "x", "b": 1}],
    ),
    "many": (members(["p69"], **{f"p{n}": {"const": n} for n in range(70)}), [{"p3": 3, "p69": 69}], [{"p3": 3}]),
    "syntax": (members(**{SYNTAX: {"enum": [SYNTAX]}}), [{SYNTAX: SYNTAX}], [{SYNTAX: "a"}]),
    "none": (None, [{}], [{"a": 1}]),
    "anything": ({"type": "object"}, [{}, {"a": "é", "b": {"c": [1e2, None]}}, '{"a": ["\\u00e9"]}'], ["{broken"]),
    "pydantic": (
        openai.pydantic_function_tool(Visit)["function"]["parameters"],
        [
            {"city": "Oslo", "unit": "c", "pet": {"kind": "cat", "lives": 9}, "note": None}
            | {"pair": [1, True], "engine_address": str(uuid.UUID(int=5))}
        ],
        [{"city": "Oslo"}],
    ),
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]


def constrain(model, **request):
    return k3_constraint(replace(conversation(**request), strict_schema=True), model.grammars)


def turn(model, content="", calls=(), reasoning="Hm <|close|>", thinking=True):
    calls = [ToolCall(None, name, arguments) for name, arguments in calls]
    message = Message(role="assistant", content=[content], reasoning=reasoning, tool_calls=calls)
    return model.encode(render_turn(message, thinking))


def spell(model, tokens):
    return b"".join(map(model.vocabulary.bytes_of, tokens)).decode(errors="replace")


def validate(text, schema):
    jsonschema.Draft202012Validator(schema).validate(json.loads(text))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_strict_call_has_just_the_arguments_that_its_schema_allows(model, case):
    schema, good, bad = CASES[case]
    constraint = constrain(model, tools=[tool(SYNTAX, schema, strict=True)], tool_choice="required")
    for arguments in good + bad:
        assert model.accepts(constraint, turn(model, calls=[(SYNTAX, arguments)])) == (arguments in good), arguments
    guide = turn(model, calls=[(SYNTAX, arguments) for arguments in good])
    for seed in range(2 if case == "many" else 5):
        content, calls = model.parse(model.walk(constraint, seed, guide), "think")
        assert (content, {name for name, _ in calls}) == ("", {SYNTAX})
        for _, arguments in calls:
            validate(arguments, schema or {"const": {}})


@pytest.mark.parametrize("case", [case for case in CASES if case != "none"])
def test_a_response_satisfies_its_schema(model, case):
    constraint = constrain(model, response_format=json_schema(CASES[case][0]))
    for seed in range(4):
        content, calls = model.parse(model.walk(constraint, seed), "think")
        validate(content, CASES[case][0])
        assert not calls


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("time", "23:59:01.5+02:00", "24:00:00Z"),
        ("date-time", datetime.datetime(2026, 1, 31, tzinfo=datetime.UTC).isoformat(), "2026-04-31T00:00:00Z"),
        ("duration", "P1Y2MT3H", "PT"),
        ("email", "a.b+c@example.org", "a..b@example.org"),
        ("hostname", "a-b.example", "-a"),
        ("ipv4", "192.0.2.255", "192.0.2.256"),
        ("ipv6", "2001:db8::1", "1::2::3"),
        ("uuid", str(uuid.UUID(int=2**127)), "1234"),
        ("uri", "https://example.org/a%20b?c=d#e", "no scheme"),
    ],
)
def test_the_formats_of_raw_strings(name, good, bad):
    model = MODELS["bytes"]
    constraint = constrain(model, tools=[tool("f", members(x={"type": "string", "format": name}), strict=True)])
    assert [model.accepts(constraint, turn(model, calls=[("f", {"x": x})])) for x in (good, bad)] == [True, False]


F, G = ("f", {"x": 1}), ("g", {"y": "free"})
TOOLS = [tool("f", members(x=INTEGER)), tool("g")]
STRICT = [tool("f", members(x=INTEGER), strict=True), tool("g")]
OBJECT = {"type": "json_object"}
DYNAMIC = [{"role": "system", "tools": [tool("g", {"type": "object"})]}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize(
    ("request_", "good", "bad"),
    [
        ({"response_format": OBJECT}, [('{\n  "a": [1]\n}', [])], [("", []), ("[]", []), ("{" + " " * 41 + "}", [])]),
        ({"response_format": OBJECT, "tools": TOOLS}, [("{}", []), ("", [F, G]), ("{}", [G])], [("", []), ("a", [F])]),
        ({"response_format": OBJECT, "tools": TOOLS, "tool_choice": "none"}, [("{}", [])], [("", [F]), ("{}", [F])]),
        ({"tools": STRICT}, [("Hi", []), ("", []), ("So", [G, F] * 6)], [("", [("f", {})]), ("", [("h", {})])]),
        ({"tools": TOOLS, "parallel_tool_calls": False}, [("Hi", []), ("So", [("f", {})])], [("", [F, F])]),
        ({"tools": TOOLS, "tool_choice": "required"}, [("", [F, ("g", {})])], [("", []), ("So", [F]), ("", [G])]),
        ({"tools": TOOLS[:1], "messages": DYNAMIC, "tool_choice": "required"}, [("", [G, F])], [("", [])]),
        ({"tools": TOOLS, "tool_choice": tool("f")}, [("", [F])], [("", [("g", {})]), ("", [F, F]), ("", [])]),
        ({"tools": [tool("g", {"not": {}}), TOOLS[0]], "tool_choice": "required"}, [("", [G])], [("", [("f", {})])]),
    ],
)
def test_the_shape_of_a_turn(model, thinking, request_, good, bad):
    constraint = constrain(model, **request_, reasoning_effort="max" if thinking else "none")
    for answer in good + bad:
        assert model.accepts(constraint, turn(model, *answer, thinking=thinking)) == (answer in good), answer
    opening = model.encode(open_tag("response"))
    for seed in range(3):
        tokens = model.walk(constraint, seed)
        content, calls = model.parse(tokens, "think" if thinking else "response")
        again = turn(model, content, calls, thinking=False)
        assert spell(model, opening + tokens).endswith(spell(model, opening + again))


@pytest.mark.parametrize(
    "request_", [{}, {"tools": TOOLS}, {"parallel_tool_calls": False}, {"tools": STRICT, "tool_choice": "none"}]
)
def test_a_free_answer_has_no_constraint(request_):
    assert constrain(MODELS["bytes"], **request_) is None


def test_reasoning_is_any_ordinary_token(model):
    matcher = model.grammars.matcher(constrain(model, response_format=OBJECT))
    ordinary = range(len(model.vocabulary.ordinary))
    assert all(map(matcher.accept, ordinary))
    assert model.allowed(matcher) == [*ordinary, model.vocabulary.special_ids["<|close|>"]]


@pytest.mark.parametrize(
    ("message", "opened"),
    [({"content": '{"s": "é'}, "response"), ({"reasoning_content": "So"}, "think"), ({"content": ""}, None)],
)
def test_a_partial_message_is_continued(model, message, opened):
    as_json = constrain(model, messages=partial(**message), response_format=json_schema(TYPES))
    forced = constrain(model, messages=partial(**message), tools=TOOLS, tool_choice=tool("f"))
    for seed in range(4):
        validate(message.get("content", "") + model.parse(model.walk(as_json, seed), opened)[0], TYPES)
        assert [name for name, _ in model.parse(model.walk(forced, seed), opened)[1]] == ["f"]


@pytest.mark.parametrize("content", ["Sure: {", "{} ", '{"' + "a" * 70_000])
def test_a_partial_message_that_cannot_become_json_is_refused(content):
    with pytest.raises(InvalidRequest) as caught:
        constrain(MODELS["bytes"], messages=partial(content=content), response_format=OBJECT)
    assert caught.value.param == "messages[1].content"


SKIPPABLE = ("uniqueItems", "oneOf", "look-around", "UTF-8", "point into this schema")


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ({"allOf": [{"minimum": "3"}]}, "wrong type"),
        ({"multipleOf": 0}, "more than 0"),
        ({"not": 3}, "wrong type"),
        ({"pattern": "[a"}, "character class"),
        ({"pattern": "[z-a]"}, "regex"),
        ({"type": "string", "format": "date", "pattern": "^a"}, "Unsatisfiable"),
        ({"type": "text"}, "text"),
        ({"type": [{}]}, "wrong type"),
        ({"properties": []}, "wrong type"),
        ({"items": 3}, "object or a boolean"),
        ({"maxLength": "3"}, "whole number"),
        ({"const": float("nan")}, "JSON cannot"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "Unsatisfiable"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "string", "pattern": "a)/ | /(b"}, "regex"),
        ({"type": "string", "pattern": "a\\"}, "escape"),
        ({"type": "string", "pattern": r"(?-u:\xFF)"}, "UTF-8"),
        ({"$ref": "other.json#/a"}, "point into this schema"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        ({"anyOf": [{"$ref": "#/properties/x"}]}, "circular"),
        ({"enum": list(range(6000))}, "5,000 values"),
        ({"const": "a" * 200_000}, "120,000 characters"),
        ({"properties": dict.fromkeys(map(str, range(300)), True)}, "256 properties"),
        ({"prefixItems": [{"prefixItems": [True] * 100}] * 100}, "5,000 subschemas"),
    ],
)
def test_a_bad_schema_is_refused_by_its_field(schema, reason):
    model, schema = MODELS["bytes"], members(x=schema)
    requests = {
        "response_format.json_schema.schema": {"response_format": json_schema(schema)},
        "tools[1].function.parameters": {"tools": [tool("g"), tool("f", schema, strict=True)]},
    }
    for param, request in requests.items():
        with pytest.raises(InvalidRequest, match=reason) as caught:
            constrain(model, **request)
        assert caught.value.param == param
        assert "%json" not in str(caught.value)
        assert ("without `strict`" in str(caught.value)) == (reason in SKIPPABLE)
    forced = constrain(model, tools=[tool("f", schema)], tool_choice="required")
    assert model.accepts(forced, turn(model, calls=[("f", {"y": 1})])) == (reason not in SKIPPABLE)
    lenient = replace(conversation(response_format=json_schema(schema)), strict_schema=False, schema_param="its.field")
    if reason in SKIPPABLE:
        assert not model.accepts(k3_constraint(lenient, model.grammars), turn(model, "{}"))
    else:
        with pytest.raises(InvalidRequest, match=reason) as caught:
            k3_constraint(lenient, model.grammars)
        assert caught.value.param == "its.field"


def test_a_lone_surrogate_never_reaches_a_grammar():
    with pytest.raises(UnsupportedError, match="surrogate"):
        Schema(members(x={"const": "\ud800"}))


@pytest.mark.parametrize("keyword", ["allOf", "anyOf"])
def test_references_that_unfold_exponentially_are_refused(keyword):
    definitions = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 4} for n in range(12)} | {"d12": STRING}
    schema = members(x={"$ref": "#/$defs/d0"}) | {"$defs": definitions}
    with pytest.raises(InvalidRequest, match=r"unfold|multiply"):
        constrain(MODELS["bytes"], tools=[tool("f", schema, strict=True)])


def test_a_schema_cannot_set_the_compilers_options():
    model = MODELS["bytes"]
    options = {"x-guidance": {"key_separator": "=", "whitespace_pattern": " +"}}
    constraint = constrain(model, response_format=json_schema(members(**{"x-guidance": INTEGER}) | options))
    answers = ['{"x-guidance": 1}', '{"x-guidance"=1}', "{" + " " * 99 + '"x-guidance":1}']
    assert [model.accepts(constraint, turn(model, answer)) for answer in answers] == [True, False, False]


@pytest.mark.slow
def test_the_most_tools_and_calls():
    model = MODELS["merges"]
    tools = [tool(f"t{number}") for number in range(513)]
    constraint = constrain(model, tools=tools[:512], tool_choice="required")
    assert [model.accepts(constraint, turn(model, calls=[("t511", {})] * n)) for n in (128, 129)] == [True, False]
    with pytest.raises(InvalidRequest, match="512 tools"):
        constrain(model, tools=tools, tool_choice="required")
