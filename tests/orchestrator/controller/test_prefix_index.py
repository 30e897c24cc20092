import gc

import pytest

from kimi_launch.orchestrator.controller.routing.prefix_index import Match, PrefixIndex
from kimi_launch.workers.kv_cache.hashing import BlockHasher, event_hash
from kimi_launch.workers.messages import CacheEvent
from tests.orchestrator.cluster.settings import BLOCK

PROMPT = list(range(5 * BLOCK))


def hashes(prompt=PROMPT, salt=None):
    return [event_hash(digest) for digest in BlockHasher(BLOCK, salt).digests(prompt, len(prompt) // BLOCK)]


def rows(blocks, medium="GPU", stored=True):
    return CacheEvent(stored=stored, kind="mla_attention", medium=medium, hashes=blocks)


def checkpoint(block, medium="GPU", stored=True):
    return CacheEvent(stored=stored, kind="mamba", medium=medium, hashes=[block])


def matches(directory, prompt=PROMPT, **fields):
    return list(directory.matches(hashes(prompt, **fields)))


def resumable(directory, prompt=PROMPT, **fields):
    found = matches(directory, prompt, **fields)
    return {replica: match.resumable for replica, match in enumerate(found) if match.resumable}


@pytest.fixture
def directory():
    return PrefixIndex(3, BLOCK)


def test_a_prompt_resumes_at_the_last_checkpoint_on_its_way(directory):
    blocks = hashes()
    directory.record(0, [rows(blocks)])
    directory.record(1, [rows(blocks), checkpoint(blocks[1]), checkpoint(blocks[4])])
    directory.record(2, [rows(blocks[:2]), rows(blocks[2:], "CPU"), checkpoint(blocks[3], "CPU")])
    assert resumable(directory) == {1: 5 * BLOCK, 2: 4 * BLOCK}
    assert resumable(directory, PROMPT[:-1]) == {1: 2 * BLOCK, 2: 4 * BLOCK}


def test_a_block_is_lost_only_when_it_has_left_both_tiers(directory):
    blocks = hashes()
    directory.record(0, [rows(blocks), rows(blocks, "CPU"), checkpoint(blocks[0]), checkpoint(blocks[3])])
    directory.record(0, [rows(blocks[1:], stored=False)])
    assert resumable(directory) == {0: 4 * BLOCK}
    directory.record(0, [rows(blocks[1:], "CPU", stored=False)])
    assert resumable(directory) == {0: BLOCK}
    directory.record(0, [checkpoint(blocks[0], stored=False)])
    assert resumable(directory) == {}


def test_pages_without_a_checkpoint_count_too(directory):
    directory.record(1, [rows(hashes()[:2])])
    assert matches(directory) == [Match(), Match(0, 2 * BLOCK), Match()]


def test_salts_are_kept_apart(directory):
    for replica, salt in enumerate([None, "a"]):
        blocks = hashes(salt=salt)
        directory.record(replica, [rows(blocks), checkpoint(blocks[0])])
    assert [resumable(directory, salt=salt) for salt in (None, "a", "b")] == [{0: BLOCK}, {1: BLOCK}, {}]


def test_the_garbage_collector_visits_no_block(directory):
    def references():
        return sum(len(gc.get_referents(each)) for each in gc.get_objects(generation=0))

    gc.collect()
    gc.disable()
    try:
        directory.record(0, [rows(list(range(2**40, 2**40 + 100_000)))])
        assert references() < 1000
    finally:
        gc.enable()
