"""The real scheduler, before ranks whose text and step times are given."""

import random

from kimi_launch.workers.engine.messages import Request
from kimi_launch.workers.engine.plan import Sampled
from kimi_launch.workers.engine.scheduler import Scheduler
from kimi_launch.workers.spec.memory import PoolSizes
from tests.support.engines import settings_for

PROMPT = 8
NOISE = random.Random(0).choices(range(30), k=1000)
CYCLE = list(range(100, 120)) * 50


def speed_up(texts, row_cost, scheduler=None):
    """Over plain decoding, where a step takes 1 and each draft `row_cost` more."""
    scheduler = scheduler or Scheduler(settings_for(draft_tokens=7), PoolSizes(400))
    for index, text in enumerate(texts):
        scheduler.submit(Request(id=index, prompt=text[:PROMPT], max_tokens=len(text) - PROMPT - 1))
    time, text_of = 0.0, {}
    while scheduler.has_requests:
        plan = scheduler.schedule()
        text_of |= {slot: texts[running.sequence.request.id] for slot, running in scheduler._running.items()}
        seconds = 1 + row_cost * sum(len(run.token_ids) - 1 for run in plan.verifies)
        samples = [text_of[slot][position + 1] for slot, position in zip(*plan.sampled_rows(), strict=True)]
        scheduler.commit(plan, Sampled(samples, target_s=seconds))
        time += seconds
    return (max(map(len, texts)) - PROMPT - 1) / time


def test_repeating_text_is_drafted_throughout():
    assert speed_up([CYCLE], row_cost=0.1) > 4


def test_text_that_cannot_be_predicted_loses_little():
    assert 0.98 < speed_up([NOISE], row_cost=0.1) < 1


def test_drafting_resumes_when_the_text_begins_to_repeat():
    assert speed_up([NOISE[:400] + CYCLE[:400]], row_cost=0.1) > 1.5


def test_a_batch_size_at_which_even_good_drafts_lose_stops_drafting_and_others_go_on():
    scheduler = Scheduler(settings_for(draft_tokens=7), PoolSizes(400))
    assert speed_up([CYCLE] * 16, row_cost=0.15, scheduler=scheduler) > 0.85
    assert speed_up([CYCLE], row_cost=0.15, scheduler=scheduler) > 3
    regardless = Scheduler(settings_for(draft_tokens=7, draft_backoff=False), PoolSizes(400))
    assert speed_up([CYCLE] * 16, row_cost=0.15, scheduler=regardless) < 0.5
