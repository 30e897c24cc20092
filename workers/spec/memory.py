"""How a rank's free memory becomes pools. The rank and preflight both size them here."""

from kimi_launch.kernels.support import MLA_PREFILL_ROWS
from kimi_launch.workers.spec.cache import unit_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.tensors import DTYPE_BYTES

SCORED_ROWS = 256  # of a prompt, whose logits exist at one time
CPU_POOL_BYTES = 256 * 2**20  # of pages on a CPU rank, unless the recipe needs or allows otherwise


def state_pool_bytes(settings: EngineSettings) -> int:
    return (1 + settings.max_batch_size) * unit_bytes(settings, "mamba")


def pool_bytes(settings: EngineSettings, pages: int) -> int:
    return state_pool_bytes(settings) + (1 + pages) * unit_bytes(settings, "mla_attention")


def attention_workspace_bytes(settings: EngineSettings) -> int:
    """An allowance for the attention kernels' scratch memory, which a step with no cache never asks for."""
    kda, mla, ways = settings.model.kda, settings.model.mla, settings.layout.replica_ranks
    item, tokens = DTYPE_BYTES[settings.dtype], settings.max_num_tokens
    # Each span ends in a chunk that is padded; a chunk's inputs and products take up to ten FP32 copies.
    chunked = (tokens + 64 * settings.max_batch_size) * (kda.heads // ways) * kda.head_dim * 4 * 10
    expanded = MLA_PREFILL_ROWS * (mla.heads // ways * (mla.nope_dim + mla.value_dim) + mla.row_width) * item
    accumulated = tokens * (mla.heads // ways) * mla.value_dim * 4
    return max(chunked, 2 * (expanded + accumulated))


def gpu_pool_pages(settings: EngineSettings, free_bytes: int, step_bytes: int) -> int:
    """The pages that fit beside the state slots, given what is free after the load and what a step needs."""
    room = min(int(settings.free_memory_fraction * free_bytes), free_bytes - step_bytes) - pool_bytes(settings, 0)
    page_bytes = unit_bytes(settings, "mla_attention")
    if room < 0:
        return 0
    return _capped(settings, room // page_bytes if page_bytes else _pages_of_full_batch(settings))


def cpu_pool_pages(settings: EngineSettings) -> int:
    """CPU ranks share their node's memory with everything else, so they take little unless asked to."""
    if settings.max_cache_tokens is not None:
        return settings.pages_for(settings.max_cache_tokens)
    modest = CPU_POOL_BYTES // max(unit_bytes(settings, "mla_attention"), 1)
    return max(min(modest, _pages_of_full_batch(settings)), settings.pages_for(settings.max_seq_len))


def _pages_of_full_batch(settings: EngineSettings) -> int:
    return settings.max_batch_size * settings.pages_for(settings.max_seq_len)


def _capped(settings: EngineSettings, pages: int) -> int:
    return pages if settings.max_cache_tokens is None else min(pages, settings.pages_for(settings.max_cache_tokens))
