"""This module turns a rank's free memory into the KV cache's pools. The rank and preflight both size them here."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from kimi_launch.workers.spec.memory.kv_cache import CacheKind, cache_groups, stage_cache_groups, unit_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES

SCORED_ROWS = 256  # so many of a prompt's rows have logits at one time
TOWER_PIECE_PATCHES = 8192  # so many pass through the tower's layers at a time, except in attention
MAX_IMAGE_TOKENS = 17 * 1024  # K3's limit of 65,536 patches makes 16,384, and padding the edges adds to that
MAX_DEFERRED_ROWS = 256  # so many rows of the drafter's KV may wait, to be written together
CPU_POOL_BYTES = 2**30  # of each pool, over all CPU ranks, unless the recipe needs or allows otherwise
TRANSFER_PIECE_BYTES = 64 * 2**20  # packed at a time, or one unit
CPU_KV_PIECE_BYTES = 4 * 2**20
SYMMETRIC_BUFFER_BYTES = 4 * 2**20  # and so the largest all-reduce that can go through symmetric memory
LOAD_WINDOWS = 8  # in the loader's ring: one is copied from while the others are read into
SHORT_CONVERSATION_TOKENS = 8192  # Each needs a state snapshot, and more slots than such conversations would be idle.
AMPLE_TOKENS = 2**19  # of pages for each running request: two long agents' contexts
_DRIVER_GRANULE_BYTES = 2 * 2**20


class PoolSizes(NamedTuple):
    """These are the sizes of one rank's pools, besides the reserved units and the running requests' slots."""

    pages: int
    snapshots: int = 0  # slots for KDA state snapshots; with none, prefixes are not reused

    @classmethod
    def common(cls, sizes: Iterable["PoolSizes"]) -> "PoolSizes":
        """Returns what all these ranks have room for. A unit's number must be valid on every rank of every stage."""
        return cls(*map(min, zip(*sizes, strict=True)))


def state_pool_bytes(settings: EngineSettings) -> int:
    return (1 + settings.max_batch_size) * unit_bytes(settings, "mamba")


def pool_bytes(settings: EngineSettings, sizes: PoolSizes) -> int:
    states = state_pool_bytes(settings) + sizes.snapshots * unit_bytes(settings, "mamba")
    return states + (1 + sizes.pages) * unit_bytes(settings, "mla_attention")


def block_residual_bytes(settings: EngineSettings) -> int:
    """Returns the size of the residual stream's buffer, which also receives what the stage before sends."""
    vector_bytes = settings.model.hidden_size * DTYPE_BYTES[settings.dtype]
    return settings.stage.num_vectors_held * settings.max_stream_rows * vector_bytes


def image_rows(settings: EngineSettings) -> int:
    """Returns the tokens of the largest image, and so the rows of the first stage's encoder cache."""
    has_tower = settings.model.vision and settings.stage.is_first
    return min(MAX_IMAGE_TOKENS, settings.max_prompt_tokens) if has_tower else 0


def image_feature_bytes(settings: EngineSettings) -> int:
    return image_rows(settings) * settings.model.hidden_size * DTYPE_BYTES[settings.dtype]


def page_table_bytes(settings: EngineSettings) -> int:
    """Under DCP an indexer needs a second table, of each page's place in its sequence."""
    tables = 2 if settings.model.dsa and settings.parallel_config.dcp_size > 1 else 1
    return tables * (1 + settings.max_batch_size) * settings.pages_for(settings.max_seq_len) * 4


def slot_state_bytes(settings: EngineSettings) -> int:
    """Returns the size of each slot's newest token, drafts and position."""
    return (1 + settings.max_batch_size) * (4 * (1 + settings.max_draft_len) + 8)


def penalty_table_bytes(settings: EngineSettings) -> int:
    """Returns the size of the penalties' tables: a prompt flag and an output count for each slot and token id."""
    return (1 + settings.max_batch_size) * settings.model.vocab_size * (1 + 4)


def logit_bias_bytes(settings: EngineSettings) -> int:
    return (1 + settings.max_batch_size) * -(-settings.model.vocab_size // settings.parallel_config.attn_tp_size) * 4


def rollback_bytes(settings: EngineSettings) -> int:
    """Returns the bytes kept to undo rejected drafts.

    Each verified token has three convolution inputs, and three FP32 vectors to replay.
    """
    if not settings.max_draft_len:
        return 0
    kda, item = settings.model.kda, DTYPE_BYTES[settings.dtype]
    channels = (
        settings.stage.layer_types.count("kda") * settings.parallel_config.own_heads(kda.num_heads) * kda.head_dim
    )
    return (1 + settings.max_batch_size) * (1 + settings.max_draft_len) * channels * 3 * (item + 4)


def host_page_bytes(settings: EngineSettings) -> int:
    """Returns the room that a page takes in each rank's host buffer. All stages use the same offsets."""
    return max(map(_page_share_bytes, settings.for_each_stage()))


def host_state_bytes(settings: EngineSettings) -> int:
    return _largest_state_bytes(settings.for_rank(0))


@lru_cache(maxsize=16)
def _largest_state_bytes(settings: EngineSettings) -> int:
    """Preflight asks for this in every stage of every layout that it tries."""
    return max(unit_bytes(stage, "mamba") for stage in settings.for_each_stage())


def _page_share_bytes(settings: EngineSettings) -> int:
    """The ranks that hold a page alike keep one copy on the host between them."""
    num_kv_replicas = settings.parallel_config.num_kv_replicas
    groups = (group for group in stage_cache_groups(settings) if group.kind == "mla_attention")
    layers = ((len(group.layers), array) for group in groups for array in group.arrays)
    return sum(
        count * -(-math.prod(array.shape) * DTYPE_BYTES[array.dtype] // num_kv_replicas) for count, array in layers
    )


def num_units(settings: EngineSettings, sizes: PoolSizes, kind: CacheKind) -> int:
    """Returns the pages or the state slots in a rank's pool, the reserved one included."""
    return 1 + (sizes.pages if kind == "mla_attention" else settings.max_batch_size + sizes.snapshots)


def kv_piece_bytes(settings: EngineSettings) -> int:
    """Returns the most that a decode rank reads from a prefill rank at a time. It is at least one layer's unit."""
    largest = max(array.nbytes for group in cache_groups(settings) for array in group.arrays)
    return max(TRANSFER_PIECE_BYTES if settings.kernels.capability else CPU_KV_PIECE_BYTES, largest)


def kv_connector_bytes(settings: EngineSettings) -> int:
    """Returns the room for the pieces of a handover. A late read may keep one while the next uses another."""
    return 0 if settings.role == "both" else 2 * kv_piece_bytes(settings)


def staging_bytes(settings: EngineSettings) -> int:
    """Returns the room for packing units on their way to the host, and for gathering them on their way back."""
    if not settings.host_cache_size:
        return 0
    piece = min(TRANSFER_PIECE_BYTES, settings.host_cache_size * settings.parallel_config.num_kv_replicas)
    return 4 * max(piece, unit_bytes(settings, "mla_attention")) + 2 * host_state_bytes(settings)


def load_block_bytes(weights_bytes: int) -> int:
    """The loader's reads have this size. A rank with under 1 GiB of weights makes small ones, to need little memory."""
    return 8 * 2**20 if weights_bytes >= 2**30 else 2**19


def load_staging_bytes(weights_bytes: int) -> int:
    """Each rank adds this much to its node's ring of host memory, for as long as it loads."""
    return LOAD_WINDOWS * load_block_bytes(weights_bytes)


def symmetric_bytes(settings: EngineSettings) -> int:
    """Returns the all-reduce's buffer and a granule for its signals, on GPUs that turn out to allow it."""
    tried = settings.symmetric_all_reduce and settings.parallel_config.attn_tp_size > 1
    return SYMMETRIC_BUFFER_BYTES + _DRIVER_GRANULE_BYTES if tried else 0


def wanted_snapshots(settings: EngineSettings) -> int:
    """Returns the recipe's number of state snapshots, or enough for every running request's prompt and output."""
    return (settings.num_snapshots or 2 * settings.max_batch_size) if settings.enable_block_reuse else 0


def gpu_pool_sizes(settings: EngineSettings, free_bytes: int, step_bytes: int) -> PoolSizes:
    """Returns what fits beside the running states, given what is free after the load and what a step needs."""
    room = min(int(settings.free_gpu_memory_fraction * free_bytes), free_bytes - step_bytes)
    room -= pool_bytes(settings, PoolSizes(0))
    if room < 0:
        return PoolSizes(0)
    page_bytes, slot_bytes = unit_bytes(settings, "mla_attention"), unit_bytes(settings, "mamba")
    most = _capped(settings, room // page_bytes if page_bytes else _pages_of_full_batch(settings))
    spare = max(room - settings.rank_pages_for(settings.max_seq_len) * page_bytes, 0)
    snapshots = _useful_snapshots(settings, most, _snapshots_within(settings, spare))
    return PoolSizes(min(most, (room - snapshots * slot_bytes) // max(page_bytes, 1)), snapshots)


def cpu_pool_sizes(settings: EngineSettings) -> PoolSizes:
    """CPU ranks share their node's memory with everything else, so they take little unless asked to."""
    share = CPU_POOL_BYTES // max(settings.parallel_config.world_size, 4)
    if settings.kv_cache_max_tokens is not None:
        pages = settings.rank_pages_for(settings.kv_cache_max_tokens)
    else:
        modest = share // max(unit_bytes(settings, "mla_attention"), 1)
        pages = max(min(modest, _pages_of_full_batch(settings)), settings.rank_pages_for(settings.max_seq_len))
    snapshots = settings.num_snapshots or share // max(unit_bytes(settings, "mamba"), 1)
    return PoolSizes(pages, _useful_snapshots(settings, pages, snapshots))


def _snapshots_within(settings: EngineSettings, spare_bytes: int) -> int:
    """Shares out between snapshot slots and pages what one sequence of `max_seq_len` leaves.

    The slots suffice for pages that are full of short conversations. As agents need pages more, the slots take at most
    a quarter, or up to half if the pages stay ample or the running requests need them.
    """
    page_bytes, slot_bytes = unit_bytes(settings, "mla_attention"), max(unit_bytes(settings, "mamba"), 1)
    most = spare_bytes // slot_bytes
    if settings.num_snapshots:
        return min(settings.num_snapshots, most)
    useful = spare_bytes // (slot_bytes + settings.rank_pages_for(SHORT_CONVERSATION_TOKENS) * page_bytes)
    ample_bytes = settings.max_batch_size * settings.rank_pages_for(AMPLE_TOKENS) * page_bytes
    affordable = max(most // 4, (spare_bytes - ample_bytes) // slot_bytes)
    return min(max(min(useful, affordable), wanted_snapshots(settings)), most // 2)


def _useful_snapshots(settings: EngineSettings, pages: int, affordable: int) -> int:
    """Caps the snapshots: no more than one for each page, and a rolling one for each request, can be in use."""
    most = max(pages * settings.parallel_config.dcp_size + settings.max_batch_size, wanted_snapshots(settings))
    return min(affordable, most) if settings.enable_block_reuse else 0


def _pages_of_full_batch(settings: EngineSettings) -> int:
    return settings.max_batch_size * settings.rank_pages_for(settings.max_seq_len)


def _capped(settings: EngineSettings, pages: int) -> int:
    return (
        pages
        if settings.kv_cache_max_tokens is None
        else min(pages, settings.rank_pages_for(settings.kv_cache_max_tokens))
    )
