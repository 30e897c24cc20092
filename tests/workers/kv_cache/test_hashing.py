import json

import pytest

from kimi_launch.workers.kv_cache.hashing import ROOT, BlockHasher, event_hash
from kimi_launch.workers.messages import Image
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


def test_a_block_is_not_read_until_it_is_reached():
    chain = CHAINS["text"]
    digests = hasher_for(chain).digests([*chain["token_ids"][:4], None, None, None, None], 2)
    assert next(digests).hex() == chain["blocks"][0]["digest_hex"]
    with pytest.raises(TypeError):
        next(digests)


def test_a_salt_reaches_every_block_and_an_image_only_those_from_its_start():
    def digests(**keys):
        return list(BlockHasher(4, **keys).digests([7] * 16, 4))

    def same(ours, theirs):
        return [a == b for a, b in zip(ours, theirs, strict=True)]

    assert same(digests(), digests(salt="a")) == same(digests(salt="b"), digests(salt="a")) == [False] * 4
    assert same(digests(images=[Image("aa", 8, 4)]), digests(images=[Image("bb", 8, 4)])) == [True, True, False, False]
