"""Golden answers through the real command, real Ray actors and HTTP.

tests/matrix/test_golden_recipes.py has more models, layouts and settings, on real ranks without Ray.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import openai
import pytest

import kimi_launch
from tests.support.deployments.server import served, wait_until
from tests.support.golden import LAYOUTS, LOGIT_TOLERANCE, text_cases

pytestmark = pytest.mark.ray

GREEDY = {"temperature": 0, "max_tokens": 16, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def mini():
    with served("mini") as server:
        yield server


def complete(server, prompt, **fields):
    reply = server.client.post("/v1/completions", json=GREEDY | {"prompt": prompt} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


def assert_golden(choice, case):
    assert choice["token_ids"][:16] == case["greedy"], case["name"]
    assert choice["logprobs"]["token_logprobs"][:16] == pytest.approx(case["logprobs"], abs=LOGIT_TOLERANCE)


def check_at_once(server, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        for (choice,), case in zip(pool.map(lambda case: complete(server, case["prompt"]), cases), cases, strict=True):
            assert_golden(choice, case)


def total(server, counter):
    return sum(replica[counter] for replica in server.status()["replicas"])


@pytest.mark.parametrize("layout", ["TEP2", "DEP4"])
def test_alone_and_all_at_once(mini, layout):
    cases = list(text_cases("mini-k3").values())
    with nullcontext(mini) if layout == "TEP2" else served("mini", *LAYOUTS[layout]) as server:
        assert server.status()["layout"] == layout
        for case in cases:
            assert_golden(*complete(server, case["prompt"], cache_salt=case["name"]), case)
        check_at_once(server, cases)
        predicted = kimi_launch.check("mini", LAYOUTS[layout])
        for rank in server.status()["ranks"]:
            assert rank["weights_bytes"] == rank["predicted_weights_bytes"] == predicted.memory.weights_bytes
            assert rank["cache_bytes"] == rank["predicted_cache_bytes"] == predicted.memory.cache_bytes
            assert rank["cache_tokens"] == predicted.capacity.kv_tokens


def test_a_prefix_comes_back_from_the_host():
    cases, cache = text_cases("mini-k3"), "kv_cache_config={max_tokens: 256, host_cache_size: 16MiB}"

    def cached_tokens():
        reply = server.client.post("/v1/completions", json=GREEDY | {"prompt": cases["len200"]["prompt"]}).json()
        assert_golden(*reply["choices"], cases["len200"])
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with served("mini", *LAYOUTS["DEP4"], cache) as server:
        assert [cached_tokens(), cached_tokens()] == [0, 192]
        complete(server, [[token] * 250 for token in range(4)], max_tokens=1)
        assert cached_tokens() == 192
        tiers = server.status()["cache"]
        assert (tiers["device"]["hit_tokens"], tiers["host"]["hit_tokens"]) == (192, 192)
        assert tiers["host"]["used_bytes"]

        # Three of these fit a replica's pool of four pages, until they grow. Some replica gets at least three.
        crowd = [cases["len63"]] * 12
        for choice, case in zip(complete(server, [case["prompt"] for case in crowd]), crowd, strict=True):
            assert_golden(choice, case)
        assert total(server, "preemptions")


def test_the_openai_client_whole_streamed_and_scored(mini):
    client = openai.OpenAI(base_url=f"{mini.url}/v1", api_key="none")
    fields = {"model": client.models.list().data[0].id, "prompt": "Héllo", "seed": 1, "max_tokens": 24}
    whole = client.completions.create(**fields)
    assert whole.usage.prompt_tokens == 6
    text = whole.choices[0].text
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**fields, stream=True)) == text
    (stopped,) = client.completions.create(**fields, stop=text[3:5]).choices
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(text[3:5])], "stop")

    case = text_cases("mini-k3")["len17"]
    fields |= {"prompt": case["prompt"] + case["greedy"], "max_tokens": 0}
    scores = client.completions.create(**fields, echo=True, logprobs=1).choices[0].logprobs.token_logprobs
    assert scores[0] is None
    assert scores[17:] == pytest.approx(case["logprobs"], abs=LOGIT_TOLERANCE)


def test_a_client_that_leaves_frees_its_cache(mini):
    fields = GREEDY | {"prompt": [1], "max_tokens": 30_000, "stream": True}
    with mini.client.stream("POST", "/v1/completions", json=fields) as reply:
        lines = reply.iter_lines()
        next(lines)
        assert mini.status()["cache"]["device"]["running_bytes"]
    wait_until(lambda: not total(mini, "running") and not mini.status()["cache"]["device"]["running_bytes"])


@pytest.mark.parametrize("layout", ["TEP16", "DEP16"])
def test_sixteen_ranks(layout):
    cases = text_cases("mini-k3")
    with served("mini", *LAYOUTS[layout], f"supervision.keep_weights={layout == 'TEP16'}") as server:
        assert len({rank["pid"] for rank in server.status()["ranks"]}) == 16
        check_at_once(server, [cases["len3"], cases["len17"]])
