"""The real scheduler, before ranks whose text and step times are given."""

import random

import pytest

from kimi_launch.workers.messages import Request
from kimi_launch.workers.scheduler.backoff import BatchSpecStats
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.step import ModelRunnerOutput
from tests.support.workers.engines import settings_for

PROMPT = 8
NOISE = random.Random(0).choices(range(30), k=1000)
CYCLE = list(range(100, 120)) * 50


def output_of(plan, samples, seconds):
    num_kept = []
    for run, row in zip(plan.verifies, plan.sampled_requests()[1], strict=False):
        right = [draft == sample for draft, sample in zip(run.token_ids[1:], samples[row:], strict=False)]
        num_kept.append(1 + [*right, False].index(False))
    return ModelRunnerOutput(samples, num_kept=num_kept, target_s=seconds)


def speed_up(texts, row_cost, scheduler=None):
    """Over plain decoding, where a step takes 1 and each draft `row_cost` more."""
    scheduler = scheduler or Scheduler(settings_for(max_draft_len=7), PoolSizes(400))
    for index, text in enumerate(texts):
        scheduler.add_request(Request(id=index, prompt=text[:PROMPT], max_tokens=len(text) - PROMPT - 1))
    time, text_of = 0.0, {}
    while scheduler.has_requests:
        plan = scheduler.schedule()
        text_of |= {slot: texts[state.request.id] for slot, state in scheduler.running.items()}
        seconds = 1 + row_cost * sum(len(run.token_ids) - 1 for run in plan.verifies)
        samples = [text_of[slot][position + 1] for slot, position in zip(*plan.sampled_rows(), strict=True)]
        scheduler.update_from_output(plan, output_of(plan, samples, seconds))
        time += seconds
    return (max(map(len, texts)) - PROMPT - 1) / time


def test_repeating_text_is_drafted_throughout():
    assert speed_up([CYCLE], row_cost=0.1) > 4


def test_text_that_cannot_be_predicted_loses_little():
    assert 0.98 < speed_up([NOISE], row_cost=0.1) < 1


def test_drafting_resumes_when_the_text_begins_to_repeat():
    assert speed_up([NOISE[:400] + CYCLE[:400]], row_cost=0.1) > 1.5


def test_a_batch_size_at_which_even_good_drafts_lose_stops_drafting_and_others_go_on():
    scheduler = Scheduler(settings_for(max_draft_len=7), PoolSizes(400))
    assert speed_up([CYCLE] * 16, row_cost=0.15, scheduler=scheduler) > 0.85
    assert speed_up([CYCLE], row_cost=0.15, scheduler=scheduler) > 3
    regardless = Scheduler(settings_for(max_draft_len=7, draft_backoff=False), PoolSizes(400))
    assert speed_up([CYCLE] * 16, row_cost=0.15, scheduler=regardless) < 0.5


def drafting_scheduler(**changes):
    scheduler = Scheduler(settings_for(max_draft_len=7, **changes), PoolSizes(400))
    scheduler.add_request(Request(id=0, prompt=[5] * 8, max_tokens=900))
    return scheduler


def step(scheduler):
    plan = scheduler.schedule()
    return scheduler.update_from_output(plan, output_of(plan, [5] * len(plan.sampled_rows()[0]), 1.0))


@pytest.mark.parametrize(("budget", "chunked", "prompt"), [(8, True, 4), (128, False, 126)])
def test_drafts_do_not_keep_a_new_request_waiting(budget, chunked, prompt):
    scheduler = drafting_scheduler(max_num_tokens=budget, enable_chunked_prefill=chunked, draft_backoff=False)
    scheduler.draft_planner.drafts = lambda _: [5] * 7
    assert [len(step(scheduler)[0].token_ids) for _ in range(2)] == [1, 8]
    scheduler.add_request(Request(id=1, prompt=[6] * prompt, max_tokens=1))
    assert [output.request_id for output in step(scheduler)] == [0, 1]


def test_drafting_goes_on_when_every_step_has_a_prefill():
    scheduler = drafting_scheduler()
    for index in range(1, 20):
        scheduler.add_request(Request(id=index, prompt=[index, 1], max_tokens=1))
        step(scheduler)
    assert scheduler.stats.verifications == 18


def test_a_slow_first_step_does_not_make_drafts_look_free():
    stats = BatchSpecStats(mean_accepted=7)
    for seconds in (100.0, 1.0):
        assert stats.needs_plain_step
        stats.note_plain(seconds)
    stats.note_drafted(2.2, num_requests=1, num_verified=1)
    assert stats.verify_cost == pytest.approx(1.0)
