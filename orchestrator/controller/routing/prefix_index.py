"""The prefix index knows which replica has cached how much of a prompt, from the replicas' KV cache events."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import NamedTuple

from kimi_launch.workers.messages import CacheEvent


class Match(NamedTuple):
    """A match is the number of a prompt's first tokens that one replica has cached."""

    resumable: int = 0  # tokens with both MLA pages and a state snapshot at their end
    paged: int = 0  # tokens with pages; those past `resumable` are computed again, and leave a snapshot for the next


class _CachedHashes:
    """This holds the hashes of one replica's cached blocks, for each kind of cache and each tier."""

    def __init__(self) -> None:
        # The garbage collector would visit every member of a set, and leaves a dict of plain values alone.
        self._hashes: defaultdict[tuple[str, str], dict[int, None]] = defaultdict(dict)

    def apply(self, event: CacheEvent) -> None:
        hashes = self._hashes[event.kind, event.medium]
        if event.stored:
            hashes.update(dict.fromkeys(event.hashes))
        else:
            for block in event.hashes:
                hashes.pop(block, None)

    def num_on_device(self) -> int:
        return len(self._hashes["mla_attention", "GPU"])

    def num_paged(self, blocks: list[int]) -> int:
        """A replica keeps no block without those before it, so this can bisect."""
        device, host = self._hashes["mla_attention", "GPU"], self._hashes["mla_attention", "CPU"]
        return bisect_left(blocks, True, key=lambda block: block not in device and block not in host)

    def num_resumable(self, blocks: list[int]) -> int:
        found = 0
        for medium in ("GPU", "CPU"):
            if snapshots := self._hashes["mamba", medium]:
                has_snapshot = map(snapshots.__contains__, reversed(blocks))
                found = next(compress(range(len(blocks), found, -1), has_snapshot), found)
        return found


class PrefixIndex:
    """The index follows every replica's cached blocks, so that the router knows what each would have to prefill."""

    def __init__(self, num_replicas: int, block_size: int) -> None:
        self._block_size = block_size
        self._replicas = [_CachedHashes() for _ in range(num_replicas)]

    def record(self, replica: int, events: Iterable[CacheEvent]) -> None:
        for event in events:
            self._replicas[replica].apply(event)

    def clear(self, replica: int) -> None:
        self._replicas[replica] = _CachedHashes()

    def device_tokens(self, replica: int) -> int:
        return self._replicas[replica].num_on_device() * self._block_size

    def matches(self, blocks: list[int]) -> Iterator[Match]:
        """Yields each replica's match for a prompt with these block hashes."""
        return (self.match(replica, blocks) for replica in range(len(self._replicas)))

    def match(self, replica: int, blocks: list[int]) -> Match:
        held = self._replicas[replica]
        paged = held.num_paged(blocks)
        return Match(held.num_resumable(blocks[:paged]) * self._block_size, paged * self._block_size)
