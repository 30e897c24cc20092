"""A few seeds pass and have every kind of event between them, and faults that are planted in the product are caught."""

from collections import Counter
from dataclasses import replace

import pytest

from kimi_launch.orchestrator.controller.routing.replica import Replica, RoutedRequest
from kimi_launch.workers.kv_cache.manager import KVCacheManager
from tests.chaos.fleet import run_seed

pytestmark = pytest.mark.slow

SEEDS = (1, 3, 4, 9)
EXPECTED = [
    "seeds with one instance",
    "seeds with several instances of one role",
    "seeds with prefill apart",
    "seeds with DEP",
    "seeds with pipeline stages",
    "kills in a handover",
    "stalls",
    "hangs noticed",
    "planned restarts",
    "resumptions",
    "loads while the prefill goes on",
    "slow loads",
    "failed loads",
    "snapshots taken over from a host tier",
    "requests answered",
    "requests cancelled",
    "requests failed after two failed instances",
    "requests failed with resuming off",
]


def test_no_request_is_lost_doubled_or_stuck_and_nothing_leaks():
    seen = sum(map(run_seed, SEEDS), Counter())
    assert [name for name in EXPECTED if not seen[name]] == []


def test_it_catches_a_resumption_that_repeats_a_token(monkeypatch):
    as_resumed = RoutedRequest.as_resumed

    def forgetful(routed, request_id):
        return replace(as_resumed(routed, request_id), output_ids=routed.output_ids.tolist()[:-1])

    monkeypatch.setattr(RoutedRequest, "as_resumed", forgetful)
    with pytest.raises(AssertionError, match="a wrong, lost or doubled token"):
        run_seed(4)


def test_it_catches_an_offer_of_pages_that_are_still_being_written(monkeypatch):
    monkeypatch.setattr(KVCacheManager, "after_planned_steps", lambda _, on_finish: on_finish())
    with pytest.raises(AssertionError) as caught:
        run_seed(9)
    assert caught.traceback[-1].name == "forward"  # A step has found other contents than its tokens would give.


def test_it_catches_a_booking_that_outlives_its_request(monkeypatch):
    monkeypatch.setattr(Replica, "note_ended", lambda replica, request_id: replica.carried_by.pop(request_id, None))
    with pytest.raises(AssertionError, match="a load"):
        run_seed(1)
