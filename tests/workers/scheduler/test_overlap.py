"""Steps that are planned before the last one's tokens are known."""

from dataclasses import replace

import pytest
import torch

from kimi_launch.workers.messages import Request, SamplingParams
from tests.support.golden import text_cases
from tests.support.workers.engines import complete, greedy, loaded_rank, settings_for

CASES = text_cases("mini-linear")
PAGE = 4


def engine_with(**changes):
    engine = loaded_rank(settings_for("mini-linear", tokens_per_block=PAGE, cache_events="full", **changes)).engine()
    start, plans = engine.runner.start, []
    engine.runner.start = lambda plan: (plan.runs_model and plans.append(plan)) or start(plan)
    return engine, plans


def cache_contents(engine):
    engine.step()
    engine.step()
    states = engine.runner.kv_tensors.arrays[0][1]
    nodes = engine.scheduler.kv_cache_manager.block_pool.tree.nodes()
    digests = {node.digest(block) for node in nodes for block in range(node.start, node.end)}
    return digests, {node.digest(node.end - 1): states[node.slot] for node in nodes if node.slot}


@pytest.mark.slow
@pytest.mark.parametrize("stop_at", range(5, 5 + PAGE))
def test_a_step_past_a_stop_token_leaves_no_trace(stop_at):
    """The stop token falls on each place of a page, the last included, where its step would make a checkpoint."""
    case, other = CASES["len17"], CASES["len3"]
    stopping = greedy(0, case["prompt"], stop_ids=frozenset([case["greedy"][stop_at]]))
    caches = []
    for overlap in (True, False):
        engine, plans = engine_with(disable_overlap_scheduler=not overlap)
        outputs = complete(engine, [stopping, greedy(1, other["prompt"])])
        assert [output.token_ids for output in outputs] == [case["greedy"][: stop_at + 1], other["greedy"]]
        assert (
            any(
                len(case["prompt"]) + stop_at in plan.decode_positions[1:]
                for plan in plans
                if len(plan.decode_slots) == 2
            )
            == overlap
        )
        caches.append(cache_contents(engine))
    assert caches[0][0] == caches[1][0]
    torch.testing.assert_close(caches[0][1], caches[1][1], rtol=0, atol=1e-5)


def test_steady_decoding_runs_ahead_and_takes_no_step_past_a_length_limit():
    engine, plans = engine_with()
    complete(engine, [greedy(0, CASES["len3"]["prompt"], 9), greedy(1, CASES["len17"]["prompt"], 5)])
    assert [(len(plan.decode_slots), plan.ahead) for plan in plans[1:]] == [(2, True)] * 4 + [(1, True)] * 4


def test_a_step_that_is_done_is_committed_before_the_next_is_planned():
    engine, plans = engine_with()
    del engine.runner.is_done
    engine.runner.start = lambda plan, start=engine.runner.start: (step := start(plan)).read() and step
    complete(engine, [greedy(0, CASES["len3"]["prompt"], 9)])
    assert [plan.ahead for plan in plans] == [False] * 9


def test_an_arrival_waits_for_one_step_at_most():
    engine, plans = engine_with()
    engine.scheduler.add_request(greedy(0, CASES["len3"]["prompt"]))
    for _ in range(3):
        engine.step()
    plans.clear()
    (output,) = complete(engine, [greedy(1, CASES["len17"]["prompt"])])
    assert (len(plans[0].prefills), output.token_ids) == (1, CASES["len17"]["greedy"])


def test_min_tokens_keeps_the_overlap_and_ends_on_time():
    engine, plans = engine_with()
    eager = SamplingParams(logit_bias={40: 50.0})
    request = Request(id=0, prompt=[3, 5], max_tokens=20, min_tokens=6, sampling=eager, stop_ids=frozenset([40]))
    (output,) = complete(engine, [request])
    assert (output.token_ids.index(40), output.finish_reason) == (6, "stop")
    assert sum(plan.ahead for plan in plans) >= 5


def test_penalties_and_noise_do_not_depend_on_the_overlap():
    sampling = SamplingParams(temperature=0.9, top_p=0.9, frequency_penalty=0.8, repetition_penalty=1.3, logprobs=2)
    requests = [Request(id=i, prompt=[i, 5], max_tokens=9 + i, sampling=replace(sampling, seed=i)) for i in range(3)]
    overlapped, serial = (
        complete(engine_with(disable_overlap_scheduler=not overlap)[0], requests) for overlap in (True, False)
    )
    assert overlapped == serial
