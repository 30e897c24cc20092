"""The prefix index knows which replica has cached how much of a prompt, from the replicas' KV cache events."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from kimi_launch.workers.kv_cache.hashing import BlockHasher, event_hash
from kimi_launch.workers.messages import CacheEvent, Request
from kimi_launch.workers.spec.settings import EngineSettings

_TOKENS_AT_ONCE = 8192  # a few milliseconds of hashing


class Match(NamedTuple):
    """A match is the number of a prompt's first tokens that one replica has cached."""

    resumable: int = 0  # tokens with both MLA pages and a state snapshot at their end
    paged: int = 0  # tokens with pages; those past `resumable` are computed again, and leave a snapshot for the next


class _CachedHashes:
    """This holds the hashes of one replica's cached blocks, for each kind of cache and each tier."""

    def __init__(self) -> None:
        self._hashes: defaultdict[tuple[str, str], set[int]] = defaultdict(set)

    def apply(self, event: CacheEvent) -> None:
        hashes = self._hashes[event.kind, event.medium]
        if event.stored:
            hashes.update(event.hashes)
        else:
            hashes.difference_update(event.hashes)

    def has(self, kind: str, block: int) -> bool:
        return block in self._hashes[kind, "GPU"] or block in self._hashes[kind, "CPU"]


class PrefixIndex:
    """The index follows every replica's cached blocks, so that the router can prefer the longest cached prefix."""

    def __init__(self, settings: EngineSettings) -> None:
        self._block_size = settings.tokens_per_block
        self._replicas = [_CachedHashes() for _ in range(settings.parallel_config.dp_size)]
        self._hashing_lock = asyncio.Lock()

    def record(self, replica: int, events: Iterable[CacheEvent]) -> None:
        if len(self._replicas) > 1:  # else there is nothing to choose
            for event in events:
                self._replicas[replica].apply(event)

    def clear(self, replica: int) -> None:
        self._replicas[replica] = _CachedHashes()

    async def matches(self, request: Request) -> dict[int, Match]:
        """Returns a match for each replica that has some of the prompt. Hashing stops where none has more."""
        matches: dict[int, Match] = {}
        if request.score_prompt:
            return matches
        size, holders = self._block_size, dict(enumerate(self._replicas))
        hasher = BlockHasher(size, request.cache_salt, request.images)
        usable = (len(request.prompt) - 1) // size  # the last token has to run, for its logits
        for blocks, block in enumerate(map(event_hash, hasher.digests(request.prompt, usable)), 1):
            holders = {replica: held for replica, held in holders.items() if held.has("mla_attention", block)}
            if not holders:
                break
            for replica, held in holders.items():
                resumable = blocks * size if held.has("mamba", block) else matches.get(replica, Match()).resumable
                matches[replica] = Match(resumable, blocks * size)
            if blocks * size % _TOKENS_AT_ONCE < size:
                await self._yield_to_loop()
        return matches

    async def _yield_to_loop(self) -> None:
        """Makes long prompts take turns, so that other streams wait for one slice however many are being hashed."""
        async with self._hashing_lock:
            await asyncio.sleep(0)
