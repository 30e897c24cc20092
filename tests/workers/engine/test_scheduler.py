"""The scheduler alone, against a pretend rank that notes which token each cache row holds."""

import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_launch.workers.engine.messages import Request
from kimi_launch.workers.engine.plan import Sampled
from kimi_launch.workers.engine.scheduler import Scheduler
from tests.support.engines import merge_outputs, settings_for
from tests.support.golden import K3_SHAPES, ROOT


def next_token(token_ids):
    return hash(tuple(token_ids)) % 500


class PretendRank:
    """Answers from what the pages and the slot hold, so a shared or stale one gives a wrong token."""

    def __init__(self, page_size):
        self.page_size, self.tables, self.rows, self.states = page_size, {}, {}, {}

    def run(self, plan):
        for slot, first, pages in plan.grants:
            self.tables[slot] = self.tables.get(slot, [])[:first] + pages
        decodes = zip(plan.decode_slots, plan.decode_positions, plan.decode_token_ids, strict=True)
        for slot, past, token_ids in [(s, p, [t]) for s, p, t in decodes] + [p[:3] for p in plan.prefills]:
            self.states[slot] = (self.states[slot] if past else []) + token_ids
            for position, token_id in enumerate(token_ids, past):
                self.rows[self.row(slot, position)] = token_id
        assert all(plan.decode_positions)  # only prefill resets a slot
        slots, positions = plan.sampled_rows()
        for slot, position in zip(slots, positions, strict=True):
            assert [self.rows[self.row(slot, p)] for p in range(position + 1)] == self.states[slot]
        return Sampled([next_token(self.states[slot]) for slot in slots])

    def row(self, slot, position):
        return self.tables[slot][position // self.page_size], position % self.page_size


def scheduler_with(pages, **changes):
    engine_settings = settings_for(**changes)
    return Scheduler(engine_settings, pages), PretendRank(engine_settings.page_size)


def step(scheduler, rank):
    plan = scheduler.schedule()
    return plan, scheduler.commit(plan, rank.run(plan))


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    page_size=st.integers(1, 8),
    spare_pages=st.integers(0, 6),
    batch=st.integers(1, 5),
    budget=st.integers(1, 30),
    chunked=st.booleans(),
    arrivals=st.lists(
        # prompt length, max_tokens, steps before the next arrival, whether an earlier request is cancelled
        st.tuples(st.integers(1, 23), st.integers(0, 20), st.integers(0, 3), st.booleans()),
        max_size=12,
    ),
)
def test_any_traffic_gets_right_answers_and_leaks_nothing(page_size, spare_pages, batch, budget, chunked, arrivals):
    limits = {"max_batch_size": batch, "max_num_tokens": budget, "max_seq_len": 24, "chunked_prefill": chunked}
    scheduler, rank = scheduler_with(-(-24 // page_size) + spare_pages, page_size=page_size, **limits)
    outputs, requests, cancelled = [], [], set()

    def take_step():
        busy = scheduler.load.running or scheduler.load.waiting
        plan, new = step(scheduler, rank)
        assert bool(busy) <= plan.tokens <= budget
        assert not cancelled & {output.request_id for output in new}
        outputs.extend(new)

    for index, (length, max_tokens, steps, cancels) in enumerate(arrivals):
        prompt = [index + i for i in range(min(length, scheduler.settings.max_prompt_tokens))]
        requests.append(Request(id=index, prompt=prompt, max_tokens=max_tokens))
        scheduler.submit(requests[-1])
        for _ in range(steps):
            take_step()
        if cancels and index % 3 == 2:
            scheduler.cancel(index - length % 3)
            cancelled.add(index - length % 3)
    for _ in range(2000):
        if scheduler.load.running or scheduler.load.waiting:
            take_step()

    assert (scheduler.pages.used, scheduler.slots.used, scheduler.load.waiting) == (0, 0, 0)
    answers = merge_outputs(outputs)
    for request in (request for request in requests if request.id not in cancelled):
        expected = list(request.prompt)
        while len(expected) < min(len(request.prompt) + request.max_tokens, 24):
            expected.append(next_token(expected))
        assert request.prompt + answers[request.id].token_ids == expected
        assert answers[request.id].finish_reason == "length"


def test_a_long_prompt_is_chunked_beside_the_decodes():
    scheduler, rank = scheduler_with(100, max_num_tokens=10)
    scheduler.submit(Request(id=0, prompt=[1, 2], max_tokens=9))
    step(scheduler, rank)
    scheduler.submit(Request(id=1, prompt=list(range(25)), max_tokens=1))
    plans = [step(scheduler, rank)[0] for _ in range(3)]
    assert [(len(p.decode_slots), len(p.prefills[0].token_ids)) for p in plans] == [(1, 9), (1, 9), (1, 7)]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it():
    scheduler, rank = scheduler_with(100, max_num_tokens=10, chunked_prefill=False)
    for index in range(2):
        scheduler.submit(Request(id=index, prompt=list(range(7)), max_tokens=5))
    assert [[len(p.token_ids) for p in step(scheduler, rank)[0].prefills] for _ in range(2)] == [[7], [7]]


def test_the_youngest_gives_way_and_returns_before_later_arrivals():
    scheduler, rank = scheduler_with(4, page_size=4, max_seq_len=16, max_batch_size=2)
    for index in range(3):
        scheduler.submit(Request(id=index, prompt=[index] * 7, max_tokens=8))
    finished = [o.request_id for _ in range(40) for o in step(scheduler, rank)[1] if o.finish_reason]
    assert finished == [0, 1, 2]
    assert scheduler.preemptions


def test_a_decode_plan_does_not_grow_with_the_context():
    scheduler = Scheduler(settings_for(K3_SHAPES, max_seq_len=2**20, max_num_tokens=2**20), pages=2**14)
    scheduler.submit(Request(id=0, prompt=[1] * 1_000_001, max_tokens=5))
    scheduler.commit(scheduler.schedule(), Sampled([2]))
    assert len(repr(scheduler.schedule())) < 200


def test_scheduling_needs_only_the_standard_library():
    code = "import kimi_launch.workers.engine.scheduler"
    subprocess.run([sys.executable, "-S", "-c", code], check=True, cwd=ROOT / "src")
