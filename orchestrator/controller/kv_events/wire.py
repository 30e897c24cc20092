"""This module encodes the engine's cache events in vLLM's format, of which the order of the fields is a part."""

from collections.abc import Sequence
from typing import Any

import msgspec

from kimi_launch.workers.kv_cache.hashing import Extra
from kimi_launch.workers.messages import CacheEvent
from kimi_launch.workers.spec.memory.kv_cache import cache_groups, event_block_size
from kimi_launch.workers.spec.settings import EngineSettings


class BlockStored(msgspec.Struct, tag=True, omit_defaults=True, kw_only=True):
    """This event says that blocks have entered a tier of the cache.

    The fields that we never set are declared too: msgspec sizes the map's header for all sixteen keys.
    """

    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: Sequence[int]
    block_size: int
    lora_id: int | None
    medium: str
    lora_name: str | None
    extra_keys: list[list[Any] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    ownership: str | None = None
    session_id: str | None = None
    lookahead_token_ids: list[list[int]] | None = None


class BlockRemoved(msgspec.Struct, tag=True, omit_defaults=True, kw_only=True):
    """This event says that blocks have left a tier of the cache."""

    block_hashes: list[int]
    medium: str
    group_idx: int | None = None


class AllBlocksCleared(msgspec.Struct, tag=True):
    """This event says that the whole cache is empty."""


def encode_cleared(replica: int, unix_time: float) -> bytes:
    return msgspec.msgpack.encode([unix_time, [AllBlocksCleared()], replica])


class BatchEncoder:
    """The encoder turns one step's cache events into one of vLLM's event batches."""

    def __init__(self, settings: EngineSettings) -> None:
        groups = cache_groups(settings)
        self._block_size = event_block_size(groups, settings)
        # A router would take a draft group for the main one.
        self._group_of = {group.kind: index for index, group in enumerate(groups) if group.role == "target"}

    def encode(self, events: Sequence[CacheEvent], replica: int, unix_time: float) -> bytes:
        announced = [self._translate(event) for event in events if event.kind in self._group_of]
        return msgspec.msgpack.encode([unix_time, announced, replica])

    def _translate(self, event: CacheEvent) -> BlockStored | BlockRemoved:
        group = self._group_of[event.kind]
        if not event.stored:
            return BlockRemoved(block_hashes=event.hashes, medium=event.medium, group_idx=group)
        return BlockStored(
            block_hashes=event.hashes,
            parent_block_hash=event.parent,
            token_ids=event.token_ids,
            block_size=self._block_size,
            lora_id=None,
            medium=event.medium,
            lora_name=None,
            extra_keys=[_untagged(extras) for extras in event.extras] or None,
            group_idx=group,
            kv_cache_spec_kind=event.kind,
        )


def _untagged(extras: Sequence[Extra]) -> list[Any] | None:
    """An image becomes [id, offset], and a salt its text."""
    return [values if tag == "mm" else values[0] for tag, *values in extras] or None
