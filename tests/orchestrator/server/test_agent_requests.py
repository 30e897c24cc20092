"""What agents, browsers and load generators really send to the first routes."""

import importlib.metadata
import json

import pytest

from kimi_launch.orchestrator.server import streaming
from tests.orchestrator.server.harness import HANG, served_model, serving
from tests.orchestrator.server.test_bad_requests import refusal
from tests.support.chats import ids, turn

SETTINGS = {"max_seq_len": 4096}
USER = {"role": "user", "content": "Hi"}


def calling(*calls):
    return {"role": "assistant", "tool_calls": [{"id": id, "function": {"name": name}} for id, name in calls]}


def result(call_id, content="21"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def test_an_overflow_has_the_words_that_agents_know_and_the_requests_size(api):
    long = {"messages": [USER | {"content": "7~" * 3000}]}
    size = api.post("/tokenize", json=long).json()["count"]
    for response, tokens in ((api.chat(**long, stream=True), size), (api.complete(prompt="7~" * 3000), 6000)):
        error = refusal(response)
        assert error["code"] == "context_length_exceeded"
        assert f"maximum context length is 4096 tokens. However, your request has {tokens} input" in error["message"]


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_chats_limit_is_cut_to_the_room(api, name):
    assert len(api.prompt(api.chat, **{name: 32000})) + api.backend.requests[0].max_tokens == 4096


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_a_stream_that_waits_gets_comments(api, monkeypatch, route):
    assert 2 * streaming.KEEP_ALIVE_S <= 15
    monkeypatch.setattr(streaming, "KEEP_ALIVE_S", 0.01)
    api.backend.play(HANG)
    with api.stream("POST", route, json={"messages": [USER], "prompt": "Hi", "stream": True}) as response:
        assert next(response.iter_lines()) == ": keep-alive"


def test_min_p_and_min_tokens_reach_the_engine_and_hold_back_stop_strings(api):
    api.backend.play(ids("a.b.c"))
    assert api.choice(min_p=0.25, min_tokens=3, stop=".")["text"] == "a.b"
    api.backend.play(turn(None, "a.b.c"))
    choice = api.chat(min_p=0.25, min_tokens=3, stop=".", reasoning_effort="none").json()["choices"][0]
    (request,) = api.backend.requests
    assert (choice["message"]["content"], request.sampling.min_p, request.min_tokens) == ("a.b", 0.25, 3)
    assert refusal(api.chat(min_tokens=5, max_tokens=4))["param"] == "min_tokens"


@pytest.mark.parametrize(
    ("sent", "read"),
    [("a\ud83c", "a\ufffd"), ("\udf27\ud83c🌧", "\ufffd\ufffd🌧"), ("\\ud83c\\\udf27", "\\ud83c\\\ufffd")],
    ids=ascii,
)
def test_half_an_emoji_is_read_as_the_replacement_character(api, sent, read):
    def prompts(text):
        messages = [USER | {"content": text}]
        routes = {api.chat: "messages", api.message: "messages", api.respond: "input"}
        return [api.prompt(route, **{field: messages}) for route, field in routes.items()]

    assert prompts(sent) == prompts(read)


def test_half_an_emoji_inside_a_calls_arguments_is_read_so_too(api):
    def prompt(text):
        call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({"x": text})}}
        return api.prompt(api.chat, messages=[USER, {"role": "assistant", "tool_calls": [call]}, result("a")])

    assert prompt("a\ud83c") == prompt("a\ufffd")


def test_a_damaged_history_is_paired_by_id_and_then_by_position(api):
    def prompt(*messages):
        return api.prompt(api.chat, messages=[USER, *messages])

    sound = prompt(calling(("a", "f"), ("b", "g")), result("a", "1"), result("b", "2"))
    assert prompt(calling(("a", "f"), ("b", "g")), result("b", "2"), result("a", "1")) == sound
    assert prompt(calling(("", "f"), ("", "g")), result("", "1"), result("", "2")) == sound
    assert prompt(calling((None, "f"), (None, "g")), result("x", "1"), result("y", "2")) == sound
    assert prompt(calling(("a", "")), result("a"))
    parted = prompt(calling(("a", "sundial")), {"role": "assistant", "content": "Wait."}, USER, result("a"))
    assert bytes(token for token in parted if token < 256).count(b'tool="sundial"') == 2


@pytest.mark.parametrize(
    ("fields", "effort", "budgeted"),
    [
        ({"thinking": {"type": "adaptive"}}, "max", False),
        ({"reasoning": {"effort": "low"}}, "low", False),
        ({"reasoning": {"enabled": False}}, "none", False),
        ({"thinking": {"type": "enabled", "budget_tokens": 8}}, "max", True),
        ({"reasoning": {"max_tokens": 8}}, "max", True),
        ({"thinking_token_budget": -1}, "max", False),
    ],
)
def test_every_switch_for_thinking_is_obeyed(api, fields, effort, budgeted):
    assert api.prompt(api.chat, **fields) == api.prompt(api.chat, reasoning_effort=effort)
    assert (api.backend.requests[0].constraint is not None) == budgeted


def test_only_a_strict_schema_is_refused_for_a_keyword(api):
    def ask(**strict):
        schema = {"type": "string", "pattern": "^(?![.])[a-z.]+$"}
        return api.chat(
            response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **strict}}
        )

    assert (ask().status_code, ask(strict=True).status_code) == (200, 400)


def test_every_chunk_can_carry_the_usage_so_far(api):
    api.backend.play(ids("a"), ids("b"), ids("c"), pause_s=0.01)
    for route in (api.chat, api.complete):
        chunks = api.events(route, stream_options={"include_usage": True, "continuous_usage_stats": True})
        counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
        assert (counts == sorted(counts), counts[0] > 0, counts[-1]) == (True, True, 3)


def test_the_operators_routes_answer(api):
    assert api.get("/version").json() == {"version": importlib.metadata.version("kimi-launch")}
    assert api.post("/reset_prefix_cache", headers={"Origin": "http://localhost:3000"}).status_code == 403
    assert (api.post("/reset_prefix_cache").status_code, api.backend.resets) == (200, 1)


def test_a_model_answers_to_its_aliases_and_its_hub_id():
    def known(*aliases):
        model = served_model(aliases=aliases)
        return [model.answers_to(name) for name in ("mini", "moonshotai/Kimi-K3", "haiku", "other")]

    assert (known(), known("haiku"), known("*")) == ([True, True, False, False], [True, True, True, False], [True] * 4)


def test_only_the_allowed_pages_may_call_and_they_can_read_every_error():
    page = {"Origin": "http://localhost:3000"}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-api-key"}
    with serving(served_model(), api_key="secret", cors_origins=[page["Origin"]]) as api:
        allowed = api.options("/v1/chat/completions", headers=page | asking).raise_for_status().headers
        assert allowed["access-control-allow-origin"] == page["Origin"]
        assert allowed["access-control-allow-headers"] == "authorization,x-api-key"
        refused = api.post("/v1/completions", headers=page)
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, page["Origin"])
        other = api.options("/v1/chat/completions", headers={"Origin": "http://localhost:4000"} | asking)
        assert "access-control-allow-origin" not in other.headers
        assert api.get("/v1/models", headers={"x-api-key": "secret"}).is_success
