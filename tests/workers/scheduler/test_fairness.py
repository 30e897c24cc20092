"""Who runs in a step, before a rank that only counts."""

import threading
from itertools import count

import pytest

from kimi_launch.workers.messages import Request
from kimi_launch.workers.scheduler import waiting_queue
from kimi_launch.workers.scheduler.dp_balance import PrefillBalancer
from kimi_launch.workers.scheduler.prefill_policy import LONG_CONTEXT
from kimi_launch.workers.scheduler.request import RequestState
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.step import Load, ModelRunnerOutput, SchedulerOutput
from tests.support.workers.engines import settings_for
from tests.support.workers.matchers import Rising
from tests.workers.kv_cache.bookkeeping import step


class Replica:
    def __init__(self, pages=1000, matchers=None, **changes):
        self.settings = settings_for(**{"tokens_per_block": 4, "max_num_tokens": 64} | changes)
        self.scheduler, self._ids = Scheduler(self.settings, PoolSizes(pages), matchers), count()

    def add(self, tokens, max_tokens=1, **fields):
        number = next(self._ids)
        self.scheduler.add_request(Request(id=number, prompt=[number] * tokens, max_tokens=max_tokens, **fields))
        return number

    def step(self):
        """Returns the tokens that each request prefilled, and the requests that got a token."""
        plan = self.scheduler.schedule()
        chunks = {self.scheduler.running[each.slot].request.id: len(each.token_ids) for each in plan.prefills}
        outputs = self.scheduler.update_from_output(plan, ModelRunnerOutput([2] * len(plan.sampled_rows()[0])))
        return chunks, {output.request_id for output in outputs}

    def steps_until_answered(self, number, each_step=lambda: None, limit=200):
        for steps in range(1, limit):
            each_step()
            if number in self.step()[1]:
                return steps
        raise AssertionError(f"request {number} starves")


def test_short_prompts_pass_a_long_one_which_takes_what_they_leave():
    replica = Replica()
    long = replica.add(900)
    assert replica.step()[0] == {long: 64}
    middle, short = replica.add(30), replica.add(10)
    assert list(replica.step()[0].items()) == [(short, 10), (middle, 30), (long, 24)]


@pytest.mark.parametrize("chunked", [True, False])
@pytest.mark.parametrize("slots", [2, 16])
def test_a_flood_of_short_prompts_does_not_starve_a_long_one(chunked, slots):
    replica = Replica(enable_chunked_prefill=chunked, max_batch_size=slots)
    long = replica.add(320 if chunked else 60)
    assert replica.steps_until_answered(long, lambda: [replica.add(16) for _ in range(8)]) <= 20


def test_prefill_is_cut_short_only_while_streams_run():
    replica = Replica(max_mixed_prefill_tokens=8)
    stream = replica.add(2, max_tokens=3)
    replica.step()
    long = replica.add(900)
    assert [replica.step() for _ in range(3)] == [({long: 8}, {stream}), ({long: 8}, {stream}), ({long: 64}, set())]


def test_chunks_grow_with_a_context_that_each_of_them_must_read():
    tokens = 4 * LONG_CONTEXT
    replica = Replica(tokens, max_num_tokens=2 * LONG_CONTEXT, max_seq_len=2 * tokens, max_mixed_prefill_tokens=100)
    long = replica.add(tokens)
    replica.add(2, max_tokens=9)
    replica.step()
    assert replica.step()[0] == {long: 199}


def test_a_prompt_without_room_is_passed_but_does_not_starve():
    replica = Replica(pages=50, max_seq_len=200)
    replica.add(100, max_tokens=20)
    replica.step(), replica.step()
    blocked, short = replica.add(150), replica.add(8)
    assert replica.steps_until_answered(short) == 1
    assert replica.steps_until_answered(blocked, lambda: replica.add(8, max_tokens=10)) <= 40


def test_prompts_that_may_not_pass_do_not_hold_back_one_that_may():
    replica = Replica(pages=50, max_seq_len=200)
    replica.add(100, max_tokens=50, priority=-1)
    replica.step(), replica.step()
    replica.add(150, priority=-1)
    for _ in range(8):
        replica.add(60)
    assert replica.steps_until_answered(replica.add(8, priority=1)) == 1


def test_a_steps_work_does_not_grow_with_the_queue(monkeypatch):
    reads, tokens_left = count(), RequestState.num_tokens_left.fget
    monkeypatch.setattr(RequestState, "num_tokens_left", property(lambda state: (next(reads), tokens_left(state))[1]))

    def reads_in_a_step(num_waiting):
        replica = Replica(pages=20, max_seq_len=80)
        replica.add(50, max_tokens=20)
        replica.step()
        for _ in range(num_waiting):
            replica.add(40)
        before = next(reads)
        replica.step()
        return next(reads) - before

    assert reads_in_a_step(2000) < 2 * reads_in_a_step(100)


def test_an_idle_engine_waits_for_a_grammar_although_a_later_one_was_aborted(monkeypatch):
    compiled, awaited = threading.Event(), []
    monkeypatch.setattr(waiting_queue, "wait", lambda futures, timeout: awaited.extend(futures))
    replica = Replica(matchers=lambda constraint: compiled.wait(10) and Rising(constraint))
    kept, aborted = replica.add(3, constraint="rising"), replica.add(3, constraint="rising")
    replica.scheduler.abort_request(aborted)
    replica.scheduler.waiting.wait_briefly_for_grammar()
    compiled.set()
    assert awaited == [replica.scheduler.waiting.get(kept).compiling]


def test_a_lower_priority_number_is_admitted_first_and_preempted_last():
    replica = Replica(pages=4, max_seq_len=16, max_batch_size=2)
    numbers = [replica.add(7, max_tokens=8, priority=priority) for priority in (1, 0, -1)]
    assert set(replica.step()[0]) == {numbers[2], numbers[1]}
    assert all(numbers[2] in replica.step()[1] for _ in range(7))
    assert replica.scheduler.stats.preemptions == 1


def test_a_request_does_not_wait_for_a_less_urgent_prefill_of_its_prefix():
    scheduler, document = Scheduler(settings_for(tokens_per_block=4, max_num_tokens=64), PoolSizes(1000, 8)), [7] * 100
    scheduler.add_request(Request(id=0, prompt=document + [0] * 100, max_tokens=1, priority=1))
    step(scheduler)
    scheduler.add_request(Request(id=1, prompt=[1] * 900, max_tokens=1))
    scheduler.add_request(Request(id=2, prompt=[*document, 2], max_tokens=1))
    assert [output.request_id for _ in range(2) for output in step(scheduler)[1]] == [2]


def test_steps_go_on_while_a_grammar_compiles():
    compiled = threading.Event()
    replica = Replica(matchers=lambda constraint: compiled.wait() and Rising(constraint))
    constrained, free = replica.add(3, constraint="rising"), replica.add(3, max_tokens=4)
    assert [replica.step()[1] for _ in range(4)] == [{free}] * 4
    compiled.set()
    replica.scheduler.waiting.get(constrained).compiling.result()
    assert replica.step()[1] == {constrained}


def allowances(backlogs, streams, steps):
    balancer, nothing, found = PrefillBalancer(settings_for(max_prefill_wait_steps=5)), [0] * len(backlogs), []
    for _ in range(steps):
        balancer.note_loads(SchedulerOutput(), Load([streams] * len(backlogs), backlogs, *[nothing] * 5), 2048)
        found.append(balancer.allowance)
    return found


def test_dep_ranks_wait_for_each_other_within_a_bound():
    assert allowances([3000, 0, 0, 0], streams=10, steps=5) == [0, 0, 0, 0, 2048]
    assert allowances([3000, 0, 0, 0], streams=0, steps=1) == [2048]
    assert allowances([3000] * 4, streams=10, steps=1) == [2048]
    (size,) = allowances(backlogs := [3000, 400, 300, 200], streams=10, steps=1)
    assert sum(min(each, size) for each in backlogs) / 4 / size == pytest.approx(0.8, abs=0.01)
