"""A request that is resumed from its prompt and its first tokens goes on as if nothing had happened."""

from dataclasses import replace

import pytest

from kimi_launch.workers.messages import Request, SamplingParams
from tests.support.golden import LOGIT_TOLERANCE, text_cases
from tests.support.workers.engines import complete, loaded_rank, settings_for

pytestmark = pytest.mark.slow

PROMPT = text_cases("mini-k3")["len17"]["prompt"]


@pytest.fixture(scope="module")
def engine():
    return loaded_rank(settings_for(max_layers=2, max_num_tokens=9)).engine()


def test_noise_and_penalties_carry_over(engine):
    bias = dict.fromkeys(range(40, 44), 20.0)  # So few tokens repeat, and the penalties decide.
    plain = SamplingParams(temperature=0.8, seed=11, logit_bias=bias)
    penalised = replace(plain, frequency_penalty=2.0, presence_penalty=1.0, repetition_penalty=1.2)
    request = Request(id=0, prompt=PROMPT, max_tokens=14, sampling=penalised)
    whole, unpenalised = complete(engine, [request, replace(request, id=1, sampling=plain)])
    assert whole.token_ids != unpenalised.token_ids
    cuts = (1, 6, 13)
    rests = complete(engine, [replace(request, id=cut, output_ids=whole.token_ids[:cut]) for cut in cuts])
    assert [each.token_ids for each in rests] == [whole.token_ids[cut:] for cut in cuts]
    assert {(each.finish_reason, each.cached_tokens) for each in rests} == {("length", 0)}


def test_each_choice_keeps_its_own_noise_and_reports_the_logprobs_of_its_new_tokens_only(engine):
    choices = [
        Request(
            id=n, prompt=PROMPT, max_tokens=7, sampling=SamplingParams(temperature=1.5, seed=3, choice=n, logprobs=2)
        )
        for n in range(2)
    ]
    wholes = complete(engine, choices)
    assert wholes[0].token_ids[4:] != wholes[1].token_ids[4:]
    resumed = [replace(each, output_ids=whole.token_ids[:4]) for each, whole in zip(choices, wholes, strict=True)]
    for rest, whole in zip(complete(engine, resumed), wholes, strict=True):
        assert rest.token_ids == whole.token_ids[4:]
        expected = [each.chosen for each in whole.logprobs[4:]]
        assert [each.chosen for each in rest.logprobs] == pytest.approx(expected, abs=LOGIT_TOLERANCE)


def test_min_tokens_counts_the_tokens_before(engine):
    sampling = SamplingParams(logit_bias={40: 100.0})
    request = Request(id=0, prompt=PROMPT, max_tokens=12, min_tokens=5, sampling=sampling, stop_ids=frozenset({40}))
    [whole] = complete(engine, [request])
    assert whole.token_ids.index(40) == 5
    rests = complete(engine, [replace(request, id=cut, output_ids=whole.token_ids[:cut]) for cut in (3, 5)])
    assert [each.token_ids for each in rests] == [whole.token_ids[3:], [40]]


@pytest.mark.parametrize("num_known", [4, 9, len(PROMPT) - 1])
def test_only_the_prompts_remaining_scores_are_reported(engine, num_known):
    request = Request(id=0, prompt=PROMPT, max_tokens=1, sampling=SamplingParams(logprobs=0), score_prompt=True)
    whole, rest = complete(engine, [request, replace(request, id=1, num_prompt_scores=num_known)])
    expected = [each.chosen for each in whole.prompt_logprobs[num_known:]]
    assert [each.chosen for each in rest.prompt_logprobs] == pytest.approx(expected, abs=LOGIT_TOLERANCE)
    assert rest.token_ids == whole.token_ids
