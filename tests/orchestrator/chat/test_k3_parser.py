import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_launch.orchestrator.chat.k3.prompt import render_turn
from kimi_launch.orchestrator.chat.markup import Control
from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from kimi_launch.orchestrator.server.openai.chat.reply import ChatReply
from kimi_launch.workers.messages import RequestOutput
from tests.orchestrator.server.harness import served_model
from tests.support.chats import WEATHER, closed, gathered, ids, opened, said

MODEL = served_model(max_seq_len=8192)
END = Control.END_OF_MESSAGE
TO_RESPONSE = ids(closed("think"), opened("response"))


def reply_to(groups, **fields):
    """The whole choice, or with `stream` its parts, for an engine that sends these groups of ids."""
    reply = ChatReply(json.dumps({"messages": [{"role": "user", "content": "Hi"}], **fields}).encode(), MODEL)
    (choice,), parts = reply.choices, []
    for number, group in enumerate(groups, 1):
        ends = [at for at, token in enumerate(group) if token in choice.request.stop_ids]
        reason = "stop" if ends else "length" if number == len(groups) else None
        choice.add(RequestOutput(0, group[: ends[0] + 1] if ends else group, finish_reason=reason))
        if reply.streamed:
            events = reply.advance(0)
            events = (events if isinstance(events, bytes) else b"".join(events)).split(b"\n\n")[:-1]
            parts += [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
        if choice.finish_reason:
            break
    return parts if reply.streamed else reply.whole()["choices"][0]


def argument(key, value, **kind):
    return ids(opened("argument", key=key, **kind), value, closed("argument"))


def call(name, *body):
    return ids(opened("call", tool=name, index="7"), *body, closed("call"))


OUTPUTS = {
    "untrimmed": (ids(" a\n", TO_RESPONSE, " b ", closed("response"), END), (" a\n", " b ", []), "stop"),
    "a spelled marker": (ids("<|close|>think<|sep|>", END), ("<|close|>think<|sep|>", "", []), "stop"),
    "other special ids": (ids("a", 256, 277, 261, 511, "b", 257), ("ab", "", []), "stop"),
    "think again": (ids(opened("think"), "a", TO_RESPONSE, "b", opened("think"), "c"), ("a", "bc", []), "length"),
    "think left open": (ids("a", opened("response"), "b", END), ("a", "b", []), "stop"),
    "response not opened": (ids("a", closed("think"), " b", END), ("a", " b", []), "stop"),
    "the answer in think": (ids("a", closed("response"), END), ("", "a", []), "stop"),
    "a cut tag": (ids("a", Control.CLOSE, "thi"), ("a", "", []), "length"),
    "a cut character": (ids(TO_RESPONSE, 0xE6, 0xBD), ("", "\ufffd", []), "length"),
    "tools from think": (ids("a", opened("tools"), "\n", call("f"), END), ("a", "", [["f", "{}"]]), "tool_calls"),
    "typed values": (
        ids(
            call(
                'f&"',
                argument("s", '1"\n', type="string"),
                argument("u", "2"),
                argument("n", "1e2", type="number"),
                argument("a", "[1,2 ]", type="array"),
                argument("bad", "NaN", type="number"),
            ),
            END,
        ),
        ("", "", [['f&"', '{"s": "1\\"\\n", "u": "2", "n": 1e2, "a": [1,2 ], "bad": "NaN"}']]),
        "tool_calls",
    ),
    "a json element": (
        ids(call("f", opened("json", type="object"), '{"a":', closed("json")), END),
        ("", "", [["f", '{"a":']]),
        "tool_calls",
    ),
    "a nameless call": (ids(call("", argument("a", "1")), call("g"), END), ("", "", [["g", "{}"]]), "tool_calls"),
    "closers skipped": (
        ids(opened("call", tool="f"), argument("a", "x"), opened("call", tool="g"), closed("tools"), END),
        ("", "", [["f", '{"a": "x"}'], ["g", "{}"]]),
        "tool_calls",
    ),
    "a value left open": (
        ids(
            call("f", opened("argument", key="a"), "x"),
            opened("call", tool="g"),
            opened("argument", key="a"),
            call("h"),
            END,
        ),
        ("", "", [["f", '{"a": "x"}'], ["h", "{}"]]),
        "stop",
    ),
    "think twice": (ids("a", closed("think"), opened("think"), "b", TO_RESPONSE, "c", END), ("ab", "c", []), "stop"),
    "a cut call": (ids(call("f"), opened("call", tool="g")), ("", "", [["f", "{}"]]), "length"),
    "an unclosed call": (ids(call("f"), opened("call", tool="g"), END), ("", "", [["f", "{}"]]), "stop"),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_an_output_is_read_as_the_format_says(name):
    output, expected, reason = OUTPUTS[name]
    choice = reply_to([output])
    assert (said(choice["message"]), choice["finish_reason"]) == (expected, reason)


@pytest.mark.parametrize("skipped", [None, "think", "response", "argument", "call", "tools"])
def test_a_call_survives_a_skipped_closing_tag_wherever_the_output_is_split(skipped):
    def close(tag):
        return [] if tag == skipped else closed(tag)

    words = ids("a", close("think"), opened("response"), "b", close("response"), opened("tools"))
    calls = ids(opened("call", tool="f"), opened("argument", key="k"), "x", close("argument"), close("call"))
    output, expected = ids(words, calls, close("tools"), END), ("a", "b", [["f", '{"k": "x"}']])
    assert said(reply_to([output])["message"]) == expected
    for cut in range(1, len(output)):
        parts = reply_to([output[:cut], output[cut:]], stream=True)
        assert (gathered(part["delta"] for part in parts), parts[-1]["finish_reason"]) == (expected, "tool_calls")


def test_no_call_is_returned_when_none_is_wanted():
    choice = reply_to([ids(call("f"), END)], tools=[WEATHER], tool_choice="none")
    assert (said(choice["message"]), choice["finish_reason"]) == (("", "", []), "stop")


def test_a_string_argument_streams_and_a_number_waits():
    output = call("f", argument("s", "ab", type="string"), argument("n", "12", type="number"))
    deltas = [part["delta"] for part in reply_to([[token] for token in output], stream=True)]
    fragments = [delta["tool_calls"][0]["function"]["arguments"] for delta in deltas if "tool_calls" in delta]
    assert fragments == ["", '{"s": "', "a", "b", '"', ', "n": ', "12", "}"]


TAGS = [
    *(make(tag) for make in (opened, closed) for tag in ("think", "response", "tools", "call", "json", "message")),
    *(opened("argument", key="k", type=kind) for kind in ("string", "number")),
    opened("call", tool="f"),
    closed("argument"),
]
ATOMS = st.one_of(
    st.sampled_from(TAGS),
    st.sampled_from(TAGS),
    st.text('ab1 "\\é潮', max_size=4).map(ids),
    st.lists(st.sampled_from([256, 259, 260, 261, 274, 277, 300, 511, 0xE6, 0x80, 0]), max_size=2),
)


@pytest.mark.slow
@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.lists(ATOMS, max_size=25), st.booleans(), st.booleans(), st.sampled_from([[], ["ab"]]), st.data())
def test_streamed_and_whole_replies_agree_and_hold_no_marker(atoms, ended, thinking, stop, data):
    output = ids(*atoms)
    output = output[: data.draw(st.integers(0, len(output))) or None] + ids(END) * ended
    cuts = sorted(data.draw(st.lists(st.integers(0, len(output)), max_size=12)))
    groups = [output[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    fields = {"reasoning_effort": "low" if thinking else "none", "stop": stop}
    whole, parts = reply_to([output], **fields), reply_to(groups, stream=True, **fields)

    reasoning, content, calls = gathered(part["delta"] for part in parts)
    whole_reasoning, whole_content, whole_calls = said(whole["message"])
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [whole["finish_reason"]]
    assert content == whole_content
    if reasoning != whole_reasoning:  # it turned out to be the answer, which a stream cannot take back
        assert not whole_reasoning
        assert content.startswith(reasoning.partition("ab")[0] if stop else reasoning)
    streamed = iter(calls)  # with those that were never closed
    assert all(call in streamed for call in whole_calls)
    assert calls == whole_calls or whole["finish_reason"] != "tool_calls"
    shown = json.dumps([whole, parts])
    assert not [name for name in MODEL.vocabulary.special_ids if name in shown]


TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from('&"<|>\\\n'), max_size=8) | st.just("&quot;<|sep|>")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
ARGUMENTS = st.one_of(
    st.builds(json.dumps, st.dictionaries(TEXT, VALUES, max_size=3), indent=st.sampled_from([None, 1])),
    st.sampled_from(['{"a":1e2,"a":-0.50}', '{"cut": "of', "[1]", " "]),
)
CALLS = st.builds(lambda name, text: {"function": {"name": name, "arguments": text}}, TEXT.filter(bool), ARGUMENTS)


@pytest.mark.slow
@settings(max_examples=200, derandomize=True, deadline=None)
@given(TEXT, TEXT, st.lists(CALLS, max_size=3), st.booleans())
def test_a_turn_that_is_parsed_and_rendered_again_keeps_its_ids(reasoning, content, calls, thinking):
    def rendered(message):
        return ids(render_turn(read_conversation({"messages": [message]}).messages[0], thinking))

    turn = rendered({"role": "assistant", "reasoning_content": reasoning, "content": content, "tool_calls": calls})
    assert rendered(reply_to([turn], reasoning_effort="low" if thinking else "none")["message"]) == turn
