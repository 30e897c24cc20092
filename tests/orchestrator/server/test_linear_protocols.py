"""A Kimi-Linear checkpoint on the routes of Messages and Responses."""

import json
from dataclasses import replace

import pytest

from kimi_launch.orchestrator.chat.grammars.engine import Grammars
from kimi_launch.orchestrator.chat.kimi_linear.dialect import load_kimi_linear_dialect
from kimi_launch.orchestrator.tokenizer.tokenizer import Tokenizer
from tests.orchestrator.chat import test_linear_chat as linear
from tests.orchestrator.server.harness import served_model, serving
from tests.support.chats import WEATHER
from tests.support.protocols import as_messages, as_responses, message_said, response_said

# Chat completions give a call's arguments as text and Messages as an object, so a template must take both.
TEMPLATE = linear.TEMPLATE.replace(
    "call.function.arguments | tojson",
    "call.function.arguments if call.function.arguments is string else call.function.arguments | tojson",
)
ARGUMENTS = '{"city": "河"}'
CALL = {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}}
CHAT = {
    "max_tokens": 200,
    "tools": [WEATHER],
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "reasoning_content": "", "content": "So.", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "21"},
    ],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("linear"), served_model(max_seq_len=4096)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer, ends = Tokenizer(linear.VOCABULARY), frozenset([linear.IDS["<|im_end|>"]])
    grammars = Grammars(linear.VOCABULARY, tokenizer, model.vocab_size, ends)
    dialect = load_kimi_linear_dialect(folder, linear.VOCABULARY, grammars)
    parts = {"vocabulary": linear.VOCABULARY, "tokenizer": tokenizer, "end_ids": ends, "dialect": dialect}
    with serving(replace(model, images=None, **parts)) as api:
        yield api


def test_a_conversation_has_the_same_ids_in_every_protocol(api):
    prompt = api.prompt(api.chat, **CHAT)
    assert api.prompt(api.message, **as_messages(CHAT)) == api.prompt(api.respond, **as_responses(CHAT)) == prompt
    assert api.message("/count_tokens", **as_messages(CHAT)).json() == {"input_tokens": len(prompt)}


def test_text_and_a_call_come_back_in_both_protocols(api):
    call = f"{linear.CALL}functions.get_weather:1{linear.ARGUMENTS}{ARGUMENTS}{linear.END_CALL}"
    pieces = linear.with_markers_on(f"So.{linear.SECTION}{call}{linear.END_SECTION}<|im_end|>")
    api.backend.play(*(piece.encode() if isinstance(piece, str) else [piece] for piece in pieces))
    message = api.message(**as_messages(CHAT)).json()
    response = api.named_events(api.respond, **as_responses(CHAT))[-1]["response"]
    expected = ("", "So.", [["get_weather", json.loads(ARGUMENTS)]])
    assert message_said(message["content"]) == response_said(response["output"]) == expected
    assert (message["stop_reason"], response["status"]) == ("tool_use", "completed")
