"""The cache's work in a step, and its share of the heap, grow with the snapshots and not with the tokens."""

import gc
import sys
from dataclasses import replace

import numpy as np

from kimi_launch.workers.engine.sync import StepSync
from kimi_launch.workers.kv_cache.hashing import event_hashes, hash_prompt
from kimi_launch.workers.messages import Request, TokenIds
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.golden import K3_SHAPES
from tests.support.workers.engines import settings_for
from tests.workers.kv_cache.bookkeeping import ask, step

MILLION, BLOCKS = 1_000_000, 15_625


def replica(slots=64):
    limits = {"max_seq_len": 2**20, "max_num_tokens": 2**17, "periodic_snapshot_interval": 0, "cache_events": "full"}
    settings = settings_for(K3_SHAPES, parallel_config=ParallelConfig(16, 16, dcp_size=16), dtype="bfloat16", **limits)
    return Scheduler(replace(settings, host_cache_size=2**35), PoolSizes(1024, slots))


def million(token):
    prompt = TokenIds(np.full(MILLION, token, np.int32).tobytes())
    return Request(id=0, prompt=prompt, max_tokens=2, block_hashes=hash_prompt(prompt, 64))


def most_calls_in_a_step(scheduler, request, choices=1):
    calls = []

    def count_call(frame, event, arg):
        calls[-1] += event == "call"

    for choice in range(choices):
        scheduler.add_request(replace(request, id=choice))
    while scheduler.has_requests:
        calls.append(0)
        sys.setprofile(count_call)
        try:
            step(scheduler)
            scheduler.take_events()
        finally:
            sys.setprofile(None)
    return max(calls)


def test_no_step_makes_a_call_or_leaves_an_object_for_each_block():
    scheduler, first, second = replica(), million(1), million(2)
    objects = len(gc.get_objects())
    for request, choices in ((first, 1), (first, 16), (second, 1), (first, 16)):
        assert most_calls_in_a_step(scheduler, request, choices) < BLOCKS // 4
    assert scheduler.stats.host_hit_tokens == MILLION - 64
    assert len(gc.get_objects()) - objects < BLOCKS // 10


def test_a_long_prompts_events_come_over_several_steps_and_in_order():
    """The engine does not sleep before it has sent them all."""
    scheduler, request, steps = replica(), million(1), []
    sync = StepSync(lambda plan: None)
    scheduler.add_request(request)
    while not steps or not sync.may_sleep:
        sync.sync(step(scheduler)[0], scheduler)
        steps.append([event for event in scheduler.take_events() if event.kind == "mla_attention"])
    assert max(sum(len(event.token_ids) for event in events) for events in steps) < MILLION // 4
    events, hashes = [event for events in steps for event in events], event_hashes(request.block_hashes)
    assert [block for event in events for block in event.hashes] == hashes
    assert [event.parent for event in events] == [None, *(event.hashes[-1] for event in events[:-1])]


def test_a_long_prompt_evicts_many_short_ones_over_several_steps():
    scheduler = replica(slots=300)
    for token in range(300):
        ask(scheduler, [10 + token] * 500)
    scheduler.add_request(million(1))
    offloads = []
    while not scheduler.running:
        offloads += [len(transfer.states) for transfer in step(scheduler)[0].cache.transfers]
    assert sum(offloads) > 150
    assert max(offloads) <= 100


def test_a_long_conversation_leaves_few_nodes():
    scheduler = Scheduler(settings_for(tokens_per_block=4), PoolSizes(256, 4))
    for length in range(9, 1000, 10):
        ask(scheduler, [0] * length, 6)
    assert len(scheduler.kv_cache_manager.block_pool.tree.nodes()) <= 4
