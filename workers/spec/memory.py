"""How a rank's free memory becomes pools. The rank and preflight both size them here."""

from kimi_launch.workers.spec.cache import unit_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.tensors import DTYPE_BYTES

SCORED_ROWS = 256  # of a prompt, whose logits exist at one time
CPU_POOL_BYTES = 256 * 2**20  # of pages on a CPU rank, unless the recipe needs or allows otherwise


def state_pool_bytes(settings: EngineSettings) -> int:
    return (1 + settings.max_batch_size) * unit_bytes(settings, "mamba")


def pool_bytes(settings: EngineSettings, pages: int) -> int:
    return state_pool_bytes(settings) + (1 + pages) * unit_bytes(settings, "mla_attention")


def bank_bytes(settings: EngineSettings) -> int:
    return settings.model.bank_rows * settings.max_num_tokens * settings.model.hidden * DTYPE_BYTES[settings.dtype]


def page_table_bytes(settings: EngineSettings) -> int:
    return (1 + settings.max_batch_size) * settings.pages_for(settings.max_seq_len) * 4


def penalty_table_bytes(settings: EngineSettings) -> int:
    """For each slot and token id: whether the prompt has it, and its count in the output."""
    return (1 + settings.max_batch_size) * settings.model.vocab * (1 + 4)


def rollback_bytes(settings: EngineSettings) -> int:
    """For undoing rejected drafts: each verified token's FP32 write, key and gate, and convolution inputs."""
    if not settings.draft_tokens:
        return 0
    kda, item = settings.model.kda, DTYPE_BYTES[settings.dtype]
    channels = settings.model.layers.count("kda") * settings.layout.own_heads(kda.heads) * kda.head_dim
    each = (1 + settings.draft_tokens) * (4 + 2 * item) + settings.draft_tokens * 3 * item
    return (1 + settings.max_batch_size) * channels * each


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
        return settings.rank_pages_for(settings.max_cache_tokens)
    modest = CPU_POOL_BYTES // max(unit_bytes(settings, "mla_attention"), 1)
    return max(min(modest, _pages_of_full_batch(settings)), settings.rank_pages_for(settings.max_seq_len))


def _pages_of_full_batch(settings: EngineSettings) -> int:
    return settings.max_batch_size * settings.rank_pages_for(settings.max_seq_len)


def _capped(settings: EngineSettings, pages: int) -> int:
    return (
        pages if settings.max_cache_tokens is None else min(pages, settings.rank_pages_for(settings.max_cache_tokens))
    )
