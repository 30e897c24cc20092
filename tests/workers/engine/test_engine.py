import math
from dataclasses import replace

import pytest
import torch

from kimi_launch.workers.messages import Logprobs, LogprobTable, Request, SamplingParams
from kimi_launch.workers.scheduler.request import PromptScoring
from tests.support.golden import MODELS, text_cases
from tests.support.reference import Reference
from tests.support.workers.engines import complete, greedy, loaded_rank, merge_outputs, settings_for

CASES = text_cases("mini-k3")
# Room for `len700` and little else.
CRAMPED = {
    "max_num_tokens": 301,
    "tokens_per_block": 4,
    "max_seq_len": 720,
    "kv_cache_max_tokens": 720,
    "enable_block_reuse": False,
}
TINY_POOL = {"max_num_tokens": 23, "tokens_per_block": 4, "max_seq_len": 136, "kv_cache_max_tokens": 136}


def poisoned_rank(**changes):
    """No kernel may trust what a page or a slot held before."""
    rank = loaded_rank(settings_for(**changes))
    for array in (array for layer in rank.kv_tensors.arrays.values() for array in layer):
        array.fill_(torch.nan)
    return rank


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, CRAMPED], ids=["roomy", "cramped"])
def test_all_golden_cases_at_once(changes):
    engine = poisoned_rank(**changes).engine()
    outputs = complete(engine, [greedy(i, case["prompt"]) for i, case in enumerate(CASES.values())])
    assert [output.token_ids for output in outputs] == [case["greedy"] for case in CASES.values()]
    assert bool(engine.scheduler.stats.preemptions) == bool(changes)


@pytest.mark.slow
def test_a_one_token_prompt_does_not_inherit_its_slots_state():
    engine = poisoned_rank(max_batch_size=1).engine()
    outputs = complete(engine, [greedy(0, CASES["len17"]["prompt"]), greedy(1, CASES["len1"]["prompt"])])
    assert outputs[1].token_ids == CASES["len1"]["greedy"]


@pytest.mark.slow
def test_a_seeded_answer_survives_batching_chunking_and_preemption():
    sampling = SamplingParams(temperature=0.8, top_p=0.9, seed=11, frequency_penalty=0.4, repetition_penalty=1.2)
    requests = [
        Request(id=i, prompt=CASES["len17"]["prompt"], max_tokens=40, sampling=replace(sampling, choice=i))
        for i in range(4)
    ]
    roomy, cramped = poisoned_rank().engine(), poisoned_rank(**TINY_POOL).engine()
    alone = [complete(roomy, [request])[0].token_ids for request in requests]
    assert [output.token_ids for output in complete(cramped, requests)] == alone
    assert cramped.scheduler.stats.preemptions
    assert len(set(map(tuple, alone))) == 4


@pytest.mark.slow
@pytest.mark.parametrize("max_tokens", [0, 3])
def test_prompt_logprobs_across_chunks_and_a_preemption(max_tokens):
    prompt = CASES["len65"]["prompt"]
    engine = poisoned_rank(**TINY_POOL | {"max_num_tokens": 9}).engine()
    scored = Request(id=1, prompt=prompt, max_tokens=max_tokens, sampling=SamplingParams(logprobs=2), score_prompt=True)
    _, output = complete(engine, [greedy(0, CASES["len64"]["prompt"]), scored])
    assert engine.scheduler.stats.preemptions
    assert (output.token_ids, output.finish_reason) == (CASES["len65"]["greedy"][:max_tokens], "length")
    token_ids = prompt + output.token_ids
    rows = Reference(MODELS["mini-k3"]).logits(token_ids[:-1]).log_softmax(1)
    for logprobs, row, token_id in zip(output.prompt_logprobs + output.logprobs, rows, token_ids[1:], strict=True):
        assert logprobs.chosen == pytest.approx(row[token_id].item(), abs=1e-3)
        assert [top_id for top_id, _ in logprobs.top] == row.topk(2).indices.tolist()


def test_a_prompts_scores_leave_with_each_chunk():
    prompt = CASES["len65"]["prompt"]
    engine = poisoned_rank(**TINY_POOL | {"max_num_tokens": 9}).engine()
    engine.scheduler.add_request(
        Request(id=1, prompt=prompt, max_tokens=1, sampling=SamplingParams(logprobs=2), score_prompt=True)
    )
    rows = []
    while engine.scheduler.has_requests:
        rows += [len(output.prompt_logprobs or []) for output in engine.step()]
    assert sum(rows) == len(prompt) - 1
    assert max(rows) <= 9


def test_scores_that_are_not_finite_never_leave():
    scoring, reported = PromptScoring(0), []
    for chosen in (-1.0, math.nan, -2.0):
        table = LogprobTable(0)
        table.append(Logprobs(chosen, []))
        scoring.add(table)
        reported += scoring.unreported or []
    assert (reported, scoring.finite) == ([Logprobs(-1.0, [])], False)


def test_a_stop_id_is_the_last_token():
    case = CASES["len3"]
    (output,) = complete(poisoned_rank().engine(), [greedy(0, case["prompt"], stop_ids=frozenset(case["greedy"][4:5]))])
    assert (output.token_ids, output.finish_reason) == (case["greedy"][:5], "stop")


@pytest.mark.slow
def test_nan_in_one_state_fails_that_request_alone():
    rank = poisoned_rank()
    engine = rank.engine()
    for index, name in enumerate(["len3", "len17"]):
        engine.scheduler.add_request(greedy(index, CASES[name]["prompt"]))
    outputs = engine.step()
    rank.kv_tensors.arrays[0][1][1] = torch.nan  # layer 0, its states, the first request's slot
    while engine.scheduler.has_requests:
        outputs += engine.step()
    answers = merge_outputs(outputs)
    assert (answers[0].finish_reason, answers[0].token_ids) == ("error", CASES["len3"]["greedy"][:1])
    assert answers[1].token_ids == CASES["len17"]["greedy"]
    assert complete(engine, [greedy(2, CASES["len3"]["prompt"])])[0].token_ids == CASES["len3"]["greedy"]
