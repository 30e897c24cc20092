import threading

import openai
import pytest

from kimi_launch.orchestrator.backend import Unavailable
from tests.orchestrator.server.harness import END_OF_MSG, HANG, served_model, serving, wait_until
from tests.orchestrator.server.test_bad_requests import refusal
from tests.support.chats import CHAT_CASES, WEATHER, closed, gathered, ids, opened

SETTINGS = {"max_seq_len": 4096}
USER = {"role": "user", "content": "Hi"}
TURN = ids("hm", closed("think"), opened("response"), "héllo", closed("response"), closed("message"), END_OF_MSG)


def one_by_one(token_ids):
    return [[token] for token in token_ids]


def test_a_whole_reply_has_openais_shape_and_kimis_usage(api):
    api.backend.play(TURN, cached_tokens=64)
    reply = api.chat(**CHAT_CASES["default"]["request"] | {"model": "mini"}, return_token_ids=True, n=2).json()
    openai.types.chat.ChatCompletion.model_validate(reply)
    prompt = CHAT_CASES["default"]["token_ids"]
    assert reply["prompt_token_ids"] == prompt
    for index, choice in enumerate(reply["choices"]):
        assert choice["message"] == {"role": "assistant", "content": "héllo", "reasoning_content": "hm"}
        assert (choice["index"], choice["finish_reason"], choice["token_ids"]) == (index, "stop", TURN)
    assert reply["usage"] == {
        "prompt_tokens": len(prompt) - 7,
        "completion_tokens": 2 * len(TURN),
        "total_tokens": len(prompt) - 7 + 2 * len(TURN),
        "prompt_tokens_details": {"cached_tokens": 64},
        "completion_tokens_details": {"reasoning_tokens": 4},
    }
    first, second = api.backend.requests
    assert (first.sampling.seed, second.sampling.choice, first.sampling.top_p) == (second.sampling.seed, 1, 0.95)
    assert first.max_tokens == 4096 - len(prompt)


def test_usage_leaves_out_only_a_generation_prompt(api):
    partial = {"messages": [USER, {"role": "assistant", "content": "So", "partial": True}]}
    for fields, uncounted in (({"thinking": {"type": "disabled"}}, 10), (partial, 0)):
        reply = api.chat(**fields, return_token_ids=True, max_completion_tokens=2).json()
        assert reply["usage"]["prompt_tokens"] == len(reply["prompt_token_ids"]) - uncounted
        assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == ("ab", "length")


def test_a_stream_adds_up_and_carries_usage(api):
    api.backend.play(*one_by_one(TURN), pause_s=0.001)
    fields = {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    *chunks, last = api.events(api.chat, stream_options={"include_usage": True}, **fields)
    for chunk in chunks:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk)
    parts, whole = [chunk["choices"][0] for chunk in chunks], api.chat(**fields).json()
    assert parts[0]["delta"]["role"] == "assistant"
    assert gathered(part["delta"] for part in parts) == ("hm", "héllo", [])
    assert (last["choices"], last["usage"], parts[-1]["usage"]) == ([], whole["usage"], whole["usage"])
    assert [token for part in parts for token in part.get("token_ids", [])] == TURN
    assert [chunk.get("prompt_token_ids") for chunk in chunks[:2]] == [whole["prompt_token_ids"], None]
    scores = [entry for part in parts if part["logprobs"] for entry in part["logprobs"]["content"]]
    assert scores == whole["choices"][0]["logprobs"]["content"]
    assert [(entry["token"], entry["bytes"]) for entry in scores[1:3]] == [("m", [109]), ("token_id:260", None)]
    assert [len(entry["top_logprobs"]) for entry in scores] == [2] * len(TURN)


def test_a_stop_string_cuts_content_alone_and_cancels(api):
    api.backend.play(ids("a stop", closed("think"), opened("response"), "b sto"), ids("p c"), HANG)
    choice = api.chat(stop="stop").json()["choices"][0]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == ("a stop", "b ")
    assert (choice["finish_reason"], len(api.backend.cancelled)) == ("stop", 1)


@pytest.mark.parametrize("failure", ["the logits were not finite", Unavailable("rank 1 died")])
def test_a_failed_stream_ends_with_an_error_event(api, failure):
    api.backend.play(ids("a"), failure, pause_s=0.01)
    assert api.events(api.chat)[-1]["error"]["message"] == str(failure)


def dynamic(*tools, **fields):
    return {"messages": [USER, {"role": "system", "tools": list(tools), **fields}]}


def schema(**fields):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {}} | fields}}


def saying(content):
    return {"messages": [USER | {"content": content}]}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


BAD = [
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": "Hi"}, "messages"),
    ({"messages": ["Hi"]}, "messages[0]"),
    ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
    ({"messages": [USER | {"role": "robot"}]}, "messages[0].role"),
    ({"messages": [USER | {"role": "\ud800"}]}, "messages[0].role"),
    ({"messages": [USER | {"role": "a - at `$.name`"}]}, "messages[0].role"),
    ({"messages": [USER | {"name": 1}]}, "messages[0].name"),
    ({"messages": [USER | {"partial": True}]}, "messages[0].partial"),
    ({"messages": [USER | {"tools": [WEATHER]}]}, "messages[0].tools"),
    ({"messages": [{"role": "tool", "content": "1"}]}, "messages[0].tool_call_id"),
    ({"messages": [{"role": "tool", "tool_call_id": "unknown"}]}, "messages[0].tool_call_id"),
    (
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {}}]}]},
        "messages[0].tool_calls[0].function.name",
    ),
    (saying(5), "messages[0].content"),
    (
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "[]" * 10**6}}]}]},
        "messages[0].tool_calls",
    ),
    (saying("x" * 5000), "messages"),
    (saying([{"type": "video_url"}]), "messages[0].content[0].type"),
    (saying([{"type": "text"}]), "messages[0].content[0].text"),
    (saying([{"type": "image_url", "image_url": {}}]), "messages[0].content[0].image_url.url"),
    (saying([{"type": "image_url", "image_url": "data:image/png;base64,AAAA"}]), "messages[0].content[0].image_url"),
    (dynamic(WEATHER, content="Hi"), "messages[1].tools"),
    (dynamic("tool"), "messages[1].tools[0]"),
    (dynamic(WEATHER | {"type": "search"}), "messages[1].tools[0].type"),
    (dynamic(WEATHER | {"function": {"name": "1 a"}}), "messages[1].tools[0].function.name"),
    (dynamic(WEATHER) | {"tools": [WEATHER]}, "messages[1].tools[0].function.name"),
    ({"tools": [WEATHER | {"function": {"name": "f", "parameters": nested(70)}}]}, "tools[0]"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": "any", "tools": [WEATHER]}, "tool_choice"),
    ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice.function.name"),
    ({"response_format": {"type": "xml"}}, "response_format.type"),
    (schema(name=None), "response_format.json_schema.name"),
    (schema(schema=[]), "response_format.json_schema.schema"),
    (schema(schema={"type": "colour"}), "response_format.json_schema.schema"),
    (schema(strict="yes"), "response_format.json_schema.strict"),
    ({"reasoning_effort": "hard"}, "reasoning_effort"),
    ({"thinking": True}, "thinking"),
    ({"thinking": {"type": "on"}}, "thinking.type"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"max_completion_tokens": -1}, "max_completion_tokens"),
    ({"functions": [WEATHER["function"]]}, "functions"),
]


@pytest.mark.parametrize(("fields", "param"), BAD, ids=[param for _, param in BAD])
def test_bad_input_is_refused_by_name(api, fields, param):
    error = refusal(api.chat(**fields))
    assert (error["param"], error["message"].startswith(param), api.backend.requests) == (param, True, [])


def test_a_wrong_word_is_told_the_right_ones(api):
    assert refusal(api.chat(**saying([{"type": "video_url"}])))["message"] == (
        "messages[0].content[0].type: 'video_url' is not known; use one of text, refusal, image_url, image"
    )
    assert refusal(api.chat(tool_choice="any"))["message"].endswith("use one of auto, none, required")


def test_a_field_that_is_not_read_is_not_checked(api):
    answer = {"role": "assistant", "reasoning_content": "hm", "reasoning": {"summary": []}, "partial": "no"}
    messages = [USER | {"tool_calls": 1}, answer, USER]
    assert api.chat(messages=messages, response_format={"type": "text", "json_schema": 1}).is_success


def test_the_bounds_of_a_64_bit_integer_are_taken(api):
    assert api.chat(**schema(schema={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1})).is_success
    assert api.chat(**schema(schema={"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1e308})).is_success


def test_dynamic_tools_satisfy_a_required_call(api):
    assert api.chat(**dynamic(WEATHER), tool_choice="required").is_success
    assert api.backend.requests[0].constraint


def test_each_pad_of_a_completion_takes_an_image(api):
    parts = CHAT_CASES["images"]["request"]["messages"][0]["content"]
    urls = [part["image_url"]["url"] for part in parts[1::2]]
    assert api.complete(prompt=[1, 277, 277, 2], image_data=urls).json()["usage"]["prompt_tokens"] == 8
    assert [(image.start, image.length) for image in api.backend.requests[0].images] == [(1, 2), (3, 4)]
    assert refusal(api.complete(prompt=[277], image_data=urls))["param"] == "image_data"
    assert refusal(api.complete(prompt=[277], image_data=["data:,"]))["param"] == "image_data[0]"


def test_text_and_conversations_are_tokenised_and_read_back(api):
    case = CHAT_CASES["tool_round_trip"]
    request = case["request"] | {"model": None}
    tokens = api.post("/tokenize", json=request).json()
    assert (tokens["tokens"], tokens["count"], tokens["max_model_len"]) == (
        case["token_ids"],
        len(case["token_ids"]),
        4096,
    )
    assert api.post("/detokenize", json={"tokens": tokens["tokens"]}).json() == {"prompt": case["rendered"]}
    assert api.post("/tokenize", json=request | {"add_generation_prompt": False}).json()["tokens"][-1] == END_OF_MSG
    spelled = api.post("/tokenize", json={"prompt": "[EOS]", "return_token_strs": True}).json()
    assert spelled["token_strs"] == list("[EOS]")
    assert refusal(api.post("/tokenize", json={}))["param"] == "prompt"
    assert refusal(api.post("/detokenize", json={"tokens": [512]}))["param"] == "tokens"


def test_a_request_that_is_being_tokenised_holds_up_no_other(monkeypatch):
    model, entered, released = served_model(**SETTINGS), threading.Event(), threading.Event()
    encode = model.tokenizer.encode_parts

    def slow_for_one(text):
        if text == "slow":
            entered.set()
            assert released.wait(10)
        return encode(text)

    monkeypatch.setattr(model.tokenizer, "encode_parts", slow_for_one)
    with serving(model) as api:
        held = threading.Thread(target=api.chat, kwargs=saying("slow"))
        held.start()
        assert entered.wait(10)
        assert api.events(api.chat)[-1]["choices"][0]["finish_reason"] == "length"
        assert len(api.backend.requests) == 1
        released.set()
        held.join()


def test_a_full_queue_answers_429_until_there_is_room():
    with serving(served_model(max_queued=1, **SETTINGS)) as api:
        api.backend.play(ids("a"), HANG)
        with api.stream("POST", "/v1/chat/completions", json={"messages": [USER], "n": 4, "stream": True}):
            assert api.complete(max_tokens=1).is_success
            refused = api.chat(n=2)
            assert (refusal(refused, 429)["code"], refused.headers["retry-after"]) == ("queue_full", "1")
        wait_until(lambda: api.chat(n=5, max_tokens=1).is_success)


def test_a_load_generator_may_send_vllms_usage_options(api):
    """These are the fields that guidellm sends."""
    fields = {"model": "mini", "stop": None, "ignore_eos": True}
    fields["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    chat = api.events(api.chat, messages=messages, max_completion_tokens=3, **fields)
    completion = api.events(max_tokens=3, **fields)
    assert chat[-1]["usage"]["completion_tokens"] == completion[-1]["usage"]["completion_tokens"] == 3
