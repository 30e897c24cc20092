from contextlib import ExitStack

import pytest

from kimi_launch.orchestrator.server import affinity
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.server.queue import RequestQueue
from kimi_launch.workers.kv_cache.hashing import hash_prompt
from tests.orchestrator.server.harness import HANG, served_model, serving, wait_until

ROUTES = ["complete", "chat", "message", "respond"]


@pytest.fixture(scope="module")
def api():
    with serving(served_model(max_seq_len=4096, tokens_per_block=2)) as api:
        yield api


@pytest.fixture(scope="module")
def permissive():
    with serving(served_model(max_seq_len=4096, max_batch_size=1, max_queued=0, allow_priority=True)) as api:
        yield api


def sent(api, route, **fields):
    getattr(api, route)(**fields).raise_for_status()
    return api.backend.requests[-1]


@pytest.mark.parametrize("route", ROUTES)
def test_any_request_may_give_way_and_only_the_recipe_lets_one_go_first(api, permissive, route):
    assert [sent(api, route, priority=each).priority for each in (None, 0, 5)] == [0, 0, 5]
    refusal = getattr(api, route)(priority=-1)
    assert (refusal.status_code, "server.allow_priority: true" in refusal.text) == (400, True)
    assert sent(permissive, route, priority=-(2**63)).priority == -(2**63)
    for bad in ("high", 1.5, 2**63):
        refusal = getattr(permissive, route)(priority=bad)
        assert (refusal.status_code, "priority" in refusal.text) == (400, True)


def test_a_full_queue_takes_only_a_request_of_an_earlier_priority(permissive):
    permissive.backend.play([97], HANG)
    with permissive.stream("POST", "/v1/completions", json={"prompt": "Hi", "stream": True}):
        statuses = [permissive.complete(max_tokens=1, priority=each).status_code for each in (1, 0, -1)]
    assert statuses == [429, 429, 200]
    wait_until(lambda: permissive.backend.cancelled)
    permissive.backend.play([97])


def test_the_queue_holds_at_most_twice_its_limit_and_gives_its_room_back():
    queue = RequestQueue(4, allow_priority=True)
    for _ in range(2):
        with ExitStack() as held:
            held.enter_context(queue.reserve())(4, 7)
            held.enter_context(queue.reserve())(4, 0)
            with pytest.raises(ApiError, match="8 of 8 sequences"), queue.reserve():
                pass


@pytest.mark.parametrize("route", ROUTES)
def test_a_request_carries_its_hint_and_its_prompts_hashes(api, route):
    request = sent(api, route, prompt_cache_key="a", cache_salt="salt")
    assert request.block_hashes == hash_prompt(request.prompt, 2, "salt") != b""
    assert request.session not in (None, sent(api, route, prompt_cache_key="b").session)
    assert sent(api, route).session is None
    for header in affinity.HEADERS:
        api.headers[header.title()] = "a"
        assert sent(api, route, prompt_cache_key="b").session == request.session
        del api.headers[header]
