"""Golden answers from a recipe, through preflight and on real ranks. tests/e2e/ adds Ray and HTTP to a few of these."""

import json

import pytest

import kimi_launch
from kimi_launch.kernels.registry.operators import NUMBA_OPERATORS
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from tests.support.configs import odd_k3
from tests.support.golden import LAYOUTS, MINI_K31, MODELS, text_cases
from tests.support.reference import Reference
from tests.support.workers.engines import assert_golden, greedy
from tests.support.workers.ranks import running_ranks

pytestmark = pytest.mark.slow

# Steps of 37 tokens, and a pool that holds `len700` and nothing beside it.
CRAMPED = ["max_num_tokens=37", "max_seq_len=720", "kv_cache_config={max_tokens: 720, tokens_per_block: 4}"]
IN_TRITON = "kernels={backend: triton, self_check: false}"  # The interpreted self-check is slow, and has its own tests.
WITHOUT_RAY = [("mini-k3", "one rank"), ("mini-k3", "TEP4"), ("mini-linear", "one rank"), ("mini-linear", "TEP2")]


def deployment_of(model, layout, *settings):
    recipe = read_recipe("mini", [f"model={MODELS.get(model, model)}", *LAYOUTS[layout], *settings])
    return prepare(require_feasible(recipe)[0])


def check_at_once(ranks, cases, max_tokens=16):
    outputs = ranks.complete([greedy(i, case["prompt"], max_tokens) for i, case in enumerate(cases)])
    for output, case in zip(outputs, cases, strict=True):
        assert_golden(output, case)


@pytest.mark.parametrize(("model", "layout"), WITHOUT_RAY)
def test_alone_and_all_at_once(model, layout):
    cases, deployment = list(text_cases(model).values()), deployment_of(model, layout)
    report, budget = kimi_launch.check("mini", LAYOUTS[layout], model=MODELS[model]), deployment.budget
    predicted = report.memory.weights_bytes, report.memory.cache_bytes, report.capacity.kv_tokens
    assert (budget.weights_bytes, budget.memory.cache_bytes, budget.capacity.kv_tokens) == predicted
    with running_ranks(deployment.settings) as ranks:
        for status in ranks.take_statuses():
            assert (status.weights_bytes, status.cache_bytes, status.cache_tokens) == predicted
        for case in cases:
            assert_golden(*ranks.complete([greedy(0, case["prompt"], cache_salt=case["name"])]), case)
        check_at_once(ranks, cases)


@pytest.mark.parametrize(("model", "layout"), [*WITHOUT_RAY, ("mini-k3", "DEP4")])
def test_in_small_chunks_and_under_preemption(model, layout):
    cases = text_cases(model)
    settings = deployment_of(model, layout, *CRAMPED, "kv_cache_config.enable_block_reuse=false").settings
    with running_ranks(settings) as ranks:
        check_at_once(ranks, list(cases.values()))
        # On each replica eleven of these fill the pool, and must then grow.
        crowd = [cases[name] for name in ("len63", "len64", "len65")] * 4 * settings.parallel_config.dp_size
        check_at_once(ranks, crowd, max_tokens=36)
    assert any(load.preemptions for load in ranks.loads)


@pytest.mark.parametrize("layout", ["TEP4", "DEP4"])
def test_the_suffix_automaton_keeps_the_golden_answers(layout):
    drafting = "speculative_config={decoding_type: SA, max_draft_len: 3, backoff: false}"
    with running_ranks(deployment_of("mini-k3", layout, drafting).settings) as ranks:
        check_at_once(ranks, list(text_cases("mini-k3").values()))
    assert any(load.drafted_tokens for load in ranks.loads)


@pytest.mark.numba
@pytest.mark.parametrize(
    ("model", "layout", "changes"),
    [
        ("mini-linear", "one rank", CRAMPED),
        ("mini-k3", "TEP2", ["speculative_config={decoding_type: SA, max_draft_len: 3, backoff: false}"]),
    ],
)
def test_through_the_numba_kernels_and_their_tapes(model, layout, changes):
    with running_ranks(deployment_of(model, layout, *changes).settings) as ranks:
        for status in ranks.take_statuses():
            assert {name for name, backend in status.kernels.items() if backend == "numba"} == set(NUMBA_OPERATORS)
            assert (status.self_check, status.kernel_fallbacks) == ("passed", ())
            assert status.graphs
        check_at_once(ranks, list(text_cases(model).values()))


@pytest.mark.triton
def test_through_the_triton_kernels():
    cases = text_cases("mini-k3")
    settings = deployment_of("mini-k3", "TEP2", IN_TRITON, "max_num_tokens=48").settings
    with running_ranks(settings) as ranks:
        assert {backend for status in ranks.take_statuses() for backend in status.kernels.values()} == {"triton"}
        check_at_once(ranks, [cases["len1"], cases["len65"]])


@pytest.mark.triton
def test_sparse_attention_through_the_triton_kernels():
    changes = IN_TRITON, "decode_context_parallel_size=2", "max_num_tokens=48"
    with running_ranks(deployment_of(MINI_K31, "TEP2", *changes).settings) as ranks:
        case = text_cases("mini-k31")["len65"]
        check_at_once(ranks, [case | {key: case[key][:3] for key in ("greedy", "logprobs")}], max_tokens=3)


def test_odd_shapes_and_dummy_weights(tmp_path):
    """Dummy weights are the generated checkpoint's, so the reference can read them from there."""
    write_random_checkpoint(odd_k3(), tmp_path / "whole")
    (tmp_path / "config.json").write_text(json.dumps(odd_k3()))
    prompt = list(range(400, 515))
    with running_ranks(deployment_of(tmp_path, "TEP2", "load_format=dummy", "max_layers=4").settings) as ranks:
        (output,) = ranks.complete([greedy(0, prompt)])
    Reference(tmp_path / "whole", 4).check_greedy(prompt, output.token_ids, [each.chosen for each in output.logprobs])
