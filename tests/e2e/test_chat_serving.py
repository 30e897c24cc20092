"""The official clients against the demo: nano-k3 on two ranks."""

import asyncio
import json

import agents
import anthropic
import httpx
import openai
import pydantic
import pytest

from kimi_launch.orchestrator.cli import main
from tests.orchestrator.workloads.stand_in import as_text, line
from tests.support.chats import CHAT_CASES, WEATHER, gathered
from tests.support.deployments.server import served

pytestmark = pytest.mark.ray

PAD = 1536 + 21
GREEDY = {"model": "kimi-k3", "temperature": 0, "max_completion_tokens": 200}


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def demo():
    with served("demo") as server:
        yield server


@pytest.fixture(scope="module")
def client(demo):
    with openai.OpenAI(base_url=f"{demo.url}/v1", api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def chat(client):
    return client.chat.completions


def test_a_streamed_answer_thinks_first_and_equals_the_whole_one(chat):
    request = GREEDY | {"messages": [user("Repeat: the river is cold")]}
    chunks = list(chat.create(**request, stream=True, stream_options={"include_usage": True}))
    reasoning, content, calls = gathered(chunk.choices[0].delta.model_dump() for chunk in chunks[:-1])
    whole = chat.create(**request)
    assert (content, calls, chunks[-2].choices[0].finish_reason) == ("the river is cold", [], "stop")
    assert (whole.choices[0].message.reasoning_content, whole.choices[0].message.content) == (reasoning, content)
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens


def test_a_tool_is_called_and_its_result_is_used(chat):
    messages = [user("What is the weather in Paris?")]
    with chat.stream(**GREEDY, messages=messages, tools=[WEATHER]) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny, 21 C"}]
    reply = chat.create(**GREEDY, messages=messages, tools=[WEATHER])
    assert (reply.choices[0].finish_reason, "21" in reply.choices[0].message.content) == ("stop", True)
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_a_named_tool_is_called_whatever_the_question(chat):
    parameters = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    lamp = {
        "type": "function",
        "function": {"name": "lamp", "parameters": parameters | {"additionalProperties": False}},
    }
    named = {"type": "function", "function": {"name": "lamp"}}
    reply = chat.create(**GREEDY, messages=[user("Hello")], tools=[WEATHER, lamp], tool_choice=named)
    call = reply.choices[0].message.tool_calls[0].function
    assert (call.name, json.loads(call.arguments) in ({"on": True}, {"on": False})) == ("lamp", True)


def test_an_answer_follows_a_schema_that_the_model_never_saw(chat):
    class Switches(pydantic.BaseModel):
        left: bool
        right: bool

    reply = chat.parse(**GREEDY | {"temperature": 1}, seed=1, n=3, messages=[user("Hello")], response_format=Switches)
    assert [type(choice.message.parsed) for choice in reply.choices] == [Switches] * 3


def test_a_partial_answer_is_continued(chat):
    messages = [user("Repeat: the river is cold"), {"role": "assistant", "content": "the river", "partial": True}]
    assert chat.create(**GREEDY, messages=messages, reasoning_effort="none").choices[0].message.content == " is cold"


def test_images_reach_the_model(chat):
    def first_logprob(part):
        request = GREEDY | {"max_completion_tokens": 1, "logprobs": True, "extra_body": {"return_token_ids": True}}
        reply = chat.create(**request, messages=[user([part])])
        return reply.choices[0].logprobs.content[0].logprob, reply.prompt_token_ids.count(PAD)

    wide, tall = CHAT_CASES["images"]["request"]["messages"][0]["content"][1::2]
    (first, wide_pads), (second, tall_pads) = first_logprob(wide), first_logprob(tall)
    assert (first != second, wide_pads, tall_pads) == (True, 2, 4)
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\]\.content\[0\]\.image_url\.url"):
        first_logprob({"type": "image_url", "image_url": {"url": wide["image_url"]["url"][:80]}})


class Report(pydantic.BaseModel):
    sunny: bool


QUESTION = "What is the weather in Paris?"
PICTURE = CHAT_CASES["images"]["request"]["messages"][0]["content"][1]["image_url"]["url"]


def test_anthropics_sdk_completes_a_round_trip_with_reasoning_an_image_and_a_schema(demo):
    function = WEATHER["function"]
    tool = {"name": function["name"], "description": function["description"], "input_schema": function["parameters"]}
    request = {"model": "kimi-k3", "max_tokens": 32000, "tools": [tool], "extra_body": {"temperature": 0}}
    messages = [user(QUESTION)]
    with anthropic.Anthropic(base_url=demo.url, api_key="none", max_retries=0) as claude:
        with claude.messages.stream(**request, messages=messages, thinking={"type": "adaptive"}) as stream:
            first = stream.get_final_message()
        thinking, call = first.content
        assert (first.stop_reason, bool(thinking.thinking), call.input) == ("tool_use", True, {"city": "Paris"})

        source = {"type": "base64", "media_type": "image/png", "data": PICTURE.partition(",")[2]}
        found = [{"type": "text", "text": "sunny, 21 C"}, {"type": "image", "source": source}]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": found}
        messages += [{"role": "assistant", "content": first.content}, user([result])]
        with claude.messages.stream(**request, messages=messages, output_format=Report) as stream:
            second = stream.get_final_message()
    assert (second.stop_reason, type(second.parsed_output), second.content[0].type) == ("end_turn", Report, "thinking")
    assert second.usage.cache_read_input_tokens > 0


def test_openais_sdk_completes_the_same_round_trip_with_responses(client):
    request = {"model": "kimi-k3", "temperature": 0, "tools": [{"type": "function", **WEATHER["function"]}]}
    items = [user(QUESTION)]
    with client.responses.stream(**request, input=items) as stream:
        first = stream.get_final_response()
    reasoning, call = first.output
    assert (bool(reasoning.content[0].text), json.loads(call.arguments)) == (True, {"city": "Paris"})

    found = [{"type": "input_text", "text": "sunny, 21 C"}, {"type": "input_image", "image_url": PICTURE}]
    items += [*first.output, {"type": "function_call_output", "call_id": call.call_id, "output": found}]
    with client.responses.stream(**request, input=items, text_format=Report) as stream:
        second = stream.get_final_response()
    assert (second.status, type(second.output_parsed), second.output[0].type) == ("completed", Report, "reasoning")
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_the_agents_sdk_runs_a_tool(demo):
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        asked.append(city)
        return "sunny, 21 C"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{demo.url}/v1", api_key="none", max_retries=0) as client:
            model, greedy = agents.OpenAIResponsesModel("kimi-k3", client), agents.ModelSettings(temperature=0)
            agent = agents.Agent(name="Kimi", model=model, model_settings=greedy, tools=[get_weather])
            result = agents.Runner.run_streamed(agent, QUESTION, run_config=agents.RunConfig(tracing_disabled=True))
            async for _ in result.stream_events():
                pass
            return result.final_output

    assert ("21" in asyncio.run(run()), asked) == (True, ["Paris"])


def test_a_reset_empties_the_prefix_cache(demo, chat):
    def cached():
        reply = chat.create(**GREEDY, messages=[user(QUESTION)], tools=[WEATHER])
        return reply.usage.prompt_tokens_details.cached_tokens

    cached()
    assert cached() > 0
    httpx.post(f"{demo.url}/reset_prefix_cache", trust_env=False).raise_for_status()
    assert cached() == 0


def test_thinking_ends_at_its_budget_and_an_answer_at_no_less_than_min_tokens(chat):
    reply = chat.create(**GREEDY, messages=[user("Hello")], extra_body={"thinking": {"budget_tokens": 2}})
    assert (reply.usage.completion_tokens_details.reasoning_tokens, bool(reply.choices[0].message.content)) == (2, True)
    assert chat.create(**GREEDY, messages=[user("Hello")], extra_body={"min_tokens": 90}).usage.completion_tokens >= 90


def test_bench_replays_a_trace_from_cold_each_time_and_runs_agents(demo, tmp_path, capsys):
    def bench(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(["bench", demo.url, "--json", *map(str, arguments)])
        assert stopped.value.code == 0
        return json.loads(capsys.readouterr().out)

    trace = tmp_path / "trace.jsonl"
    trace.write_text(as_text([line(0, 600, 5, [1, 2]), line(1, 1 << 20, 5, list(range(2048)))]))
    for _ in range(2):
        requests = bench("--trace", trace)["requests"]
        assert [(each["cached_tokens"], each["output_tokens"], each["outcome"]) for each in requests] == [
            (0, 5, "answered"),
            (0, 0, "refused"),
        ]
    lengths = ["--system-tokens", 520, "--own-tokens", 0, "--tool-tokens", 10, "--answer-tokens", 3, "--sigma", 0]
    report = bench("--agents", 2, *lengths, "--context-tokens", 800, "--pause", 0, "--duration", 3)
    assert report["hit_rate_by_tier"] == {"device": pytest.approx(report["hit_rate"]), "host": 0}
    assert (report["hit_rate"] > 0.5, report["preemptions"], report["deployment"]["gpus"]) == (True, 0, 2)
