"""The limits on scoring, and replies that are too long to be encoded at once."""

import asyncio
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_launch.orchestrator.monitoring.monitor import Monitor
from kimi_launch.orchestrator.server import body, json_pieces, streaming
from kimi_launch.orchestrator.server.fields import MAX_SCORING_PROMPT_TOKENS, max_scored_tokens
from kimi_launch.orchestrator.server.json_pieces import batches, encode_pieces, long_array, long_string
from kimi_launch.orchestrator.server.openai.completions.reply import CompletionReply
from kimi_launch.orchestrator.server.queue import RequestQueue
from kimi_launch.orchestrator.server.streaming import GeneratedResponse
from tests.orchestrator.server.harness import OPEN, ScriptedBackend, scores, served_model

SETTINGS = {"max_seq_len": 2**20}
MODEL = served_model(**SETTINGS)
LABEL = MODEL.vocabulary.label


def text_ids(characters, seed):
    """Control tokens and characters of up to four bytes, so that some lie across the border of two pieces."""
    spellings = [[OPEN], *(list(each.encode()) for each in 'a"\\\n\0é中🙂')]
    return [token for each in random.Random(seed).choices(spellings, k=characters) for token in each]


def text_of(token_ids):
    return bytes(token for token in token_ids if token != OPEN).decode(errors="ignore")


def expected_choice(index, prompt, answer):
    token_ids = prompt + answer
    rows = [(token, scores(token, 3)) for token in token_ids[1:]]
    return {
        "index": index,
        "text": text_of(token_ids),
        "logprobs": {
            "tokens": [LABEL(token) for token in token_ids],
            "token_logprobs": [None, *(row.chosen for _, row in rows)],
            "top_logprobs": [None, *({LABEL(i): p for i, p in [*row.top, (token, row.chosen)]} for token, row in rows)],
            "text_offset": [len(text_of(token_ids[:end])) for end in range(len(token_ids))],
        },
        "finish_reason": "length",
        "token_ids": answer,
        "prompt_token_ids": prompt,
    }


def added_up(chunks):
    first, *rest = chunks
    for chunk in rest:
        assert (first["finish_reason"], chunk["prompt_token_ids"]) == (None, None)
        first["finish_reason"] = chunk["finish_reason"]
        for field in ("text", "token_ids"):
            first[field] += chunk[field]
        for column, entries in chunk["logprobs"].items():
            first["logprobs"][column] += entries
    return first


@pytest.mark.parametrize("stream", [False, True])
def test_long_echoes_are_scored_once_and_come_whole_with_every_answer(api, stream):
    prompts, answer = [text_ids(1300, seed=0), [97], text_ids(100, seed=1)], text_ids(400, seed=2)
    api.backend.play(answer[:1], answer[1:600], answer[600:], pause_s=0.002)
    fields = {"prompt": prompts, "n": 2, "echo": True, "logprobs": 3, "max_tokens": 9999, "return_token_ids": True}
    if stream:
        chunks = [event["choices"][0] for event in api.events(**fields)]
        choices = [added_up([chunk for chunk in chunks if chunk["index"] == index]) for index in range(6)]
    else:
        choices = api.complete(**fields).json()["choices"]
    assert choices == [expected_choice(index, prompts[index // 2], answer) for index in range(6)]
    assert [request.score_prompt for request in api.backend.requests] == [True, False] * 3


def test_a_long_chat_has_the_entries_that_its_tokens_get_in_short_chunks(api):
    answer, fields = text_ids(200, seed=3), {"logprobs": True, "top_logprobs": 2, "return_token_ids": True}
    answer = [token for token in answer if token != OPEN]
    api.backend.play(*(answer[first : first + 5] for first in range(0, len(answer), 5)), pause_s=0.001)
    chunks = [event["choices"][0] for event in api.events(api.chat, **fields)]
    entries = [entry for chunk in chunks if chunk["logprobs"] for entry in chunk["logprobs"]["content"]]
    assert [entry["bytes"] for entry in entries] == [[token] for token in answer]
    choices = api.chat(n=2, **fields).json()["choices"]
    assert [choice["index"] for choice in choices] == [0, 1]
    for choice in choices:
        assert (choice["logprobs"]["content"], choice["token_ids"]) == (entries, answer)
        assert choice["message"]["reasoning_content"] == text_of(answer)


def test_long_texts_go_through_tokenize_and_detokenize(api):
    text = text_of(text_ids(5000, seed=4))
    reply = api.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (reply["tokens"], reply["token_strs"]) == (list(text.encode()), list(map(LABEL, text.encode())))
    assert api.post("/detokenize", json={"tokens": reply["tokens"]}).json() == {"prompt": text}


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_reply_leaves_in_small_writes_with_other_work_and_no_keep_alive_between(monkeypatch, stream):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_S", 0)
    fields = {"prompt": [97] * 3000, "n": 2, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
    incoming, writes, turns = [{"type": "http.request", "body": json.dumps(fields).encode()}], [], 0

    async def receive():
        nonlocal turns
        while not incoming:
            turns += 1
            await asyncio.sleep(0)
        return incoming.pop()

    async def send(message):
        if message.get("body", b":").lstrip(b":") not in (b"", b" keep-alive\n\n"):
            writes.append((turns, message["body"]))
        sent.extend(message.get("body", b""))

    sent = bytearray()
    monitor = Monitor(ScriptedBackend(), "mini")
    response = GeneratedResponse(monitor, RequestQueue(2), lambda body: CompletionReply(body, MODEL))
    asyncio.run(response({"type": "http", "headers": []}, receive, send))
    assert max(len(data) for _, data in writes) < 2 * json_pieces.BATCH_BYTES < len(sent) / 10
    assert len({turn for turn, _ in writes}) >= len(writes) - 2
    documents = [each.removeprefix(b"data: ") for each in sent.split(b"\n\n") if b"{" in each]
    assert [len(choice["text"]) for each in documents for choice in json.loads(each)["choices"]] == [3001] * 2


def test_a_short_reply_states_its_length(api):
    response = api.complete(n=2, logprobs=1, echo=True)
    assert int(response.headers["content-length"]) == len(response.content)


@pytest.mark.parametrize("logprobs", [0, 20])
def test_a_completion_may_score_up_to_the_limit(api, logprobs):
    api.backend.play([97])
    limit, n = max_scored_tokens(logprobs), 32
    max_tokens = limit // n - 1
    prompt = [97] * (limit - n * max_tokens)  # It counts once, and only if it is echoed.
    fields = {"n": n, "logprobs": logprobs, "max_tokens": max_tokens}
    assert api.complete(prompt=prompt, echo=True, **fields).status_code == 200
    assert api.complete(prompt=[*prompt, 97], **fields).status_code == 200
    refusal = api.complete(prompt=[*prompt, 97], echo=True, **fields)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "logprobs")
    assert f"may score {limit + 1} tokens" in refusal.text
    assert f"the limit is {limit}; lower n" in refusal.text


def test_the_longest_prompt_may_be_scored_in_full_but_not_three_of_them(api):
    prompt = "a" * (2**20 - 1)
    fields = {"prompt": prompt, "n": 3, "echo": True, "logprobs": 20, "max_tokens": 1}
    assert len(CompletionReply(json.dumps(fields).encode(), MODEL).choices) == 3
    refusal = api.complete(prompt=[prompt] * 3, logprobs=0)
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "prompt")
    assert f"{MAX_SCORING_PROMPT_TOKENS} tokens in all" in refusal.text


def test_a_chats_default_length_is_cut_to_the_limit_and_a_given_one_is_refused(api):
    def budget(**fields):
        api.chat(**fields).raise_for_status()
        return api.backend.requests[-1].max_tokens

    scored, most = {"logprobs": True, "top_logprobs": 20}, max_scored_tokens(20) // 64
    assert budget(**scored) == budget(n=64) == 131072
    assert budget(n=64, **scored) == budget(n=64, max_tokens=most, **scored) == most < 131072
    for field in ("max_tokens", "max_completion_tokens", "min_tokens"):
        refusal = api.chat(n=64, **scored, **{field: most + 1})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "logprobs")


VALUES = st.recursive(
    st.none() | st.integers(-(2**63), 2**63 - 1) | st.text('a,[]"\0%é', max_size=4),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text("a,\0", max_size=2), inner, max_size=3),
)


def made_long(value):
    if isinstance(value, dict):
        return {name: made_long(each) for name, each in value.items()}
    if isinstance(value, list):
        return long_array(list(map(made_long, run)) for run in (value[:2], [], value[2:]))
    return long_string(["", *value]) if isinstance(value, str) else value


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(VALUES)
def test_pieces_add_up_to_the_same_bytes(value):
    writes = batches(encode_pieces(made_long(value), b"<%b>"))
    assert b"".join(data for data, _ in writes) == b"<%b>" % streaming.encode_json(value)


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(VALUES, st.lists(st.lists(st.integers(0, 999))), st.sampled_from([None, 1]))
def test_a_body_that_is_parsed_in_slices_reads_the_same(value, prompts, indent):
    members = {"any": [value], "nested": prompts, "flat": [token for prompt in prompts for token in prompt]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body, "_MANY_VALUES", 0)
        patch.setattr(body, "_PARSED_AT_ONCE", 3)
        assert body.parse_object(json.dumps(members, indent=indent).encode()) == members
