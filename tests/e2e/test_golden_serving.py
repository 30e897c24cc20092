"""Golden answers through the real command, real Ray actors and HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import kimi_launch
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from tests.support.configs import odd_k3
from tests.support.deployments.ray_cluster import ray_cluster
from tests.support.deployments.server import served, wait_until
from tests.support.golden import LOGIT_TOLERANCE, MODELS, text_cases
from tests.support.reference import Reference

pytestmark = pytest.mark.slow

LAYOUTS = {
    "one rank": ["tensor_parallel_size=1"],
    "TEP2": ["tensor_parallel_size=2"],
    "TEP4": ["tensor_parallel_size=4"],
    "DEP4": ["tensor_parallel_size=4", "enable_attention_dp=true"],
    "TEP16": ["tensor_parallel_size=16"],
    "DEP16": ["tensor_parallel_size=16", "enable_attention_dp=true"],
}
DEPLOYMENTS = [("mini-k3", name) for name in ("one rank", "TEP4", "DEP4")]
DEPLOYMENTS += [("mini-linear", name) for name in ("one rank", "TEP2")]
# Steps of 37 tokens, and a pool that holds `len700` and nothing beside it.
CRAMPED = ["max_num_tokens=37", "max_seq_len=720", "kv_cache_config={max_tokens: 720, tokens_per_block: 4}"]
GREEDY = {"temperature": 0, "max_tokens": 16, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def serving():
    """Deployments take turns on one Ray cluster, since starting Ray is most of a miniature's launch."""

    def serve(model, layout, *settings):
        overrides = f"model={MODELS.get(model, model)}", *LAYOUTS[layout], *settings
        return served("mini", *overrides, arguments=cluster.flags, env=cluster.credentials)

    with ray_cluster(nodes=1) as cluster:
        yield serve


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


@pytest.mark.parametrize(("model", "layout"), DEPLOYMENTS)
def test_alone_and_all_at_once(serving, model, layout):
    cases = list(text_cases(model).values())
    with serving(model, layout) as server:
        for case in cases:
            assert_golden(*complete(server, case["prompt"], cache_salt=case["name"]), case)
        check_at_once(server, cases)
        predicted = kimi_launch.check("mini", LAYOUTS[layout], model=MODELS[model])
        for rank in server.status()["ranks"]:
            assert rank["weights_bytes"] == rank["predicted_weights_bytes"] == predicted.memory.weights_bytes
            assert rank["cache_bytes"] == rank["predicted_cache_bytes"] == predicted.memory.cache_bytes
            assert rank["cache_tokens"] == predicted.capacity.kv_tokens


@pytest.mark.parametrize(("model", "layout"), DEPLOYMENTS)
def test_in_small_chunks_and_under_preemption(serving, model, layout):
    cases = text_cases(model)
    with serving(model, layout, *CRAMPED, "kv_cache_config.enable_block_reuse=false") as server:
        check_at_once(server, list(cases.values()))
        # On each replica eleven of these fill the pool, and must then grow.
        crowd = [cases[name] for name in ("len63", "len64", "len65")] * 4 * len(server.status()["replicas"])
        for choice, case in zip(
            complete(server, [case["prompt"] for case in crowd], max_tokens=24), crowd, strict=True
        ):
            assert_golden(choice, case)
        assert total(server, "preemptions")


@pytest.mark.parametrize(("layout", "dcp_size"), [("one rank", 1), ("TEP4", 1), ("TEP4", 2), ("TEP4", 4), ("DEP4", 1)])
def test_a_prefix_comes_back_from_the_host(serving, layout, dcp_size):
    case, cache = text_cases("mini-k3")["len200"], "kv_cache_config={max_tokens: 256, host_cache_size: 16MiB}"

    def cached_tokens():
        reply = server.client.post("/v1/completions", json=GREEDY | {"prompt": case["prompt"]}).json()
        assert_golden(*reply["choices"], case)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    with serving("mini-k3", layout, cache, f"decode_context_parallel_size={dcp_size}") as server:
        assert [cached_tokens(), cached_tokens()] == [0, 192]
        complete(server, [[token] * 250 for token in range(len(server.status()["replicas"]))], max_tokens=1)
        assert cached_tokens() == 192
        tiers = server.status()["cache"]
        assert (tiers["device"]["hit_tokens"], tiers["host"]["hit_tokens"]) == (192, 192)
        assert tiers["host"]["used_bytes"]


def test_through_the_triton_kernels(serving):
    cases = text_cases("mini-k3")
    with serving("mini-k3", "TEP2", "kernels.backend=triton", "max_num_tokens=48") as server:
        assert set(server.status()["kernels"].values()) == {"triton"}
        check_at_once(server, [cases["len1"], cases["len65"]])


def test_odd_shapes_and_dummy_weights(serving, tmp_path):
    """Dummy weights are the generated checkpoint's, so the reference can read them from there."""
    write_random_checkpoint(odd_k3(), tmp_path / "whole")
    (tmp_path / "config.json").write_text(json.dumps(odd_k3()))
    prompt = list(range(400, 515))
    with serving(tmp_path, "TEP2", "load_format=dummy", "max_layers=4") as server:
        (choice,) = complete(server, prompt)
    Reference(tmp_path / "whole", 4).check_greedy(prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


@pytest.fixture(scope="module")
def mini():
    with served("mini") as server:
        yield server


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
    """Last of all, when the other worker has ended: Ray cannot start beside sixteen ranks on two cores."""
    cases = text_cases("mini-k3")
    with served("mini", *LAYOUTS[layout]) as server:
        assert len({rank["pid"] for rank in server.status()["ranks"]}) == 16
        check_at_once(server, [cases["len3"], cases["len17"]])
