"""Preflight's verdicts on several instances, and on prefill and decode apart."""

import json

import pytest

from kimi_launch import RecipeError, check
from kimi_launch.orchestrator.preflight.plan import make_plan
from kimi_launch.orchestrator.preflight.reading import read_input
from kimi_launch.orchestrator.preflight.terminal import describe
from kimi_launch.orchestrator.recipe import read_recipe

TEP16 = {"model": "moonshotai/Kimi-K3", "cluster": {"gpu": "gb300"}, "tensor_parallel_size": 16}
APART = TEP16 | {
    "disaggregation": {"prefill": {"tensor_parallel_size": 8, "pipeline_parallel_size": 2}, "decode": {"instances": 3}}
}
PREFILL, DECODE = "disaggregation.prefill.", "disaggregation.decode."


def typed(changes):
    return [f"{key}={json.dumps(value)}" for key, value in changes.items()]


def test_instances_multiply_the_ranks_and_nodes_and_not_a_ranks_memory():
    one, four = check(TEP16), check(TEP16, ["instances=4"])
    assert (four.ok, four.layout, four.instances, four.ranks, four.nodes) == (True, "4 x TEP16", 4, 64, 16)
    assert (four.memory, four.capacity) == (one.memory, one.capacity)


def test_each_side_has_its_own_budget():
    report = check(APART)
    prefill, decode = report.sides
    found = [(side.role, side.instances, side.layout) for side in report.sides]
    assert (report.ok, report.ranks, found) == (True, 64, [("prefill", 1, "TEP8xPP2"), ("decode", 3, "TEP16")])
    assert prefill.memory.weights_bytes < decode.memory.weights_bytes == check(TEP16).memory.weights_bytes
    assert "KV transfers" in {item.name for item in decode.memory.items}
    assert [line.split(":")[0] for line in describe(report)[1:3]] == ["prefill 1 x TEP8xPP2", "decode  3 x TEP16"]


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        (PREFILL + "kv_cache_config.dtype=fp8", "fp8 on the prefill side and auto on the decode side"),
        (DECODE + "kv_cache_config.tokens_per_block=32", "64 on the prefill side and 32 on the decode side"),
        (PREFILL + "max_seq_len=4096", "max_seq_len is 4096 on the prefill side"),
        (PREFILL + "enable_chunked_prefill=false", "prompts of different lengths"),
        (DECODE + "speculative_config={decoding_type: DSpark, max_draft_len: 7}", "the same drafter's context rows"),
        (DECODE + "model=mini-k3", "set model at the top level"),
        (PREFILL + "server.port=9000", "set server at the top level"),
    ],
)
def test_sides_that_cannot_exchange_a_cache_are_refused_with_ways_out(override, reason):
    (problem,) = check(APART, [override]).problems
    assert (problem.code, reason in problem.message) == ("disaggregation", True), problem.message
    assert "disaggregation" not in problem.remedies[0].set  # The first one keeps the sides.
    assert all(check(APART, [override, *typed(remedy.set)]).ok for remedy in problem.remedies)


def test_the_suffix_automaton_needs_nothing_of_the_prefill_side():
    assert check(APART, [DECODE + "speculative_config={decoding_type: SA, max_draft_len: 3}"]).ok


def test_a_sides_problem_names_it_and_its_remedy_changes_only_it():
    (problem,) = check(APART, [DECODE + "tensor_parallel_size=20"]).problems
    assert problem.message.startswith("on the decode side, 96 heads do not divide")
    assert all(key.startswith(DECODE) for key in problem.remedies[0].set)


def test_a_top_level_key_that_both_sides_set_gets_a_warning():
    (warning,) = check(APART, [DECODE + "tensor_parallel_size=16"]).warnings
    assert (warning.code, warning.message.endswith("tensor_parallel_size")) == ("overridden", True)


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        (DECODE + "tp_size=8", "did you mean disaggregation.decode.tensor_parallel_size"),
        (PREFILL + "instances=0", "disaggregation.prefill.instances is '0'"),
        ("disaggregation.transport=mooncake", "'auto', 'nixl' or 'torch'"),
    ],
)
def test_what_cannot_be_read(override, complaint):
    with pytest.raises(RecipeError, match=complaint):
        read_recipe(APART, [override])


@pytest.mark.parametrize(
    ("gpu", "prefill", "decode", "nodes"),
    [("cpu", 1, 2, 1), ("cpu", 4, 2, 1), ("b200", 2, 4, 1), ("b200", 4, 8, 3), ("gb300", 2, 4, 3)],
)
def test_sides_of_different_sizes_share_a_node_if_no_stage_is_cut(gpu, prefill, decode, nodes):
    sizes = [f"{PREFILL}tensor_parallel_size={prefill}", f"{DECODE}tensor_parallel_size={decode}"]
    report = check("mini", sizes, gpu=gpu)
    assert (report.nodes, [each for each in report.problems if each.code == "topology"]) == (nodes, [])


def test_too_many_ranks_in_all_are_refused():
    (problem,) = check(TEP16, ["instances=1000"]).problems
    assert (problem.code, "16,000 ranks" in problem.message) == ("topology", True)


def test_the_event_ports_of_both_sides_replicas_must_exist():
    assert check(APART, ["kv_events.endpoint=tcp://127.0.0.1:65532"]).ok
    assert "each of 4 replicas" in check(APART, ["kv_events.endpoint=tcp://127.0.0.1:65533"]).problems[0].message


def test_plan_offers_instances_where_the_heads_do_not_divide():
    recipe = read_recipe({"cluster": {"gpu": "b200"}, "tensor_parallel_size": 64, "max_seq_len": 131072})
    plan = make_plan(read_input(recipe)[0])
    (best,) = (option for option in plan.layouts if option.layout == plan.best)
    report = check(best.recipe)
    assert (plan.best, report.ok, report.instances, report.ranks) == ("4 x TEP8xPP2", True, 4, 64)
