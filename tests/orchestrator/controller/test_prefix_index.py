import asyncio

import pytest

from kimi_launch.orchestrator.controller.routing import prefix_index
from kimi_launch.orchestrator.controller.routing.prefix_index import Match, PrefixIndex
from kimi_launch.workers.kv_cache.hashing import BlockHasher, event_hash
from kimi_launch.workers.messages import CacheEvent, Request
from tests.orchestrator.cluster.settings import BLOCK, dep_settings

PROMPT = list(range(5 * BLOCK))


def hashes(prompt=PROMPT, salt=None):
    return [event_hash(digest) for digest in BlockHasher(BLOCK, salt).digests(prompt, len(prompt) // BLOCK)]


def rows(blocks, medium="GPU", stored=True):
    return CacheEvent(stored=stored, kind="mla_attention", medium=medium, hashes=blocks)


def checkpoint(block, medium="GPU", stored=True):
    return CacheEvent(stored=stored, kind="mamba", medium=medium, hashes=[block])


def resumable(directory, prompt=PROMPT, **fields):
    matches = asyncio.run(directory.matches(Request(id=0, prompt=prompt, max_tokens=1, **fields)))
    return {replica: match.resumable for replica, match in matches.items() if match.resumable}


@pytest.fixture
def directory():
    return PrefixIndex(dep_settings(3))


def test_a_prompt_resumes_at_the_last_checkpoint_below_its_length(directory):
    blocks = hashes()
    directory.record(0, [rows(blocks)])
    directory.record(1, [rows(blocks), checkpoint(blocks[1]), checkpoint(blocks[4])])
    directory.record(2, [rows(blocks[:2]), rows(blocks[2:], "CPU"), checkpoint(blocks[3], "CPU")])
    assert resumable(directory) == {1: 2 * BLOCK, 2: 4 * BLOCK}
    assert resumable(directory, [*PROMPT, 0]) == {1: 5 * BLOCK, 2: 4 * BLOCK}


def test_a_block_is_lost_only_when_it_has_left_both_tiers(directory):
    blocks = hashes()
    directory.record(0, [rows(blocks), rows(blocks, "CPU"), checkpoint(blocks[0]), checkpoint(blocks[3])])
    directory.record(0, [rows(blocks[1:2], stored=False)])
    assert resumable(directory) == {0: 4 * BLOCK}
    directory.record(0, [rows(blocks[1:2], "CPU", stored=False)])
    assert resumable(directory) == {0: BLOCK}
    directory.record(0, [checkpoint(blocks[0], stored=False)])
    assert resumable(directory) == {}


def test_pages_without_a_checkpoint_count_too(directory):
    directory.record(1, [rows(hashes()[:2])])
    assert asyncio.run(directory.matches(Request(id=0, prompt=PROMPT, max_tokens=1))) == {1: Match(0, 2 * BLOCK)}


def test_salts_are_kept_apart_and_scoring_gains_nothing(directory):
    for replica, salt in enumerate([None, "a"]):
        blocks = hashes(salt=salt)
        directory.record(replica, [rows(blocks), checkpoint(blocks[0])])
    assert [resumable(directory, cache_salt=salt) for salt in (None, "a", "b")] == [{0: BLOCK}, {1: BLOCK}, {}]
    assert resumable(directory, score_prompt=True) == {}


def test_hashing_stops_at_the_first_block_that_no_replica_has(directory):
    blocks = hashes()
    directory.record(0, [rows(blocks[:2]), checkpoint(blocks[1])])
    unhashable = [None] * 10 * BLOCK
    assert resumable(directory, PROMPT[: 3 * BLOCK] + unhashable) == {0: 2 * BLOCK}


def test_long_prompts_hold_up_other_tasks_for_one_slice_at_a_time(directory, monkeypatch):
    prompt = [1] * 100_001
    blocks, hashed, between_turns = hashes(prompt), [], []
    directory.record(2, [rows(blocks), checkpoint(blocks[-1])])
    monkeypatch.setattr(prefix_index, "event_hash", lambda digest: hashed.append(digest) or event_hash(digest))

    async def watch():
        request = Request(id=0, prompt=prompt, max_tokens=1)
        lookups = asyncio.gather(*(directory.matches(request) for _ in range(3)))
        while not lookups.done():
            hashed.clear()
            await asyncio.sleep(0)
            between_turns.append(len(hashed) * BLOCK)
        return lookups.result()

    assert asyncio.run(watch()) == [{2: Match(100_000, 100_000)}] * 3
    assert between_turns[0] == 3 * 8192
    assert max(between_turns[1:]) == 8192
