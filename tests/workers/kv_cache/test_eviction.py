"""What the bookkeeping keeps and drops, without a model."""

import random

from kimi_launch.workers.kv_cache.allocators import Arena, packed
from kimi_launch.workers.messages import Request
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.golden import K3_SHAPES
from tests.support.workers.engines import settings_for
from tests.workers.kv_cache.bookkeeping import ask, step


def small(pages, checkpoints, **changes):
    return Scheduler(settings_for(tokens_per_block=4, max_seq_len=40, **changes), PoolSizes(pages, checkpoints))


def test_the_least_recently_used_prefix_goes_first():
    scheduler, (a, b, c) = small(pages=10, checkpoints=10), ([token] * 17 for token in range(3))
    assert [ask(scheduler, prompt) for prompt in (a, b, a, c, a, b)] == [0, 0, 16, 0, 16, 0]


def test_periodic_checkpoints_go_before_older_ones():
    scheduler = small(pages=100, checkpoints=3, periodic_snapshot_interval=8)
    for prompt in ([0] * 5, [1] * 13, [2] * 5):  # the second also leaves a periodic one, after 8 tokens
        ask(scheduler, prompt)
    assert [ask(scheduler, prompt) for prompt in ([0] * 5, [1] * 13, [1] * 9)] == [4, 12, 0]


def test_offloading_adds_no_step_that_runs_the_model():
    def forward_steps(host_cache_size):
        scheduler, steps = small(pages=24, checkpoints=30, host_cache_size=host_cache_size), 0
        for first in range(0, 20, 4):
            for index in range(first, first + 4):
                scheduler.add_request(Request(id=index, prompt=[index] * 15, max_tokens=10))
            while scheduler.has_requests:
                steps += step(scheduler)[0].tokens > 0
        assert bool(scheduler.stats.host_bytes) == bool(host_cache_size)
        return steps

    assert forward_steps(2**30) == forward_steps(0) == 5 * 10


def test_pages_are_dealt_evenly_within_a_sequence_and_over_the_pools():
    scheduler = small(pages=20, checkpoints=0, parallel_config=ParallelConfig(4, 4, dcp_size=4))
    for index, length in enumerate([1, 1, 1, 21, 37, 5]):
        scheduler.add_request(Request(id=index, prompt=[0] * length, max_tokens=2))
    pool = scheduler.kv_cache_manager.block_pool.pages
    shares = [pool.count_by_owner(packed(grant.pages)) for grant in scheduler.schedule().page_table_updates]
    for counts in (*shares, [pool.num_free_at(owner) for owner in range(4)]):
        assert max(counts) - min(counts) <= 1


def test_a_long_k3_request_comes_back_from_the_host_with_11_tokens_to_compute():
    limits = {"max_seq_len": 140_000, "max_num_tokens": 8192, "dtype": "bfloat16", "fp8_cache": True}
    settings = settings_for(
        K3_SHAPES, parallel_config=ParallelConfig(16, 16, dcp_size=16), host_cache_size=2**31, **limits
    )
    scheduler = Scheduler(settings, PoolSizes(137, snapshots=8))
    assert [ask(scheduler, [token] * 134_219) for token in (1, 2, 1)] == [0, 0, 134_208]
    assert scheduler.stats.host_hit_tokens == 134_208


def test_the_arena_uses_every_byte_and_joins_what_comes_back():
    draw, arena, held = random.Random(0), Arena(1000), []
    for _ in range(2000):
        if arena.free_bytes and draw.random() < 0.6:
            held.append(arena.allocate(draw.randint(1, min(arena.free_bytes, 90))))
        elif held:
            arena.free(held.pop(draw.randrange(len(held))))
        used = [byte for extents in held for start, size in extents for byte in range(start, start + size)]
        assert len(set(used)) == len(used) == 1000 - arena.free_bytes
    for extents in held:
        arena.free(extents)
    assert arena.allocate(1000) == ((0, 1000),)


def k3_with_host(pages, checkpoints, host_gib, **changes):
    limits = {
        "max_seq_len": 140_000,
        "max_num_tokens": 8192,
        "dtype": "bfloat16",
        "parallel_config": ParallelConfig(16, 16),
    }
    settings = settings_for(K3_SHAPES, host_cache_size=int(host_gib * 2**30), **limits | changes)
    return Scheduler(settings, PoolSizes(pages, checkpoints))


def test_the_tiers_capacities_add_up():
    """The fillers' checkpoints would overflow the host, but most of them are still on the device."""
    scheduler = k3_with_host(pages=3000, checkpoints=128, host_gib=0.5)
    for token, length in enumerate([64_000, *[2000] * 70]):
        ask(scheduler, [token] * length)
    assert ask(scheduler, [0] * 64_000) == 63_936
    assert scheduler.stats.host_hit_tokens


def test_a_prefix_too_large_for_the_host_leaves_the_others_there():
    scheduler = k3_with_host(pages=2200, checkpoints=32, host_gib=0.2, periodic_snapshot_interval=0)
    for token, length in enumerate([6400, 6400, 139_000, 139_000]):
        ask(scheduler, [token] * length)
    assert [ask(scheduler, [token] * 6400) for token in (0, 1)] == [6336, 6336]


def test_decodes_do_not_take_the_pages_that_a_long_prompt_waits_for():
    scheduler = k3_with_host(pages=3000, checkpoints=512, host_gib=32, max_batch_size=256)
    ask(scheduler, [0] * 139_000)
    for index in range(200):
        scheduler.add_request(Request(id=index, prompt=[index + 1] * (1 + index % 64), max_tokens=5000))
    started = {}
    for number in range(300):
        if number == 280:
            scheduler.add_request(Request(id=999, prompt=[999] * 30_000, max_tokens=1))
        step(scheduler, lambda each, now=number: now >= started.setdefault(each, now) + 2)
        if number >= 280 and not scheduler.waiting:
            break
    assert 280 < number < 286


def test_rolling_checkpoints_leave_room_for_a_shared_prefix():
    scheduler = small(pages=100, checkpoints=4)
    ask(scheduler, [0] * 9)
    for index in range(8):
        scheduler.add_request(Request(id=1 + index, prompt=[1 + index], max_tokens=30))
    for _ in range(10):
        step(scheduler)
    scheduler.add_request(Request(id=9, prompt=[0] * 9, max_tokens=1))
    assert [prefill.prefix_len for prefill in scheduler.schedule().prefills] == [8]


def test_conversations_on_the_host_outlive_a_restart_although_their_system_prompt_never_left_the_device():
    before, after = (small(pages=12, checkpoints=10, host_cache_size=2**30) for _ in range(2))
    prompts = [[0] * 12 + [token] * 13 for token in range(1, 7)]
    assert [ask(before, prompt) for prompt in prompts][2:] == [12] * 4
    assert before.stats.host_hit_tokens == 0
    after.kv_cache_manager.block_pool.adopt_host_index(before.kv_cache_manager.block_pool.host_index())
    assert ask(after, prompts[1]) == 24
