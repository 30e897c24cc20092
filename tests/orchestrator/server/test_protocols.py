"""What must be the same in chat completions, Messages and Responses."""

import json
import random
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import anthropic
import openai
import pytest

from kimi_launch.orchestrator.chat import prompt
from kimi_launch.workers.spec.model_config import K31, read_config
from tests.orchestrator.server.harness import MINI, served_model, serving
from tests.support.chats import CHAT_CASES, WEATHER, called, closed, ids, opened, said, turn
from tests.support.protocols import as_messages, as_responses, message_said, response_said

SETTINGS = {"max_seq_len": 16384}
IMAGES = CHAT_CASES["images"]["request"]["messages"][0]["content"][1::2]
WORDS = ["rain", " ", "\n", "é", "河", "🌧", '"', "\\", "<|end_of_msg|>", "<b>", "&amp;", "{", "7"]
SCHEMA = {"type": "object", "properties": {"sure": {"type": "boolean"}}, "required": ["sure"]}


def words(chance, least=1):
    return "".join(chance.choices(WORDS, k=chance.randint(least, 6)))


def content(chance, images=()):
    if chance.random() < 0.5:
        return words(chance)
    texts = [{"type": "text", "text": words(chance)} for _ in range(3)]
    return chance.sample([*texts, *images], chance.randint(1, 3))


def tool(chance, name):
    extras = {"description": words(chance, 0), "strict": chance.random() < 0.5}
    function = {"name": name, "parameters": WEATHER["function"]["parameters"]}
    return {"type": "function", "function": function | dict(chance.sample(list(extras.items()), chance.randint(0, 2)))}


def conversation(chance):
    names = [f"tool_{number}" for number in range(chance.randint(0, 3))]
    request = {"tools": [tool(chance, name) for name in names], "max_tokens": chance.choice([5, 32000])}
    messages = [{"role": "system", "content": content(chance)}] if chance.random() < 0.5 else []
    messages.append({"role": "user", "content": content(chance, IMAGES)})
    for number in range(chance.randint(0, 4)):
        calls = []
        for index in range(chance.randint(0, 3) if names else 0):
            values = [words(chance, 0), 1.5, -3, None, True, [1, "é"], {"a": {}}]
            arguments = json.dumps(
                dict(zip("xyz", chance.sample(values, chance.randint(0, 3)), strict=False)), ensure_ascii=False
            )
            function = {"name": chance.choice(names), "arguments": arguments}
            calls.append({"id": f"call_{number}_{index}", "type": "function", "function": function})
        answer = {"reasoning_content": words(chance, 0), "content": words(chance, 0), "tool_calls": calls}
        messages.append({"role": "assistant", **answer})
        for call in chance.sample(calls, len(calls)):
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": content(chance, IMAGES)})
        if not calls or chance.random() < 0.5:
            messages.append({"role": "user", "content": content(chance, IMAGES)})
        if chance.random() < 0.3:
            messages.append({"role": "system", "content": content(chance)})
        if chance.random() < 0.3:
            names.append(f"later_{number}")
            messages.append({"role": "system", "tools": [tool(chance, names[-1])]})
    named = [{"type": "function", "function": {"name": name}} for name in names]
    options = {
        "reasoning_effort": chance.choice(["none", "low", "medium", "high", "xhigh", "max"]),
        "tool_choice": chance.choice(["auto", "none", *(["required", *named] if names else [])]),
        "parallel_tool_calls": chance.random() < 0.5,
        "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": SCHEMA}},
        "temperature": 0.5,
        "top_p": 0.9,
    }
    return request | {"messages": messages, "seed": 1} | {key: options[key] for key in options if chance.random() < 0.4}


@pytest.mark.parametrize("seed", range(4))
def test_a_conversation_is_the_same_request_to_the_engine_in_every_protocol(api, seed):
    chance = random.Random(seed)
    for _ in range(25):
        chat = conversation(chance)
        api.backend.play(ids("a"))
        usage = api.chat(**chat).raise_for_status().json()["usage"]
        api.message(**as_messages(chat)).raise_for_status()
        api.respond(**as_responses(chat)).raise_for_status()
        first, *others = [
            (request.prompt, request.images, request.constraint, request.sampling, request.max_tokens)
            for request in api.backend.requests
        ]
        assert others == [first, first], chat
        assert api.message("/count_tokens", **as_messages(chat)).json() == {"input_tokens": usage["prompt_tokens"]}


LONG = '"long" ' * 10_000
REFERENCE = {"type": "tool_reference", "name": "f"}
OFFERED_AGAIN = [{"type": "tool_removal", "tool": REFERENCE}, {"type": "tool_addition", "tool": REFERENCE}]
REPEATING = {
    "chat": {
        "messages": [
            {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": LONG}}]},
            *[{"role": "tool", "tool_call_id": "a"}] * 1000,
        ]
    },
    "message": {
        "tools": [{"name": "f", "description": LONG, "input_schema": {}}],
        "messages": [{"role": "system", "content": OFFERED_AGAIN}] * 1000,
    },
}


@pytest.mark.parametrize("route", REPEATING)
def test_a_prompt_that_repeats_a_long_text_is_rendered_only_as_far_as_it_is_counted(api, monkeypatch, route):
    monkeypatch.setattr(prompt, "MAX_COUNTED_TOKENS", 20_000)
    tracemalloc.start()
    try:
        response = getattr(api, route)(**REPEATING[route])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (response.status_code, "maximum" in response.text) == (400, True)
    assert peak < 1000 * len(LONG) / 4


OUTPUTS = {
    "calls": turn("hm 河", "é.", called("get_weather", city='"🌧'), called("clock", 2)),
    "an answer in the reasoning": ids("So 河.", closed("response"), closed("message"), 258),
    "a call that is left": turn("", "", ids(opened("call", tool="a"), opened("argument", key="b"), "c"), called("d")),
    "a stop string": turn("STOP", "a ST b STOP c"),
}


def without_ids(items):
    return [
        {key: item[key] for key in item if key not in ("id", "call_id") and item[key] is not None} for item in items
    ]


@pytest.mark.slow
@pytest.mark.parametrize("output", OUTPUTS.values(), ids=OUTPUTS)
def test_streamed_and_whole_replies_agree_wherever_the_output_is_cut(api, output):
    """The SDKs' own helpers put the streams together."""
    chance, url = random.Random(0), str(api.base_url)
    user, stop = [{"role": "user", "content": "Hi"}], {"stop": "STOP"}
    with (
        anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as claude,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as gpt,
    ):
        for limit in range(1, len(output) + 1):
            api.backend.play(output)
            chat = api.chat(max_tokens=limit, **stop).json()["choices"][0]
            message, response = (
                api.message(max_tokens=limit, **stop).json(),
                api.respond(max_tokens=limit, **stop).json(),
            )
            cuts = sorted({0, *chance.sample(range(len(output)), 8), len(output)})
            api.backend.play(*(output[start:end] for start, end in pairwise(cuts)), pause_s=0.0002)

            with claude.messages.stream(model="mini", messages=user, max_tokens=limit, extra_body=stop) as stream:
                streamed = stream.get_final_message().to_dict()
            assert without_ids(streamed["content"]) == without_ids(message["content"])
            assert [streamed[key] for key in ("stop_reason", "usage")] == [message["stop_reason"], message["usage"]]

            with gpt.responses.stream(model="mini", input=user, max_output_tokens=limit, extra_body=stop) as stream:
                events = list(stream)
            done = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
            assert without_ids(done) == without_ids(response["output"])
            assert (events[-1].response.status, events[-1].response.usage.to_dict()) == (
                response["status"],
                response["usage"],
            )
            deltas = [
                "".join(event.delta for event in events if event.type == f"response.{kind}_text.delta")
                for kind in ("reasoning", "output")
            ]

            reasoning, text, calls = message_said(message["content"])
            assert (reasoning, text, calls) == response_said(response["output"]) == (*deltas, calls)
            _, chat_text, chat_calls = said(chat["message"])
            assert (text, calls) == (chat_text, [[name, json.loads(arguments)] for name, arguments in chat_calls])
            assert (chat["finish_reason"] == "length") == (message["stop_reason"] == "max_tokens")


def effort_prompts(api, effort):
    return [
        api.prompt(api.chat, reasoning_effort=effort),
        api.prompt(api.message, output_config={"effort": effort}),
        api.prompt(api.respond, reasoning={"effort": effort}),
    ]


def test_the_effort_medium_reaches_k31_and_is_high_for_k3(api):
    model = served_model(model=replace(read_config(MINI), architecture=K31), **SETTINGS)
    high = effort_prompts(api, "high")
    assert effort_prompts(api, "medium") == high
    with serving(model) as k31:
        assert effort_prompts(k31, "high") == high
        for prompts in zip(effort_prompts(k31, "medium"), high, strict=True):
            medium_text, high_text = (bytes(token for token in each if token < 256) for each in prompts)
            assert medium_text == high_text.replace(b"thinking_effort=high", b"thinking_effort=medium") != high_text
    assert model.answers_to("moonshotai/Kimi-K3.1-Pro")
