import json
import re

import jsonschema
import pytest

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.kimi_linear.grammar import kimi_linear_constraint
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from tests.support.grammars import MERGED, MINI, Model, conversation, json_schema, members, partial, tool

MARKERS = ["tool_calls_section_begin", "tool_call_begin", "tool_call_argument_begin", "tool_call_end"]
NAMES = [f"<|{name}|>" for name in (*MARKERS, "tool_calls_section_end", "im_end")]
SECTION, CALL, ARGUMENTS, CALL_END, SECTION_END, END = NAMES
MODEL = Model(Vocabulary(MERGED.ordinary, [*NAMES, "[EOS]"]), ends=(END, "[EOS]"))
SCHEMA = members(x={"type": "integer"})
TOOLS = [tool("f", SCHEMA, strict=True), tool("g")]
F, G = ("f", '{"x": 1}'), ("g", "{}")


def constrain(model=MODEL, **request):
    return kimi_linear_constraint(conversation(**request), model.grammars)


def turn(content, calls):
    pieces = [content, SECTION] if calls else [content]
    for index, (name, arguments) in enumerate(calls):
        pieces += [CALL, f"functions.{name}:{index}", ARGUMENTS, arguments, CALL_END]
    pieces += [SECTION_END, END] if calls else [END]
    special = MODEL.vocabulary.special_ids
    return [token for piece in pieces for token in ([special[piece]] if piece in special else MODEL.encode([piece]))]


@pytest.mark.parametrize(
    ("request_", "good", "bad"),
    [
        ({}, [("Hi", []), ("", []), ("So", [F, G])], [("", [("f", "{}")]), ("", [("h", "{}")]), ("", [("g", "1")])]),
        ({"parallel_tool_calls": False}, [("So", [F])], [("", [F, G])]),
        ({"tool_choice": "required"}, [("", [G, F])], [("", []), ("So", [F]), ("", [("g", '{"x": 1}')])]),
        ({"tool_choice": tool("g")}, [("", [G])], [("", [F])]),
        ({"response_format": {"type": "json_object"}}, [("{}", []), ("", [F])], [("", []), ("Hi", [])]),
    ],
)
def test_the_shape_of_a_turn(request_, good, bad):
    constraint = constrain(tools=TOOLS, **request_)
    for answer in good + bad:
        assert MODEL.accepts(constraint, turn(*answer)) == (answer in good), answer


def test_random_calls_satisfy_their_schemas():
    constraint = constrain(tools=TOOLS, tool_choice="required")
    for seed in range(10):
        text = b"".join(map(MODEL.vocabulary.bytes_of, MODEL.walk(constraint, seed))).decode()
        calls = re.findall(rf"functions\.(\w):\d+{re.escape(ARGUMENTS)}([^<]*)", text)
        assert len(calls) == text.count(CALL) > 0
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMA if name == "f" else {"const": {}})


def test_a_tokenizer_without_markers_still_writes_json():
    model = Model(MINI)
    with pytest.raises(InvalidRequest, match="cannot write tool calls"):
        constrain(model, tools=TOOLS)
    assert constrain(model, tools=TOOLS[1:]) is None
    constraint = constrain(model, messages=partial(content='{"x'), response_format=json_schema(SCHEMA), tools=TOOLS[1:])
    jsonschema.validate(json.loads(b'{"x' + bytes(model.walk(constraint, 0)[:-1])), SCHEMA)
