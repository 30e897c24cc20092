"""Which state snapshots are taken and kept, when there are too few slots for all of them."""

from itertools import count
from random import Random

import pytest

from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.memory.sizing import PoolSizes, host_page_bytes
from tests.support.workers.engines import settings_for
from tests.workers.kv_cache.bookkeeping import ask, ask_together

PAGE, ANSWER = 64, 70
LIMITS = {"max_seq_len": 32_768, "max_num_tokens": 8192, "max_batch_size": 32}

_tokens = count(1)


def text(length):
    return [next(_tokens)] * length


def replica(slots, pages=100_000, **changes):
    return Scheduler(settings_for(**LIMITS | changes), PoolSizes(pages, slots))


def appended(prompt):
    return prompt + [0] * ANSWER + text(500)


def converse(scheduler, prompts, next_prompt, turns, together=1):
    """Conversations take turns in order. Returns the mean tokens prefilled in the last round, and the last prompts."""
    for turn in range(turns):
        prompts = list(map(next_prompt, prompts)) if turn else prompts
        groups = (prompts[first : first + together] for first in range(0, len(prompts), together))
        hits = [hit for group in groups for hit in ask_together(scheduler, group, ANSWER)]
    return (sum(map(len, prompts)) - sum(hits)) / len(prompts), prompts


@pytest.mark.parametrize("conversations", [32, 48, 64])
def test_a_conversation_needs_one_slot(conversations):
    """These are the pools of a replica of `dep16_gb300`."""
    prompts = [text(12_000) for _ in range(conversations)]
    assert converse(replica(64, 18_589), prompts, appended, turns=3, together=4)[0] <= 500 + PAGE


def test_a_busy_conversation_does_not_push_out_an_idle_one():
    scheduler = replica(4)
    _, (idle,) = converse(scheduler, [text(3000)], appended, turns=1)
    converse(scheduler, [text(3000)], appended, turns=20)
    assert ask(scheduler, appended(idle)) == (3000 + ANSWER) // PAGE * PAGE


def test_the_host_drops_superseded_snapshots_first_too():
    bare = settings_for(**LIMITS)
    host_bytes = 8 * (3000 + 8 * 570) // PAGE * host_page_bytes(bare) + 9 * unit_bytes(bare, "mamba")
    scheduler = replica(2, pages=140, max_seq_len=8192, host_cache_size=host_bytes)
    _, (idle,) = converse(scheduler, [text(3000)], appended, turns=1)
    assert converse(scheduler, [text(3000) for _ in range(7)], appended, turns=8)[0] <= 500 + PAGE
    assert scheduler.stats.host_hit_tokens
    assert ask(scheduler, appended(idle)) == (3000 + ANSWER) // PAGE * PAGE


@pytest.mark.parametrize("own_tokens", [100, 5000])
def test_a_system_prompt_is_not_superseded(own_tokens):
    scheduler, system = replica(8), text(2048)
    converse(scheduler, [system + text(own_tokens) for _ in range(4)], appended, turns=10)
    assert ask(scheduler, system + text(own_tokens)) == 2048


def test_a_point_from_which_two_turns_went_on_is_not_superseded():
    scheduler = replica(8)
    _, (prompt,) = converse(scheduler, [text(3000)], appended, turns=1)
    converse(scheduler, [appended(prompt), appended(prompt)], appended, turns=10)
    assert ask(scheduler, appended(prompt)) == (3000 + ANSWER) // PAGE * PAGE


def test_conversations_that_have_ended_leave_room_for_a_repeat():
    scheduler = replica(8)
    for _ in range(10):
        converse(scheduler, [text(1000)], appended, turns=6)
    _, (prompt,) = converse(scheduler, [text(1000)], appended, turns=8)
    assert ask(scheduler, prompt) >= len(prompt) - PAGE


@pytest.mark.parametrize("departure", [1, 30, 100, 512])
def test_a_prompt_that_departs_a_little_before_the_end_hits_at_once(departure):
    scheduler, prompt = replica(8), text(10_000)
    ask(scheduler, prompt, ANSWER)
    assert ask(scheduler, prompt[:-departure] + text(700)) > 10_000 - 512 - PAGE


@pytest.mark.parametrize(("most", "waste"), [(0, 0), (40, 64), (512, 512), (1500, 2048), (4000, 4096)])
def test_the_one_snapshot_that_is_kept_moves_to_where_turns_depart(most, waste):
    chance = Random(0)

    def rewritten(prompt):
        return prompt[: len(prompt) - chance.randint(0, most)] + text(most + 300)

    prefilled, _ = converse(replica(24), [text(12_000) for _ in range(16)], rewritten, turns=4)
    assert prefilled <= 300 + most + max(waste - most // 4, 0) + PAGE


def test_it_moves_back_when_turns_only_append_again():
    scheduler = replica(24)
    _, prompts = converse(scheduler, [text(3000) for _ in range(16)], lambda ids: ids[:-200] + text(500), turns=3)
    assert converse(scheduler, list(map(appended, prompts)), appended, turns=16)[0] <= 500 + PAGE
