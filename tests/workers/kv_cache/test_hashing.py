import json

import pytest

from kimi_launch.workers.kv_cache.hashing import ROOT, BlockHasher, event_hash, event_hashes, hash_prompt
from kimi_launch.workers.messages import Image, TokenIds
from tests.support.golden import FIXTURES

VECTORS = json.loads((FIXTURES / "kv_events.json").read_text())["block_hashes"]
CHAINS = {chain["name"]: chain for chain in VECTORS["chains"]}


def hasher_for(chain):
    images = [Image(**image) for image in chain.get("images", [])]
    return BlockHasher(VECTORS["block_size"], chain.get("cache_salt"), images)


def test_the_root_is_vllms():
    assert ROOT.hex() == VECTORS["root_parent_hex"]


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_digests_are_vllms(chain):
    digests = hasher_for(chain).digests(chain["token_ids"], len(chain["blocks"]))
    expected = [(block["digest_hex"], block["event_hash"]) for block in chain["blocks"]]
    assert [(digest.hex(), event_hash(digest)) for digest in digests] == expected


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_the_order_of_asking_changes_no_digest(chain):
    hasher, expected = hasher_for(chain), [block["digest_hex"] for block in chain["blocks"]]
    for first, blocks in ((1, 2), (0, 1), (2, 3), (0, 3), (3, 3)):
        assert [digest.hex() for digest in hasher.digests(chain["token_ids"], blocks, first)] == expected[first:blocks]


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_a_hasher_goes_on_from_the_prompts_hashes_without_reading_the_prompt(chain):
    size, ids, expected = VECTORS["block_size"], chain["token_ids"], [block["digest_hex"] for block in chain["blocks"]]
    extras = chain.get("cache_salt"), [Image(**image) for image in chain.get("images", [])]
    for blocks in range(len(expected) + 1):
        known = hash_prompt(TokenIds(ids[: blocks * size + 1]), size, *extras)
        assert event_hashes(known) == [block["event_hash"] for block in chain["blocks"][:blocks]]
        hasher, unread = BlockHasher(size, *extras, known), [None] * blocks * size + ids[blocks * size :]
        for first, end in ((2, 3), (0, 1), (1, 2), (0, 3), (3, 3)):
            assert [digest.hex() for digest in hasher.digests(unread, end, first)] == expected[first:end]


def test_a_block_is_not_read_unless_it_is_asked_for():
    chain = CHAINS["text"]
    digests = hasher_for(chain).digests([*chain["token_ids"][:4], None, None, None, None], 1)
    assert [digest.hex() for digest in digests] == [chain["blocks"][0]["digest_hex"]]


def test_a_salt_reaches_every_block_and_an_image_only_those_from_its_start():
    def digests(**keys):
        return list(BlockHasher(4, **keys).digests([7] * 16, 4))

    def same(ours, theirs):
        return [a == b for a, b in zip(ours, theirs, strict=True)]

    assert same(digests(), digests(salt="a")) == same(digests(salt="b"), digests(salt="a")) == [False] * 4
    assert same(digests(images=[Image("aa", 8, 4)]), digests(images=[Image("bb", 8, 4)])) == [True, True, False, False]
