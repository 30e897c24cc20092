from dataclasses import replace
from itertools import count

from kimi_launch.orchestrator.controller.routing import conversations
from kimi_launch.orchestrator.controller.routing.conversations import Conversations, Residents, Turn
from kimi_launch.orchestrator.controller.routing.policy import RoutingPolicy
from kimi_launch.workers.kv_cache.hashing import event_hashes, hash_prompt
from kimi_launch.workers.messages import (
    CacheEvent,
    EngineCoreOutputs,
    Request,
    RequestOutput,
    SamplingParams,
    SchedulerStats,
)
from tests.orchestrator.cluster.settings import BLOCK, dep_settings


def text(number, tokens=201):
    return [number] * tokens


class Replicas:
    """A policy for three replicas with batches of 4, whose reports the test makes up."""

    def __init__(self, num_pages=10_000, dcp_size=1):
        self.policy, self._ids = RoutingPolicy(dep_settings(3, dcp_size), num_pages), count()

    def request(self, prompt, **fields):
        return Request(
            id=next(self._ids), prompt=prompt, block_hashes=hash_prompt(prompt, BLOCK), max_tokens=9, **fields
        )

    def send(self, prompt, *, until="prefilling", **fields):
        request = self.request(prompt, **fields)
        replica = self.policy.choose(request, now_s=0)
        if until != "prefilling":
            self.policy.note_outputs(replica, EngineCoreOutputs([RequestOutput(request.id, [1])], SchedulerStats()))
        if until == "ended":
            self.policy.note_ended(replica, request.id)
        return replica

    def cache(self, replica, prompt, *, snapshot=True):
        blocks = event_hashes(hash_prompt(prompt, BLOCK))
        events = [CacheEvent(stored=True, kind="mla_attention", medium="GPU", hashes=blocks)]
        events += [CacheEvent(stored=True, kind="mamba", medium="GPU", hashes=blocks[-1:])] * snapshot
        self.policy.note_outputs(replica, EngineCoreOutputs([], SchedulerStats(), events))


def test_cold_prompts_spread_by_the_prefill_that_is_left():
    replicas = Replicas()
    assert [replicas.send(text(n, tokens)) for n, tokens in enumerate([200, 20, 200, 100, 100])] == [0, 1, 2, 1, 0]


def test_a_cached_prefix_is_left_only_once_the_wait_for_a_slot_costs_more():
    replicas = Replicas()
    replicas.cache(1, text(0))
    assert [replicas.send(text(0) + [n] * BLOCK, until="decoding") for n in range(1, 7)] == [1, 1, 1, 1, 1, 0]


def test_a_prompt_joins_a_prefill_that_shares_its_prefix():
    replicas = Replicas()
    assert [replicas.send(text(0) + [n] * 20) for n in range(1, 4)] == [0, 0, 0]
    assert replicas.send(text(0, 4) + text(9)) == 1


def test_the_choices_of_a_cold_prompt_stay_together_until_the_batch_is_full():
    replicas = Replicas()
    first = replicas.request(text(0))
    choices = [replace(first, id=n, sampling=SamplingParams(choice=n)) for n in range(12)]
    chosen = [replicas.policy.choose(each, now_s=0) for each in choices]
    assert chosen[:4] == [0] * 4
    assert max(map(chosen.count, range(3))) <= 6


def test_pages_without_a_snapshot_attract_less_than_a_snapshot():
    replicas = Replicas()
    replicas.cache(2, text(0), snapshot=False)
    assert replicas.send(text(0) + text(1, 8), until="ended") == 2
    replicas.cache(1, text(0, 100))
    assert replicas.send(text(0) + text(2, 8)) == 1


def test_a_prompt_that_is_to_be_scored_gains_nothing_from_a_cache():
    replicas = Replicas()
    replicas.cache(2, text(0))
    assert replicas.send(text(0), score_prompt=True) == 0


def test_a_cold_prompt_goes_where_it_evicts_nothing():
    replicas = Replicas(num_pages=100)
    for replica in (0, 1):
        replicas.cache(replica, text(replica, 400))
    assert replicas.send(text(5)) == 2


def test_under_dcp_a_replica_has_the_pages_of_all_its_ranks():
    replicas = Replicas(num_pages=100, dcp_size=4)
    for replica in (0, 1):
        replicas.cache(replica, text(replica, 400))
    assert replicas.send(text(5)) == 0


def test_a_reset_and_a_restart_empty_the_index():
    replicas = Replicas()
    for replica in (1, 2):
        replicas.cache(replica, text(0, 100 * replica))
    replicas.policy.note_outputs(2, EngineCoreOutputs([], SchedulerStats(), prefix_cache_reset=True))
    assert replicas.send(text(0) + text(1, 8), until="ended") == 1
    replicas.policy.note_restart(1)
    assert replicas.send(text(0) + text(2, 8)) == 0


def test_a_hint_keeps_a_conversation_whose_text_has_changed():
    replicas = Replicas()
    homes = [replicas.send(text(n), session=n, until="ended") for n in range(3)]
    assert [replicas.send(text(10 + n), session=n, until="ended") for n in (2, 2, 0, 1)] == [2, 2, 0, 1]
    assert homes == [0, 1, 2]


def test_one_hint_for_everybody_does_not_pull_them_to_one_replica():
    replicas = Replicas()
    chosen = [replicas.send(text(n), session=7) for n in range(9)]
    assert list(map(chosen.count, range(3))) == [3, 3, 3]


def test_conversations_expire_and_their_tables_are_bounded(monkeypatch):
    monkeypatch.setattr(conversations, "MAX_REMEMBERED", 10)
    known = Conversations(1)
    for number in range(100):
        known.add(Turn(0, number), session=number, tokens=5, now_s=0, follows=False)
    assert known.residents == [Residents(10, 50)]
    assert known.take_previous(89, [89], now_s=1) is None
    assert known.take_previous(None, [95, 500], now_s=1) == Turn(0, 95)
    assert known.residents == [Residents(9, 45)]
    assert known.take_previous(99, [], now_s=conversations.ACTIVE_S + 1) == Turn(0, 99)
    assert known.residents == [Residents()]
