"""Simulations of several instances, and of prefill and decode apart."""

from benchmarks.common.simulated import inputs_of
from kimi_launch.orchestrator.simulator.simulation import simulate
from kimi_launch.orchestrator.workloads.trace import Trace, TraceReplay, TraceRequest

APART = "disaggregation={prefill: {}, decode: {}, min_remote_tokens: 2048}"


def served(requests, *overrides):
    """Each request is its time in seconds, its prompt's first block, and the lengths of its prompt and answer."""
    lines = [
        TraceRequest(at_s, prompt, answer, list(range(first, first + -(-prompt // 512))), 0)
        for at_s, first, prompt, answer in requests
    ]
    return simulate(inputs_of(["tep16_gb200", *overrides]), TraceReplay(Trace("a trace", lines)))


def test_two_instances_prefill_two_prompts_at_once():
    prompts = [(0, 0, 30_000, 1), (0, 100, 30_000, 1)]
    lone, one, two = served(prompts[:1]), served(prompts), served(prompts, "instances=2")
    lone_s, one_s, two_s = (each.figures.first_token_s["p99"] for each in (lone, one, two))
    assert two_s < 1.05 * lone_s < 0.6 * one_s


def test_a_prompt_that_is_prefilled_apart_does_not_hold_up_a_stream():
    requests = [(0, 0, 100, 100), (0.2, 100, 16_000, 2)]
    together, apart = served(requests), served(requests, APART)
    assert apart.figures.longest_gap_s["p99"] < together.figures.longest_gap_s["p99"] / 2
    assert any("The prefill side took 1 prompt," in note for note in apart.notes)


def test_what_is_handed_over_is_no_cache_hit_and_the_next_turn_finds_it():
    report = served([(0, 0, 8193, 2), (5, 0, 8192 + 600, 2)], APART)
    assert report.run.counters["handed_over_requests"] == 1
    assert report.figures.hit_rate == 8192 / (8193 + 8192 + 600)
