import anthropic
import pytest

from kimi_launch.orchestrator.backend import Unavailable
from kimi_launch.orchestrator.server import streaming
from tests.orchestrator.server.harness import HANG, served_model, serving
from tests.support.chats import WEATHER, called, closed, ids, opened, turn

SETTINGS = {"max_seq_len": 4096}
USER = {"role": "user", "content": "Hi"}
CITY = WEATHER["function"]["parameters"]
TOOL = {"name": "get_weather", "description": WEATHER["function"]["description"], "input_schema": CITY}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}}
CLOCK_FUNCTION = {"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}


def text(words):
    return {"type": "text", "text": words}


def said(role, *blocks, **fields):
    return {"role": role, "content": list(blocks), **fields}


def using(call_id="a"):
    return {"type": "tool_use", "id": call_id, "name": "get_weather", "input": {"city": "Paris"}}


def result(content, call_id="a"):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


def refusal(response, status=400):
    assert response.status_code == status, response.text
    anthropic.types.ErrorResponse.model_validate(response.json())
    return response.json()["error"]


def test_a_whole_reply_has_anthropics_shape(api):
    answer = turn("hm", "Let me see.", called("get_weather", city="Paris"), called("clock", 2))
    api.backend.play(answer, cached_tokens=64)
    reply = anthropic.types.Message.model_validate(api.message(tools=[TOOL, CLOCK]).json())
    thinking, words, first, second = reply.content
    assert (thinking.thinking, bool(thinking.signature), words.text) == ("hm", True, "Let me see.")
    assert [(each.name, each.input) for each in (first, second)] == [("get_weather", {"city": "Paris"}), ("clock", {})]
    assert (reply.stop_reason, first.id != second.id) == ("tool_use", True)
    counted = api.message("/count_tokens", tools=[TOOL, CLOCK], max_tokens=None).json()["input_tokens"]
    usage = reply.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (counted - 64, 64, len(answer))


@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_tool_runner_sends_the_whole_conversation_once_its_thread_is_refused(api, stream):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        return "sunny"

    answer = turn("hm", "So.", called("get_weather", city="Paris"))
    api.backend.play(answer)
    with anthropic.Anthropic(base_url=str(api.base_url), api_key="none", max_retries=0) as client:
        client.beta.messages.tool_runner(
            model="mini", max_tokens=1000, messages=[USER], tools=[get_weather], max_iterations=2, stream=stream
        ).until_done()
    first, second = (request.prompt for request in api.backend.requests)
    assert second[: len(first) + len(answer)] == first + answer


def test_a_stream_has_anthropics_events_in_order(api):
    api.backend.play(turn("hm", "So.", called("get_weather", city="Paris")), cached_tokens=64)
    events = api.named_events(api.message, tools=[TOOL])
    start, stop = "content_block_start", "content_block_stop"
    assert [event.get("delta", {}).get("type") or event["type"] for event in events] == [
        *("message_start", start, "thinking_delta", "signature_delta", stop),
        *(start, "text_delta", stop, start, "input_json_delta", stop, "message_delta", "message_stop"),
    ]
    assert [event["index"] for event in events if event["type"] == start] == [0, 1, 2]
    assert events[0]["message"]["usage"]["cache_read_input_tokens"] == 64


def test_a_stream_that_waits_is_pinged(api, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_S", 0.01)
    api.backend.play(HANG)
    with api.stream("POST", "/v1/messages", json={"messages": [USER], "max_tokens": 9, "stream": True}) as response:
        names = (line for line in response.iter_lines() if line.startswith("event: "))
        assert [next(names) for _ in range(3)] == ["event: message_start", "event: ping", "event: ping"]


def test_each_way_of_stopping_is_named(api):
    def ending(answer, **fields):
        api.backend.play(answer)
        reply = api.message(**fields).json()
        return reply["stop_reason"], reply["stop_sequence"], reply["content"][-1].get("text")

    assert ending(turn("END", "one END two"), stop_sequences=["x", "END"]) == ("stop_sequence", "END", "one ")
    assert ending(turn("", "done")) == ("end_turn", None, "done")
    assert ending(turn("", "")) == ("end_turn", None, "")
    calling = turn("", "So.", called("get_weather", city="Paris"))
    assert ending(calling, max_tokens=calling.index(ord("P"))) == ("max_tokens", None, "So.")


def test_arguments_that_are_no_object_reach_the_client_inside_one(api):
    for given, wanted in (('{"a": [1,\n2]}', {"a": [1, 2]}), ("[1,", {"INVALID_JSON": "[1,"})):
        call = ids(opened("call", tool="clock", index="1"), opened("json"), given, closed("json"), closed("call"))
        api.backend.play(turn("", "", call))
        assert api.message(tools=[CLOCK]).json()["content"][0]["input"] == wanted


@pytest.mark.parametrize(
    ("failure", "kind"), [("the logits were not finite", "api_error"), (Unavailable("rank 1 died"), "overloaded_error")]
)
def test_a_failed_stream_ends_with_an_error_event(api, failure, kind):
    api.backend.play(ids("a"), failure, pause_s=0.01)
    event = api.named_events(api.message)[-1]
    assert event.pop("request_id")
    assert event == {"type": "error", "error": {"type": kind, "message": str(failure)}}


def test_an_overflow_has_anthropics_words_and_can_be_counted(api):
    long = {"messages": [USER | {"content": "7~" * 3000}], "thinking": {"type": "disabled"}}
    counted = api.message("/count_tokens", **long).json()["input_tokens"]
    for stream in (False, True):
        message = refusal(api.message(**long, stream=stream))["message"]
        assert message == f"prompt is too long: {counted + 10} tokens > 4096 maximum"  # 10 open the answer
    assert len(api.prompt(api.message, max_tokens=32000)) + api.backend.requests[0].max_tokens == 4096


def test_the_billing_block_is_dropped(api):
    plain = api.prompt(api.message, system="Be brief.")
    assert api.prompt(api.message, system=[text("x-anthropic-billing-header: cch=1a;"), text("Be brief.")]) == plain
    assert api.prompt(api.message, system="x-anthropic-billing-header: cch=2b;\nBe brief.") == plain
    assert api.prompt(api.message, system=[text("x-anthropic-billing-header: cch=3c;")]) == api.prompt(api.message)


def test_a_system_message_stays_where_it_is_until_it_is_cleared(api):
    note = {"role": "system", "content": "Mind the date."}
    in_place = api.prompt(api.chat, messages=[USER, note])
    assert api.prompt(api.message, messages=[USER, note]) == in_place
    passing = said("system", text("Mind the date.") | {"cache_control": {}}, clear_at="next_user_message")
    assert api.prompt(api.message, messages=[USER, passing]) == in_place
    assert api.prompt(api.message, messages=[USER, passing, USER]) == api.prompt(api.chat, messages=[USER, USER])


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, "max"),
        ({"thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "medium"}}, "high"),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none"),
        ({"thinking": {"type": "between_tools"}}, "none"),
        (
            {"messages": [USER, said("system", output_config={"effort": "low"})], "output_config": {"effort": "max"}},
            "low",
        ),
    ],
)
def test_thinking_and_effort_are_those_of_a_chat(api, fields, effort):
    assert api.prompt(api.message, **fields) == api.prompt(api.chat, reasoning_effort=effort)


def test_a_budget_is_enforced_only_if_it_can_be_reached(api):
    for budget in (999, 1000):
        api.message(thinking={"type": "enabled", "budget_tokens": budget}, max_tokens=1000)
    assert [request.constraint is None for request in api.backend.requests] == [False, True]


def test_a_found_tool_is_declared_after_the_results_and_keeps_the_prefix(api):
    first = api.prompt(api.message, tools=[TOOL])
    reference = {"type": "tool_reference", "tool_name": "clock"}
    results = said("user", result([reference]), result("21", "b"))
    messages = [USER, said("assistant", using(), using("b")), results]
    second = api.prompt(api.message, tools=[TOOL, CLOCK | {"defer_loading": True}], messages=messages)
    calls = [{"id": each, "function": {"name": "get_weather", "arguments": {"city": "Paris"}}} for each in "ab"]
    chat = [
        USER,
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "clock\n"},
        {"role": "tool", "tool_call_id": "b", "content": "21"},
        {"role": "system", "tools": [CLOCK_FUNCTION]},
    ]
    assert (second[: len(first)], second) == (first, api.prompt(api.chat, tools=[WEATHER], messages=chat))


def test_tools_are_added_and_removed_in_place(api):
    by_name = {"type": "tool_reference", "name": "clock"}
    added = api.prompt(api.chat, messages=[USER, {"role": "system", "tools": [CLOCK_FUNCTION]}])
    for tool, tools in (
        (by_name, [CLOCK | {"defer_loading": True}]),
        ({"type": "tool_definition", "definition": CLOCK}, []),
    ):
        addition = said("system", {"type": "tool_addition", "tool": tool})
        assert api.prompt(api.message, tools=tools, messages=[USER, addition, addition]) == added
    removed = [USER, addition, said("system", {"type": "tool_removal", "tool": by_name})]
    assert b"`clock` is no longer available" in bytes(
        token for token in api.prompt(api.message, messages=removed) if token < 256
    )
    assert "at least one tool" in refusal(api.message(messages=removed, tool_choice={"type": "any"}))["message"]


def test_what_anthropic_hosts_is_skipped(api):
    hosted = [{"type": "redacted_thinking", "data": "x"}, {"type": "server_tool_use"}]
    search = {"type": "tool_search_tool_regex_20251119", "name": "search"}
    given = {"messages": [USER, said("assistant", *hosted, text("So.")), USER], "metadata": {}, "context_management": 1}
    plain = api.prompt(api.message, messages=[USER, said("assistant", text("So.")), USER], tools=[CLOCK])
    assert api.prompt(api.message, **given, tools=[SEARCH, search, CLOCK | {"defer_loading": True}]) == plain


def test_a_last_assistant_message_is_continued(api):
    start = {"role": "assistant", "content": "So"}
    assert api.prompt(api.message, messages=[USER, start]) == api.prompt(
        api.chat, messages=[USER, start | {"partial": True}]
    )


def test_documents_are_read_as_text_and_a_pdf_cannot_stop_a_conversation(api):
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain."}}
    assert api.prompt(api.message, messages=[said("user", document)]) == api.prompt(
        api.chat, messages=[said("user", text("Notes\n"), text("Rain.\n"))]
    )
    assert api.message(messages=[USER, said("assistant", using()), said("user", result([PDF]))]).is_success


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


BAD = [
    ({"max_tokens": None}, "max_tokens"),
    ({"max_tokens": "9"}, "max_tokens"),
    ({"messages": None}, "messages"),
    ({"messages": [], "system": "Hi"}, "messages"),
    ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role"),
    ({"messages": [{"role": "user"}]}, "messages[0].content"),
    ({"messages": [said("user", "Hi")]}, "messages[0].content[0]"),
    ({"messages": [said("user", {"type": ["text"]})]}, "messages[0].content[0].type"),
    ({"messages": [said("user", {"text": "Hi"})]}, "messages[0].content[0].type"),
    ({"messages": [said("user", using())]}, "messages[0].content[0].type"),
    ({"messages": [said("user", PDF)]}, "messages[0].content[0].source"),
    ({"messages": [said("user", result("21"))]}, "messages[0].content[0].tool_use_id"),
    ({"messages": [said("user", result([{"type": "text"}]))]}, "messages[0].content[0].content[0].text"),
    ({"messages": [said("user", {"type": "image", "source": {"type": "file"}})]}, "messages[0].content[0].source.type"),
    ({"messages": [said("user", PDF | {"type": "image"})]}, "messages[0].content[0].source.data"),
    ({"messages": [said("assistant", using() | {"input": "{}"})]}, "messages[0].content[0].input"),
    ({"messages": [said("assistant", using() | {"input": nested(70)})]}, "messages[0].content[0].input"),
    ({"system": [{"type": "image"}]}, "system[0].type"),
    ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
    ({"tools": [CLOCK, CLOCK]}, "tools[1].name"),
    ({"tools": [CLOCK | {"input_schema": nested(70)}]}, "tools[0]"),
    ({"tools": [CLOCK | {"input_schema": {"not": {}}, "strict": True}]}, "tools[0].input_schema"),
    ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice.name"),
    ({"tool_choice": {"type": "tool"}}, "tool_choice.name"),
    ({"tool_choice": "auto"}, "tool_choice"),
    ({"thinking": {"type": "on"}}, "thinking.type"),
    ({"output_config": {"effort": "hard"}}, "output_config.effort"),
    ({"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "output_config.format.schema"),
    ({"output_format": {"type": "json_schema", "schema": nested(70)}}, "output_format.schema"),
    ({"stop_sequences": "x"}, "stop_sequences"),
    ({"mcp_servers": [{}]}, "mcp_servers"),
    ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
    ({"response_format": {"type": "json_object"}}, "response_format"),
    ({"compaction": {"type": "summarize"}}, "compaction"),
    ({"reasoning": {"effort": "low"}}, "reasoning"),
    ({"thinking_token_budget": 5}, "thinking_token_budget"),
    ({"n": 2}, "n"),
]


@pytest.mark.parametrize(("fields", "param"), BAD, ids=[param for _, param in BAD])
def test_bad_input_is_refused_by_name(api, fields, param):
    error = refusal(api.message(**fields))
    assert (error["type"], error["message"].partition(": ")[0]) == ("invalid_request_error", param)
    assert not api.backend.requests


def test_every_other_failure_has_anthropics_shape(api):
    assert refusal(api.post("/v1/messages", content=b"{"))["type"] == "invalid_request_error"
    assert refusal(api.message(model="claude"), 404)["type"] == "not_found_error"
    assert refusal(api.message("/count_tokens", model="claude"), 404)["type"] == "not_found_error"
    assert "/v1/messages" in refusal(api.post("/v1/v1/messages"), 404)["message"]
    api.backend.play(Unavailable("the ranks are restarting"))
    assert refusal(api.message(stream=True), 503)["type"] == "overloaded_error"


def test_the_sdk_sends_its_key_and_lists_the_model():
    with serving(served_model(**SETTINGS), api_key="secret") as api:
        assert refusal(api.message(), 401)["type"] == "authentication_error"
        with anthropic.Anthropic(base_url=str(api.base_url), api_key="secret", max_retries=0) as client:
            (model,) = client.models.list()
            anthropic.types.ModelInfo.model_validate(model.to_dict())
            assert (model.id, client.messages.count_tokens(model="mini", messages=[USER]).input_tokens > 0) == (
                "mini",
                True,
            )
