"""The counts of `benchmarks/routing.py`, on `dep16_gb300`."""

import pytest

from benchmarks.routing import agents, most_conversations_on_a_replica, recomputed_for_choices
from kimi_launch.orchestrator.workloads.agents import Agents

PAGE = 64


@pytest.mark.parametrize("cached", [True, False])
def test_a_documents_choices_prefill_it_at_most_once(cached):
    assert recomputed_for_choices(8, cached=cached) <= 8 * PAGE + (0 if cached else 130_000)


@pytest.mark.parametrize("hints", [True, False])
def test_a_shared_system_prompt_does_not_pull_conversations_to_one_replica(hints):
    assert most_conversations_on_a_replica(32, hints=hints) <= 5


@pytest.mark.slow
def test_conversations_stay_where_they_are_and_use_every_replica_even_without_hints():
    workload = Agents(
        128, system_tokens=15_000, own_tokens=5000, context_tokens=50_000, answer_tokens=40, duration_s=20
    )
    found = agents(workload, hints=False)
    assert (found.moved < 0.03, found.empty_replicas, found.busiest < 1.6) == (True, 0, True), str(found)
