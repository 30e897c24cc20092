"""With a draft model, a step is planned before the host knows how many of the last one's drafts were accepted."""

from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

from kimi_launch.workers.messages import Request, SamplingParams
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.configs import odd_k3
from tests.support.drafters import drafter_config, write_drafter
from tests.support.workers.engines import assert_same, complete, loaded_rank, settings_for
from tests.support.workers.matchers import Rising
from tests.support.workers.ranks import running_ranks
from tests.support.workers.scripted_drafter import draft_from

pytestmark = pytest.mark.slow

K = 4
FEW = dict.fromkeys(range(40, 46), 12.0)  # so that the penalties have repeats to act on


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    target = tmp_path_factory.mktemp("target")
    write_random_checkpoint(odd_k3("kmk"), target)
    folder = write_drafter(drafter_config(read_config(target)), tmp_path_factory.mktemp("drafter"))
    drafter = {"drafter": read_drafter_config(folder), "drafter_checkpoint": folder}
    return settings_for(target, **drafter, max_draft_len=K, draft_backoff=False, tokens_per_block=4, max_seq_len=96)


def request(number, max_tokens=30, *, sampling=None, **fields):
    params = SamplingParams(seed=number, logprobs=0, **sampling or {})
    return Request(id=number, prompt=[number + 1, 7, 9], max_tokens=max_tokens, sampling=params, **fields)


def plainly(settings, requests):
    plain = replace(settings, drafter=None, max_draft_len=0, disable_overlap_scheduler=True)
    return complete(loaded_rank(plain).engine(Rising), requests)


def texts_of(requests, answers):
    return {
        each.sampling.seed: [*each.prompt, *answer.token_ids] for each, answer in zip(requests, answers, strict=True)
    }


def assert_drafts_change_nothing(settings, requests, unstopped=None):
    """The drafts go on past a stop token, as `unstopped` requests would."""
    expected, engine, slack = plainly(settings, requests), loaded_rank(settings).engine(Rising), Counter()
    draft_from(texts_of(requests, plainly(settings, unstopped) if unstopped else expected), engine.runner)
    start = engine.runner.start
    engine.runner.start = lambda plan: slack.update(run.slack for run in plan.verifies) or start(plan)
    assert_same(complete(engine, requests), expected)
    assert slack[K] > len(requests)
    assert engine.scheduler.stats.accepted_tokens > len(requests)
    return engine, expected


@pytest.mark.parametrize("graphs", [(), (2, 8)], ids=["eager", "padded"])
def test_seeds_penalties_and_grammars_hold(settings, graphs, monkeypatch):
    monkeypatch.setattr("kimi_launch.workers.runner.spec_decode.dspark_proposer.padded_size", lambda *_: None)
    requests = [
        request(0, sampling={"temperature": 1.0, "top_p": 0.9, "top_k": 50}),
        request(1, 31, sampling={"logit_bias": FEW, "frequency_penalty": 1.5}),
        request(2, 32, sampling={"logit_bias": FEW, "presence_penalty": 2.0, "temperature": 0.7}),
        request(3, 33, constraint="rising"),
    ]
    padded = replace(settings, cuda_graph_batch_sizes=graphs, cuda_graph_prefill_tokens=(16, 64))
    assert_drafts_change_nothing(padded, requests)


def test_min_tokens_ends_on_time(settings):
    eager = {"temperature": 1.0, "logit_bias": {40: 50.0}}
    requests = [request(n, sampling=eager, min_tokens=n, stop_ids=frozenset([40])) for n in range(6, 18)]
    _, answers = assert_drafts_change_nothing(settings, requests)
    assert [answer.token_ids.index(40) for answer in answers] == list(range(6, 18))


@pytest.mark.parametrize("tokens_per_block", [1, 4])
def test_a_next_turn_resumes_from_nothing_past_a_stop_token(settings, tokens_per_block):
    settings = replace(settings, tokens_per_block=tokens_per_block)
    free = [request(n, sampling={"temperature": 3.0}) for n in range(12)]
    stops = [answer.token_ids[8 + n] for n, answer in enumerate(plainly(settings, free))]
    requests = [replace(each, stop_ids=frozenset([stop])) for each, stop in zip(free, stops, strict=True)]
    engine, answers = assert_drafts_change_nothing(settings, requests, free)
    turns = [replace(request(n, 3), prompt=[*text, 1]) for n, text in texts_of(requests, answers).items()]
    outputs = complete(engine, turns)
    assert_same(outputs, plainly(settings, turns))
    pages = [(len(turn.prompt) - 2) // tokens_per_block for turn in turns]
    assert [output.cached_tokens for output in outputs] == [count * tokens_per_block for count in pages]


def test_preempted_requests_resume(settings):
    tight = replace(settings, kv_cache_max_tokens=96, host_cache_size=2**22)
    engine, _ = assert_drafts_change_nothing(tight, [request(n, 50, sampling={"temperature": 1.0}) for n in range(4)])
    assert engine.scheduler.stats.preemptions


def script_rank(texts, rank):
    draft_from(texts, rank.runner)


def test_dep_ranks_draft_apart(settings):
    requests = [request(n, 20 + 5 * n, sampling={"temperature": 1.0}) for n in range(3)]
    expected, layout = plainly(settings, requests), ParallelConfig(2, 2, dp_size=2)
    prepare = partial(script_rank, texts_of(requests, expected))
    with running_ranks(replace(settings, parallel_config=layout), prepare) as ranks:
        assert_same(ranks.complete(requests), expected)
        assert 0 < ranks.load.accepted_tokens < ranks.load.drafted_tokens
