import openai
import pydantic
import pytest

from kimi_launch.orchestrator.backend import Unavailable
from kimi_launch.orchestrator.server import streaming
from tests.orchestrator.server.harness import HANG
from tests.orchestrator.server.test_bad_requests import refusal
from tests.support.chats import WEATHER, called, ids, turn

SETTINGS = {"max_seq_len": 4096}
USER = {"role": "user", "content": "Hi"}
TOOL = {"type": "function", **WEATHER["function"]}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /x+/"},
}
MAPS = {"type": "namespace", "name": "maps", "description": "Places.", "tools": [TOOL]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
EVENT = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)


def spelled(prompt):
    return bytes(token for token in prompt if token < 256).decode()


def test_a_whole_reply_has_openais_shape(api):
    answer = turn("hm", "So.", called("get_weather", city="Paris"))
    api.backend.play(answer, cached_tokens=64)
    reply = openai.types.responses.Response.model_validate(api.respond(tools=[TOOL], metadata={"a": "b"}).json())
    reasoning, _, call = reply.output
    assert (reasoning.content[0].text, reasoning.summary, reply.output_text) == ("hm", [], "So.")
    assert (call.name, call.arguments, reply.status) == ("get_weather", '{"city": "Paris"}', "completed")
    assert (reply.tools[0].name, reply.metadata) == ("get_weather", {"a": "b"})
    usage, chat = reply.usage, api.chat(tools=[WEATHER]).json()["usage"]
    assert (usage.input_tokens, usage.output_tokens) == (chat["prompt_tokens"], len(answer))
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (64, 2)


def test_a_stream_has_openais_events_in_order(api):
    api.backend.play(turn("hm", "So.", called("get_weather", city="Paris"), called("patch", 2, input="xx")))
    events = api.named_events(api.respond, tools=[TOOL, PATCH])
    for event in events:
        EVENT.validate_python(event)

    def item(text, has_part):
        middle = [f"{text}.delta", f"{text}.done"]
        inside = ["content_part.added", *middle, "content_part.done"] if has_part else middle
        return ["output_item.added", *inside, "output_item.done"]

    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", *item("reasoning_text", True), *item("output_text", True)),
        *(*item("function_call_arguments", False), *item("custom_tool_call_input", False), "completed"),
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert events[-1]["response"]["output"] == done


def test_every_kind_of_call_goes_back_as_the_ids_that_were_generated(api):
    calls = (
        called("maps__get_weather", city="Paris"),
        called("patch", 2, input='x\n"x'),
        called("tool_search", 3, q="a"),
    )
    answer, tools = turn("hm", "So.", *calls), [MAPS, PATCH, SEARCH, {"type": "web_search"}]
    api.backend.play(answer)
    output = api.respond(tools=tools).json()["output"]
    first, (function, custom, search) = api.backend.requests[0].prompt, output[2:]
    assert (function["type"], function["namespace"], function["name"]) == ("function_call", "maps", "get_weather")
    assert (custom["type"], custom["input"]) == ("custom_tool_call", 'x\n"x')
    assert (search["type"], search["execution"], search["arguments"]) == ("tool_search_call", "client", {"q": "a"})
    assert [words in spelled(first) for words in ("Places.", "start: /x+/", "web_search")] == [True, True, False]
    results = [
        {"type": "function_call_output", "call_id": function["call_id"], "output": "21"},
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": []},
        {"type": "tool_search_output", "call_id": search["call_id"], "tools": [TOOL | {"defer_loading": True}]},
    ]
    second = api.prompt(api.respond, tools=tools, input=[USER, *output, *results])
    assert second[: len(first) + len(answer)] == first + answer
    assert "New Tools Available" in spelled(second[len(first) :])


def after_a_call(api, **result):
    call = {"type": "function_call", "call_id": "a", "namespace": "maps", "name": "get_weather", "arguments": "{}"}
    return api.prompt(api.respond, input=[USER, call, {"type": "function_call_output", "output": "21", **result}])


@pytest.mark.parametrize("result", [{}, {"call_id": None}, {"call_id": "", "namespace": "maps", "name": "get_weather"}])
def test_an_output_without_an_id_is_paired_by_position(api, result):
    assert after_a_call(api, **result) == after_a_call(api, call_id="a")


@pytest.mark.parametrize("kind", ["input_file", "input_audio"])
def test_a_file_in_an_output_does_not_end_the_conversation(api, kind):
    output = [{"type": "input_text", "text": "Found: "}, {"type": kind, "file_id": "a"}]
    assert "Found: [this model cannot read" in spelled(after_a_call(api, call_id="a", output=output))


def test_tools_that_come_later_are_dynamic(api):
    later = {"type": "additional_tools", "role": "developer", "tools": [TOOL, {"type": "web_search"}]}
    dynamic = api.prompt(api.chat, messages=[USER, {"role": "system", "tools": [WEATHER]}])
    assert api.prompt(api.respond, input=[USER, later, later]) == dynamic
    deferred = TOOL | {"defer_loading": True}
    assert "get_weather" not in spelled(api.prompt(api.respond, tools=[SEARCH, deferred]))
    assert api.prompt(api.respond, tools=[{"type": "tool_search"}, deferred]) == api.prompt(api.chat, tools=[WEATHER])


def test_codexs_other_items_are_read(api):
    items = [
        {"type": "agent_message", "author": "root", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}], "content": None},
        {"type": "web_search_call"},
        {"role": "assistant", "content": "So."},
        {"type": "configuration_update", "reasoning": {"effort": "low"}},
    ]
    messages = [USER | {"name": "root"}, {"role": "assistant", "reasoning_content": "hm", "content": "So."}]
    ignored = {
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "client_metadata": {},
    }
    assert api.prompt(
        api.respond, input=items, reasoning={"effort": "high", "summary": "auto"}, **ignored
    ) == api.prompt(api.chat, messages=messages, reasoning_effort="low")


def test_an_answer_that_is_cut_off_is_incomplete(api):
    api.backend.play(turn("hm", "So."))
    last = api.named_events(api.respond, max_output_tokens=1)[-1]
    assert (last["type"], last["response"]["incomplete_details"]) == (
        "response.incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [item["status"] for item in last["response"]["output"]] == ["incomplete"]
    assert len(api.prompt(api.respond, max_output_tokens=32000)) + api.backend.requests[-1].max_tokens == 4096


def test_an_overflow_is_told_as_codex_expects(api):
    error = refusal(api.respond(input="7~" * 3000))
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert "maximum context length is 4096 tokens" in error["message"]
    last = api.named_events(api.respond, input="7~" * 3000)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize("failure", ["the logits were not finite", Unavailable("rank 1 died")])
def test_a_failed_stream_ends_with_a_failed_response(api, failure):
    api.backend.play(ids("a"), failure, pause_s=0.01)
    last = EVENT.validate_python(api.named_events(api.respond)[-1])
    assert (last.type, last.response.error.message) == ("response.failed", str(failure))


def test_a_stream_that_waits_says_that_it_is_in_progress(api, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_S", 0.01)
    api.backend.play(HANG)
    with api.stream("POST", "/v1/responses", json={"input": "Hi", "stream": True}) as response:
        names = (line for line in response.iter_lines() if line.startswith("event: "))
        assert [next(names) for _ in range(4)][1:] == ["event: response.in_progress"] * 3


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


BAD = [
    ({"input": None}, "input"),
    ({"input": []}, "input"),
    ({"input": ["Hi"]}, "input[0]"),
    ({"input": [{"content": "Hi"}]}, "input[0].role"),
    ({"input": [{"type": ["message"]}]}, "input[0].type"),
    ({"input": [{"type": "compaction"}]}, "input[0].type"),
    ({"input": [{"type": "item_reference", "id": "rs_1"}]}, "input[0].type"),
    ({"input": [USER | {"content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
    ({"input": [USER | {"content": [{"type": "input_image", "file_id": "a"}]}]}, "input[0].content[0].image_url"),
    (
        {"input": [USER | {"content": [{"type": "input_image", "image_url": "data:,"}]}]},
        "input[0].content[0].image_url",
    ),
    ({"input": [{"type": "function_call", "name": "f", "arguments": {}}]}, "input[0].arguments"),
    ({"input": [{"type": "tool_search_call", "call_id": "a", "arguments": nested(70)}]}, "input[0].arguments"),
    ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input[0].call_id"),
    ({"input": [USER, {"type": "configuration_update", "tools": []}]}, "input[1].tools"),
    ({"previous_response_id": "resp_1"}, "previous_response_id"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"background": True}, "background"),
    ({"prompt": {"id": "a"}}, "prompt"),
    ({"include": ["message.output_text.logprobs"]}, "include"),
    ({"thinking": {"type": "disabled"}}, "thinking"),
    ({"thinking_token_budget": 5}, "thinking_token_budget"),
    ({"instructions": 1}, "instructions"),
    ({"max_output_tokens": -1}, "max_output_tokens"),
    ({"tools": [WEATHER]}, "tools[0].name"),
    ({"tools": [MAPS | {"name": "x" * 257}]}, "tools[0].name"),
    ({"tools": [{"name": "f"}]}, "tools[0].type"),
    ({"tools": [{"type": "web_search", "filters": nested(70)}]}, "tools[0]"),
    ({"tools": [MAPS, TOOL | {"name": "maps__get_weather"}]}, "tools[1].name"),
    ({"tools": [TOOL | {"parameters": {"not": {}}, "strict": True}]}, "tools[0].parameters"),
    ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice.name"),
    ({"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type"),
    ({"reasoning": {"effort": "hard"}}, "reasoning.effort"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format.schema"),
]


@pytest.mark.parametrize(("fields", "param"), BAD, ids=[param for _, param in BAD])
def test_bad_input_is_refused_by_name(api, fields, param):
    error = refusal(api.respond(**fields))
    assert (error["param"], error["message"].startswith(param), api.backend.requests) == (param, True, [])
