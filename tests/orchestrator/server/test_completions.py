import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_launch.workers.messages import SamplingParams
from tests.orchestrator.server.harness import END_OF_MSG, EOS, HANG, OPEN, scores, wait_until


@pytest.fixture
def client(api):
    transport = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{api.base_url}/v1", api_key="none", http_client=transport) as client:
        yield client


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this whole route
def test_the_openai_client_gets_whole_and_streamed_answers(client):
    whole = client.completions.create(model="mini", prompt="Hi", max_tokens=3)
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("abc", "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (2, 3, 5)
    assert whole.usage.prompt_tokens_details.cached_tokens == 0
    *chunks, last = client.completions.create(
        model="mini", prompt="Hi", max_tokens=3, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "abc"
    assert (last.choices, last.usage) == ([], whole.usage)
    assert [(card.id, card.max_model_len) for card in client.models.list()] == [("mini", 64)]
    assert client.models.retrieve("mini").max_model_len == 64
    with pytest.raises(openai.NotFoundError, match="'an/other' is not served"):
        client.models.retrieve("an/other")
    with pytest.raises(openai.NotFoundError, match="mini"):
        client.completions.create(model="other", prompt="Hi")


def test_null_neutral_and_unknown_fields_mean_the_defaults(api):
    for extra in ({}, dict.fromkeys(["model", "temperature", "stop", "n", "suffix"]), {"min_p": 0.0, "x": 1}):
        assert api.choice(**extra)["text"] == "abcdefghijklmnop"
    for request in api.backend.requests:
        assert request.prompt == list(b"Hi")
        assert request.sampling == SamplingParams(temperature=1.0, seed=request.sampling.seed)
    assert len({request.sampling.seed for request in api.backend.requests}) == 3


def test_sampling_fields_reach_the_engine(api):
    fields = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 7,
        "seed": 2**64 - 1,
        "presence_penalty": -1,
        "frequency_penalty": 2,
        "repetition_penalty": 1.1,
        "logprobs": 2,
    }
    api.choice(**fields, logit_bias={"5": -100}, cache_salt="salt", user="someone")
    assert api.backend.requests[0].sampling == SamplingParams(**fields, logit_bias={5: -100})


@pytest.mark.parametrize("top_k", [-1, 0, 2**62])
def test_extreme_values_are_made_safe_for_fp32(api, top_k):
    api.choice(temperature=1e-300, top_p=1e-300, top_k=top_k)
    sampling = api.backend.requests[0].sampling
    assert (sampling.temperature, sampling.top_k) == (0, 0)
    assert 1e-30 < sampling.top_p < 1e-6


@pytest.mark.parametrize("prompts", [["A", "BC"], [[65], [66, 67]]])
def test_n_answers_to_each_prompt(api, prompts):
    reply = api.complete(prompt=prompts, n=2, best_of=2, max_tokens=1, echo=True, seed=3).json()
    assert [(each["index"], each["text"]) for each in reply["choices"]] == [*enumerate(["Aa", "Aa", "BCa", "BCa"])]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 4)
    assert [request.sampling.choice for request in api.backend.requests] == [0, 1, 0, 1]
    assert len({request.id for request in api.backend.requests}) == 4
    chunks = [event["choices"][0] for event in api.events(prompt=prompts, n=2)]
    assert sorted(chunk["index"] for chunk in chunks if chunk["finish_reason"]) == [0, 1, 2, 3]


def test_cached_tokens_count_once_a_prompt_and_never_pass_its_length(api):
    api.backend.play([97], [98], cached_tokens=4)
    fields = {"prompt": [[1] * 9, [2] * 3], "n": 3, "cache_salt": "é" * 1024}
    whole = api.complete(**fields).json()["usage"]
    assert (whole["prompt_tokens"], whole["prompt_tokens_details"]) == (12, {"cached_tokens": 4 + 3})
    assert api.events(**fields, stream_options={"include_usage": True})[-1]["usage"] == whole
    assert {request.cache_salt for request in api.backend.requests} == {"é" * 1024}


def test_the_default_length_is_cut_to_the_room_left(api):
    assert api.choice(prompt=[1] * 61)["text"] == "abc"


@pytest.mark.parametrize(
    ("end", "fields"), [(EOS, {}), (END_OF_MSG, {}), (33, {"stop_token_ids": [33], "ignore_eos": True})]
)
def test_the_stop_token_is_counted_but_not_spelled(api, end, fields):
    api.backend.play([97, OPEN, end, 98])
    choice = api.choice(return_token_ids=True, skip_special_tokens=False, **fields)
    assert (choice["text"], choice["finish_reason"]) == ("a<|open|>", "stop")
    assert (choice["token_ids"], choice["prompt_token_ids"]) == ([97, OPEN, end], list(b"Hi"))
    assert api.complete(**fields).json()["usage"]["completion_tokens"] == 3


def test_ignore_eos_runs_past_end_tokens_without_showing_them(api):
    api.backend.play([97, EOS, END_OF_MSG, 98])
    assert api.choice(ignore_eos=True)["text"] == "ab"


def test_a_stop_string_cuts_the_text_and_cancels_the_request(api):
    api.backend.play(b"one E", b"N", b"D two", HANG)
    choice = api.choice(stop="END", return_token_ids=True)
    assert (choice["text"], choice["finish_reason"]) == ("one ", "stop")
    assert bytes(choice["token_ids"]) == b"one END"
    wait_until(lambda: api.backend.cancelled)


def test_text_is_held_back_while_token_ids_flow(api):
    api.backend.play(b"a<", b"\xc3", b"\xa9<", HANG)
    fields = {"prompt": "Hi", "stream": True, "stop": "<>", "return_token_ids": True}
    with api.stream("POST", "/v1/completions", json=fields) as response:
        first = next(response.iter_lines())
    # All three outputs were waiting, so they share a chunk.
    assert '"text":"a<é"' in first
    assert '"token_ids":[97,60,195,169,60]' in first


def test_echo_scores_the_prompt(api):
    choice = api.choice(prompt=[72, 0xC3, 0xA9, 255], echo=True, logprobs=2, max_tokens=0)
    table = choice["logprobs"]
    assert choice["text"] == "Hé\ufffd"
    assert table["tokens"] == ["H", r"bytes:\xc3", r"bytes:\xa9", r"bytes:\xff"]
    assert table["text_offset"] == [0, 1, 1, 2]
    assert table["token_logprobs"] == [None, *(scores(token, 0).chosen for token in (0xC3, 0xA9, 255))]
    # lm-eval calls a token greedy if its log-probability is the largest in its row.
    first, *rows = table["top_logprobs"]
    greedy = [max(row.values()) == own for row, own in zip(rows, table["token_logprobs"][1:], strict=True)]
    assert (first, greedy, [len(row) for row in rows]) == (None, [False, False, True], [3, 3, 2])


TOKENS = st.sampled_from([*b"ab\xc3\xa9\xe4\xb8", OPEN]) | st.integers(0, 511)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    steps=st.lists(st.lists(TOKENS, min_size=1, max_size=3), min_size=1, max_size=6),
    fields=st.fixed_dictionaries(
        {
            "prompt": st.lists(TOKENS, min_size=1, max_size=4),
            "stop": st.lists(st.text("abé\ufffd<", max_size=3), max_size=3),
            "echo": st.booleans(),
            "skip_special_tokens": st.booleans(),
            "logprobs": st.integers(0, 2),
            "return_token_ids": st.just(True),
        }
    ),
)
def test_a_stream_adds_up_to_the_whole_reply_however_tokens_are_grouped(server, steps, fields):
    server.backend.play([token for step in steps for token in step])
    whole = server.choice(**fields)
    server.backend.play(*steps, pause_s=0.001)
    chunks = [event["choices"][0] for event in server.events(**fields)]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    assert [token for chunk in chunks for token in chunk["token_ids"]] == whole["token_ids"]
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * len(chunks[1:]) + [whole["finish_reason"]]
    for column, expected in whole["logprobs"].items():
        assert [entry for chunk in chunks for entry in chunk["logprobs"][column]] == expected
    for label, offset in zip(whole["logprobs"]["tokens"], whole["logprobs"]["text_offset"], strict=True):
        if len(label) == 1 and offset < len(whole["text"]):
            assert whole["text"][offset] == label
