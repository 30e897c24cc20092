"""Drafting changes no answer, whatever is drafted."""

from collections import Counter
from dataclasses import replace
from itertools import count

import pytest
import torch

from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.drafters import drafter_config, write_drafter
from tests.support.golden import LOGIT_TOLERANCE, MODELS, golden_tensors, text_cases
from tests.support.workers.engines import assert_same, complete, greedy, loaded_rank, settings_for
from tests.support.workers.matchers import Rising
from tests.support.workers.ranks import running_ranks

pytestmark = pytest.mark.slow

K = 4
CASES = text_cases("mini-k3")
DRAFTING = {"max_draft_len": K, "draft_backoff": False}


def script(engine, texts):
    """Draft the true continuation, wrong from a place that moves on by one each time. Returns the tally of those."""
    turns, tally, planner = count(), Counter(), engine.scheduler.draft_planner
    note = planner.note_verified

    def drafts(drafting):
        known, right = drafting.token_ids, next(turns) % (K + 1)
        text = next(text for text in texts if text[: len(known)] == known)
        return [token ^ (at >= right) for at, token in enumerate(text[len(known) :][:K])]

    def note_verified(drafting, drafted, accepted):
        tally[accepted] += 1
        note(drafting, drafted, accepted)

    planner.drafts, planner.note_verified = drafts, note_verified
    return tally


def assert_golden(outputs, cases):
    for output, case in zip(outputs, cases, strict=True):
        assert output.token_ids == case["greedy"], case["name"]
        assert [scores.chosen for scores in output.logprobs] == pytest.approx(case["logprobs"], abs=LOGIT_TOLERANCE)


def plain_and_scripted(requests, matchers=None, **changes):
    expected = complete(loaded_rank(settings_for(**changes)).engine(matchers), requests)
    engine = loaded_rank(settings_for(**DRAFTING | changes)).engine(matchers)
    tally = script(engine, [each.prompt + output.token_ids for each, output in zip(requests, expected, strict=True)])
    assert_same(complete(engine, requests), expected)
    return expected, engine, tally


@pytest.mark.parametrize("model", MODELS)
def test_every_accepted_count_gives_the_golden_logits_beside_prefills(model):
    cases = [case for case in text_cases(model).values() if case["name"] in ("len1", "len17", "len63", "len65")]
    engine = loaded_rank(settings_for(model, **DRAFTING, tokens_per_block=4, max_num_tokens=24)).engine()
    tally = script(engine, [case["prompt"] + case["greedy"] for case in cases])
    start, mixed = engine.runner.start, []
    engine.runner.start = lambda plan: mixed.append(plan.verifies and plan.prefills) or start(plan)
    everything = SamplingParams(logprobs=512)
    outputs = complete(
        engine, [replace(greedy(i, case["prompt"]), sampling=everything) for i, case in enumerate(cases)]
    )
    assert_golden(outputs, cases)
    assert (set(tally), any(mixed)) == (set(range(K + 1)), True)
    for output, case in zip(outputs, cases, strict=True):
        logprobs = torch.tensor([[value for _, value in sorted(scores.top)] for scores in output.logprobs])
        expected = golden_tensors(model)[f"{case['name']}.logits"].log_softmax(dim=1)
        torch.testing.assert_close(logprobs, expected, rtol=0, atol=LOGIT_TOLERANCE)


@pytest.mark.parametrize("names", [["len17"], ["len3", "len17"]], ids=["alone", "together"])
def test_nan_from_a_rejected_draft_reaches_no_answer(names):
    cases, rank = [CASES[name] for name in names], loaded_rank(settings_for(**DRAFTING))
    texts, engine = [case["prompt"] + case["greedy"] for case in cases], rank.engine()
    embedding = engine.runner.model.embedding.embedding
    embedding[sorted(set(range(len(embedding))).difference(*texts))] = torch.nan
    tally = script(engine, texts)
    assert_golden(complete(engine, [greedy(i, case["prompt"]) for i, case in enumerate(cases)]), cases)
    assert set(tally) == set(range(K + 1))


@pytest.mark.parametrize("tokens_per_block", [1, 3, 8])
def test_a_second_turn_resumes_from_accepted_tokens_alone(tokens_per_block):
    requests = [greedy(n, CASES["len17"]["prompt"][:n], max_tokens=n + 8) for n in range(9, 15)]
    changes = {"tokens_per_block": tokens_per_block, "max_layers": 4}
    answers, engine, tally = plain_and_scripted(requests, **changes)
    del engine.scheduler.draft_planner.drafts
    turns = [greedy(each.id, each.prompt + answer.token_ids, 4) for each, answer in zip(requests, answers, strict=True)]
    outputs = complete(engine, turns)
    assert_same(outputs, complete(loaded_rank(settings_for(**changes)).engine(), turns))
    assert [output.cached_tokens for output in outputs] == [
        (len(t.prompt) - 1) // tokens_per_block * tokens_per_block for t in turns
    ]
    assert set(tally) == set(range(K + 1))


def test_seeds_penalties_stop_tokens_and_limits_hold_inside_a_run():
    few = dict.fromkeys(range(40, 46), 12.0)  # so that the penalties have repeats to act on
    samplings = [
        SamplingParams(temperature=1.0, seed=5, top_p=0.9, top_k=50),
        SamplingParams(logit_bias=few, frequency_penalty=1.5),
        SamplingParams(logit_bias=few, presence_penalty=2.0, repetition_penalty=1.3, temperature=0.7, seed=1),
    ]
    requests = [
        Request(id=i, prompt=[i + 1, 7, 9], max_tokens=30 + i, sampling=replace(sampling, logprobs=0))
        for i, sampling in enumerate(samplings)
    ]
    answers, _, tally = plain_and_scripted(requests, max_layers=4)
    assert tally[K]
    stopping = [
        replace(requests[0], id=at, stop_ids=frozenset(answers[0].token_ids[at : at + 1])) for at in range(5, 11)
    ]
    engine = loaded_rank(settings_for(**DRAFTING, max_layers=4)).engine()
    script(engine, [requests[0].prompt + answers[0].token_ids])
    for request, output in zip(stopping, complete(engine, stopping), strict=True):
        end = answers[0].token_ids.index(*request.stop_ids) + 1
        assert (output.token_ids, output.finish_reason) == (answers[0].token_ids[:end], "stop")


def test_min_tokens_and_min_p_hold_inside_a_run():
    sampling = SamplingParams(temperature=1.0, min_p=0.3, logit_bias={40: 50.0}, logprobs=0)
    requests = [
        Request(id=n, prompt=[n, 7, 9], max_tokens=30, min_tokens=n, sampling=sampling, stop_ids=frozenset([40]))
        for n in range(1, 4 + K)
    ]
    answers, _, tally = plain_and_scripted(requests, max_layers=4)
    assert [answer.token_ids.index(40) for answer in answers] == [request.min_tokens for request in requests]
    assert sum(accepted * times for accepted, times in tally.items())


def test_a_grammar_holds_inside_a_run():
    requests = [greedy(1, [5, 6], 40, constraint="rising"), greedy(2, [8, 9], 40)]
    _, _, tally = plain_and_scripted(requests, Rising, max_layers=2)
    assert tally[K] > 2


def scripted_on_the_leader(rank):
    make = rank.engine

    def engine(matchers):
        script(made := make(matchers), [case["prompt"] + case["greedy"] for case in CASES.values()][::-1])
        return made

    rank.engine = engine


@pytest.mark.parametrize(
    "layout", [ParallelConfig(2, 2, dcp_size=2), ParallelConfig(2, 2, dp_size=2)], ids=["DCP2", "DEP2"]
)
def test_scripted_runs_on_two_ranks(layout):
    cases = [CASES[name] for name in ("len17", "len63", "len65")]
    with running_ranks(
        settings_for(**DRAFTING, parallel_config=layout, tokens_per_block=4), scripted_on_the_leader
    ) as ranks:
        assert_golden(ranks.complete([greedy(i, case["prompt"]) for i, case in enumerate(cases)]), cases)
        assert 0 < ranks.load.accepted_tokens < ranks.load.drafted_tokens


@pytest.fixture(scope="module")
def dspark(tmp_path_factory):
    config = drafter_config(read_config(MODELS["mini-linear"]))
    folder = write_drafter(config, tmp_path_factory.mktemp("drafter"))
    return {"drafter": read_drafter_config(folder), "drafter_checkpoint": folder}


def spoil_scratch(rank, scheduler):
    """NaN in every row that a running request has not kept, in both groups, and in all of KDA's records."""
    size = rank.settings.tokens_per_block
    for blocks in (state.blocks for state in scheduler.running.values()):
        for position in range(blocks.num_computed_tokens, len(blocks.pages) * size):
            for arrays in rank.kv_tensors.arrays.values():
                if len(arrays) == 1:
                    arrays[0][blocks.pages[position // size], position % size] = torch.nan
    for records in rank.kv_tensors.all_records:
        records.fill_(torch.nan)


def test_no_scratch_row_reaches_the_host_or_a_later_request_and_restored_rows_draft_alike(dspark, monkeypatch):
    monkeypatch.setattr("kimi_launch.workers.runner.spec_decode.dspark_proposer.MIN_CONFIDENCE", 0.0)
    limits = {"tokens_per_block": 4, "max_seq_len": 96, "kv_cache_max_tokens": 96, "host_cache_size": 2**22}
    rank = loaded_rank(settings_for("mini-linear", **DRAFTING, **dspark, **limits, disable_overlap_scheduler=True))
    engine, cases = rank.engine(), text_cases("mini-linear")
    rank.runner.offload_worker.host.zero_()
    step, finish, proposals = engine.step, engine.runner.finish, []

    def spoiling_step():
        outputs = step()
        spoil_scratch(rank, engine.scheduler)
        return outputs

    def recording_finish(started):
        sampled = finish(started)
        proposals.extend(sampled.drafts.values())
        return sampled

    engine.step, engine.runner.finish = spoiling_step, recording_finish
    case, others = cases["len63"], [cases["len64"], cases["len65"]]
    script(engine, [each["prompt"] + each["greedy"] for each in (case, *others)])
    assert_golden(complete(engine, [greedy(0, case["prompt"])]), [case])
    assert_golden(complete(engine, [greedy(1 + i, each["prompt"]) for i, each in enumerate(others)]), others)
    del engine.scheduler.draft_planner.drafts

    def second_turn(**fields):
        proposals.clear()
        (output,) = complete(engine, [greedy(3, case["prompt"] + case["greedy"], 8, **fields)])
        return output, list(proposals)

    restored, restored_drafts = second_turn()
    assert (restored.cached_tokens, engine.scheduler.stats.host_hit_tokens) == (76, 76)
    computed, computed_drafts = second_turn(cache_salt="cold")
    assert_same([restored], [computed])
    assert restored_drafts == computed_drafts != []
    host = rank.runner.offload_worker.host.view(torch.float32)
    assert host.any()
    assert host.isfinite().all()


def test_rows_written_while_nobody_drafts_are_those_written_at_once(dspark):
    def draft_rows(proposing):
        rank = loaded_rank(
            settings_for("mini-linear", **DRAFTING, **dspark, tokens_per_block=8, kv_cache_max_tokens=1024)
        )
        engine = rank.engine()
        planner = engine.scheduler.draft_planner
        planner.plan_proposal = lambda spec, has_room, real=planner.plan_proposal: real(spec, has_room=proposing)
        complete(engine, [greedy(0, list(range(20)), 30)])
        complete(engine, [greedy(1, [1], 1)])
        pages = [page for node in engine.scheduler.kv_cache_manager.block_pool.tree.nodes() for page in node.pages]
        return rank.kv_tensors.arrays[max(rank.kv_tensors.arrays)][0][pages]

    deferred = draft_rows(False)
    assert len(deferred) == 6
    torch.testing.assert_close(deferred, draft_rows(True), rtol=0, atol=1e-3)


@pytest.mark.parametrize("max_layers", [None, 1, 4])
def test_the_suffix_automaton_gives_the_plain_answers(max_layers):
    requests = [greedy(i, case["prompt"]) for i, case in enumerate(CASES.values())]
    engine = loaded_rank(settings_for(**DRAFTING, max_layers=max_layers)).engine()
    outputs = complete(engine, requests)
    assert engine.scheduler.stats.drafted_tokens
    if max_layers:
        assert_same(outputs, complete(loaded_rank(settings_for(max_layers=max_layers)).engine(), requests))
    else:
        assert_golden(outputs, CASES.values())
