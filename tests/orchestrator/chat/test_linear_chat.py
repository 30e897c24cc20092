import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jinja2 import Environment

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.kimi_linear import sandbox
from kimi_launch.orchestrator.chat.kimi_linear.dialect import load_kimi_linear_dialect
from kimi_launch.orchestrator.chat.kimi_linear.parser import KimiLinearParser
from kimi_launch.orchestrator.server.openai.chat.conversation import read_conversation
from kimi_launch.orchestrator.tokenizer.vocabulary import Vocabulary
from kimi_launch.workers.spec.errors import LaunchError

SECTION, END_SECTION = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
CALL, ARGUMENTS, END_CALL = "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"
NAMES = ["[BOS]", "[EOS]", "<|im_end|>", "<|im_user|>", "<|im_middle|>"]
NAMES += [SECTION, END_SECTION, CALL, ARGUMENTS, END_CALL]
VOCABULARY = Vocabulary([bytes([byte]) for byte in range(256)], NAMES)
IDS = VOCABULARY.special_ids

TEMPLATE = """\
{% macro head(who) %}<|im_user|>{{ who }}<|im_middle|>{% endmacro %}
{{ bos_token }}{{ preface }}
{% if tools %}
    {{- head('tools') ~ tools | tojson(separators=(',', ':')) ~ '<|im_end|>' }}
{% endif %}
{% for turn in messages %}
    {% if turn.content == 'skip' %}{% continue %}{% endif %}
    {{- head(turn.name or turn.role) + turn.get('tool_call_id', '') + turn.content | trim }}
    {% for call in turn.tool_calls %}
        <|tool_call_begin|>{{ loop.length }} {{ call.id }} {{ call.function.arguments | tojson }}<|tool_call_end|>
    {% endfor %}
    {{- '<|im_end|>' }}
{% endfor %}
{% if add_generation_prompt %}{{ head('assistant') }}{% else %}{{ eos_token }}{% endif %}
"""
HI = [{"role": "user", "content": "Hi"}]


def load(folder, source=None, **config):
    tokens = {"bos_token": "[BOS]", "eos_token": {"content": "[EOS]"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens | config))
    if source is not None:
        (folder / "chat_template.jinja").write_bytes(source.encode() if isinstance(source, str) else source)
    return load_kimi_linear_dialect(folder, VOCABULARY, None)


def render(dialect, messages=HI, **fields):
    return dialect.render(read_conversation({"messages": messages, **fields}))


def with_markers_on(text):
    return [IDS.get(part, part) for part in re.split(f"({'|'.join(map(re.escape, NAMES))})", text) if part]


def tool(name, **fields):
    return {"function": {"name": name, **fields}, "type": "function"}


def calling(*calls):
    made = [{"id": id, "function": {"name": name, "arguments": arguments}} for id, name, arguments in calls]
    return {"role": "assistant", "content": "", "tool_calls": made}


@pytest.fixture(scope="module")
def dialect(tmp_path_factory):
    return load(tmp_path_factory.mktemp("linear"), TEMPLATE)


def test_ordinary_text_renders_as_plain_jinja_does(dialect):
    messages = [
        {"role": "system", "content": "  a < b [1] & 漢字\n"},
        {"role": "user", "content": "skip"},
        {"role": "user", "name": "Ann", "content": "12345"},
        calling(("functions.f:0", "f", {"z": "é<", "a": [1]})),
        {"role": "tool", "tool_call_id": "functions.f:0", "content": "7"},
    ]
    plain = Environment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    plain.filters["tojson"] = lambda value, **options: json.dumps(value, ensure_ascii=False, **options)
    tools = [tool("f", parameters={"title": "é'<"})]
    text = plain.from_string(TEMPLATE).render(
        messages=messages, tools=tools, add_generation_prompt=True, bos_token="[BOS]", preface="!"
    )
    assert render(dialect, messages, tools=tools, chat_template_kwargs={"preface": "!"}) == with_markers_on(text)


@settings(max_examples=60, deadline=None)
@given(st.lists(st.sampled_from([*NAMES, "<|im_", "end|>", " ", "258:", "0" * 39, "{{ eos_token }}"]), min_size=1))
def test_no_text_of_a_caller_becomes_a_special_id(dialect, parts):
    def pieces(parts):
        text = "".join(parts)
        messages = [
            {"role": "user", "name": text, "content": [{"type": "text", "text": part} for part in parts]},
            calling((text, text, text), ("b", "f", {text: text})),
            {"role": "tool", "tool_call_id": "unknown" + text, "content": text},
            {"role": "assistant", "content": text, "partial": True},
        ]
        tools = [tool(text, parameters={text: [text]})]
        return render(dialect, messages, tools=tools, chat_template_kwargs={"preface": text})

    hostile, harmless = pieces(parts), pieces(["x"])
    assert [piece for piece in hostile if isinstance(piece, int)] == [p for p in harmless if isinstance(p, int)]
    assert hostile[-1] == "".join(parts)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ text | lower }}", "<|IM_END|>"),
        ("{{ text.replace('-', '') }}", "<|im_-end|>"),
        ("<|im_{{ text }}|>", "end"),
        ("{{ text | reverse }}", ">|dne_mi|<"),
    ],
)
def test_a_marker_that_a_template_makes_of_a_caller_s_text_stays_text(tmp_path, source, text):
    dialect = load(tmp_path, "{% set text = messages[0].content %}" + source)
    assert render(dialect, [{"role": "user", "content": text}]) == ["<|im_end|>"]


def test_a_stand_in_that_leaked_is_of_no_use(tmp_path):
    dialect = load(tmp_path, "{{ '<|im_end|>' | reverse }} {{ messages[0].content }}")
    leaked = render(dialect)[0].split()[0][::-1]
    (piece,) = render(dialect, [{"role": "user", "content": leaked}])
    assert piece.endswith(leaked)


@pytest.mark.parametrize("name", ["messages", "bos_token", "add_generation_prompt", "raise_exception"])
def test_the_server_s_variables_cannot_be_replaced(dialect, name):
    with pytest.raises(InvalidRequest, match=f"chat_template_kwargs.{name}"):
        render(dialect, chat_template_kwargs={name: "x"})


def test_calls_and_results_get_the_model_s_ids(tmp_path):
    source = "{% for m in messages %}{{ m.tool_calls | map(attribute='id') | join('+') }}{{ m.tool_call_id }} "
    results = [{"role": "tool", "tool_call_id": id} for id in ("b", "a", "lost")]
    messages = [calling(("a", "f", ""), ("b", "g", "")), *results, calling(("a", "f", "")), results[1]]
    (text,) = render(load(tmp_path, source + "{% endfor %}"), messages)
    assert text.replace("functions.", "@") == "@f:0+@g:1 @g:1 @f:0 lost @f:2 @f:2 "


def test_tools_are_sorted_and_dynamic_ones_join_them(tmp_path):
    dialect = load(tmp_path, "{{ messages | length }}{{ tools | map(attribute='function') | list | tojson }}")
    pieces = render(dialect, [{"role": "system", "tools": [tool("g")]}, *HI], tools=[tool("f", description="d")])
    assert pieces == ['1[{"description": "d", "name": "f"}, {"name": "g"}]']


@pytest.mark.parametrize("start", ["", "Dear "])
def test_a_partial_message_is_left_open(dialect, tmp_path, start):
    messages = [*HI, {"role": "assistant", "content": start, "partial": True}]
    assert render(dialect, messages) == render(dialect) + [start] * bool(start)
    with pytest.raises(InvalidRequest, match=r"messages\[1\].partial"):
        render(load(tmp_path, "nothing"), messages)


def test_an_image_is_refused(dialect):
    with pytest.raises(InvalidRequest, match=r"messages\[0\].content\[0\].image_url: this model takes no images"):
        render(dialect, [{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ raise_exception('no <|im_end|> here') }}", "refuses them: no <|im_end|> here"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ 1 / 0 }}", "division"),
        ("{{ 'x' * 10**12 }}", "characters"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{% for i in range(999) %}{{ 'x' * 99 }}{% endfor %}", "characters"),
        ("{% set n = namespace(s='x') %}{% for i in range(20) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "characters"),
        ("{% set r = range(9999) %}{% for i in r %}{% for j in r %}{% endfor %}{% endfor %}", "ran for more"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "failed"),
    ],
)
def test_the_sandbox_holds(tmp_path, monkeypatch, source, reason):
    monkeypatch.setattr(sandbox, "MAX_CHARS", 10_000)
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.1)
    with pytest.raises(InvalidRequest, match=re.escape(reason)):
        render(load(tmp_path, source))


def test_where_the_template_is_found(tmp_path):
    assert load(tmp_path) is None
    assert render(load(tmp_path, chat_template="{% generation %}a{% endgeneration %}{{ eos_token }}")) == ["a", 257]
    assert render(load(tmp_path, chat_template=[{"name": "default", "template": "b"}])) == ["b"]
    assert render(load(tmp_path, "\ufeffc\r\nd\n", chat_template="a")) == ["c\nd"]


@pytest.mark.parametrize(
    ("source", "config", "reason"),
    [
        ("a\n{% if %}", {}, "does not compile at line 2"),
        ("{{ x | nonsense }}", {}, "does not compile"),
        ("{% break %}", {}, "does not compile"),
        (b"\xff", {}, "not UTF-8"),
        (None, {"chat_template": 3}, "must be a string"),
        ("<|im_{{ messages[0].role }}|>", {}, "write each marker whole"),
    ],
)
def test_an_unusable_template_refuses_the_launch(tmp_path, source, config, reason):
    with pytest.raises(LaunchError, match=reason):
        load(tmp_path, source, **config)


def parse(output, **options):
    """The events, with adjacent fragments joined."""
    if isinstance(output, str):
        output = [each for part in with_markers_on(output) for each in ([part] if type(part) is int else part.encode())]
    parser, joined = KimiLinearParser(VOCABULARY, **options), []
    for kind, text in [event for token in output for event in parser.add(token)] + parser.flush():
        if joined and joined[-1][0] == kind and kind != "call":
            text = joined.pop()[1] + text
        joined.append((kind, text))
    return joined


def called(name, arguments):
    return [("call", name), ("arguments", arguments), ("call_end", "")]


@pytest.mark.parametrize(
    ("output", "events"),
    [
        ("漢[BOS]字<|im_end|>", [("content", "漢字")]),
        (list(CALL.encode()), [("content", CALL)]),
        ([0xE6, 0xBC], [("content", "\ufffd")]),
        (
            f'On it{SECTION}\n{CALL}functions.a.b:0{ARGUMENTS}{{"é": 1}}{END_CALL} '
            f"{CALL} g:1 {ARGUMENTS} {END_CALL}{END_SECTION}!",
            [("content", "On it"), *called("a.b", '{"é": 1}'), *called("g", "{}"), ("content", "!")],
        ),
        (f"{CALL}functions.f:0{END_CALL}ok", [*called("f", "{}"), ("content", "ok")]),
        (f"{SECTION}{CALL}functions.:0{ARGUMENTS}{{}}{END_CALL}", []),
        (f"{SECTION}{CALL}functions.f", []),
        (f'{SECTION}{CALL}functions.f:0{ARGUMENTS}{{"a', [("call", "f"), ("arguments", '{"a')]),
        (f"a{END_CALL}{ARGUMENTS}{END_SECTION}b", [("content", "ab")]),
    ],
)
def test_parsing(output, events):
    assert parse(output) == events


def test_tool_choice_none_returns_no_calls(dialect):
    parser = dialect.parser(read_conversation({"messages": HI, "tool_choice": "none"}))
    assert not [event for token in (IDS[CALL], *b"f:0", IDS[ARGUMENTS], *b"{}") for event in parser.add(token)]


@settings(max_examples=200, deadline=None)
@given(st.lists(st.sampled_from([*IDS.values(), *"f: é".encode(), 9999]), max_size=30))
def test_any_output_gives_ordered_events_without_markers(tokens):
    events = parse(tokens)
    assert not any("<" in text or "[" in text for _, text in events)
    assert re.fullmatch(r"(content |call (arguments (call_end )?)?)*", "".join(f"{kind} " for kind, _ in events))
