"""A prompt that is packed from its session's last one must equal one that is packed whole."""

from random import Random

import pytest

from kimi_launch.orchestrator.simulator.prompts import Prompts
from kimi_launch.workers.kv_cache.hashing import hash_prompt


@pytest.mark.parametrize("block_size", [4, None])
def test_prompts_that_grow_shrink_or_change_are_packed_as_if_alone(block_size):
    random, prompts = Random(0), Prompts(block_size)
    histories, packed = {"a": [], "b": [], None: []}, []
    for _ in range(300):
        session = random.choice(list(histories))
        kept = histories[session][: random.choice([1000, 1000, random.randrange(40)])]
        tokens = histories[session] = kept + random.choices(range(70_000), k=random.randrange(not kept, 12))
        packed.append((tokens, *prompts.pack(tokens.copy(), session)))
    for tokens, ids, hashes in packed:
        assert (ids, hashes) == (tokens, hash_prompt(tokens, block_size) if block_size else b"")
