"""These functions give the shapes at which a rank calls the attention operators that have candidates."""

from collections.abc import Callable

from kimi_launch.kernels.registry.attention_kernels import (
    KdaPrefillShape,
    MlaDecodeShape,
    MlaPrefillShape,
    SparseMlaShape,
)
from kimi_launch.workers.spec.settings import EngineSettings


def mla_decode_shape(settings: EngineSettings) -> MlaDecodeShape:
    mla = settings.model.mla
    heads = settings.parallel_config.decode_heads(mla.num_attention_heads)
    return MlaDecodeShape(
        heads, mla.kv_lora_rank, mla.qk_rope_head_dim, settings.tokens_per_block, settings.dtype, settings.fp8_cache
    )


def mla_prefill_shape(settings: EngineSettings) -> MlaPrefillShape:
    mla = settings.model.mla
    return MlaPrefillShape(mla.qk_nope_head_dim + mla.qk_rope_head_dim, mla.v_head_dim, settings.dtype)


def sparse_mla_shape(settings: EngineSettings) -> SparseMlaShape:
    dsa = settings.model.dsa
    return SparseMlaShape(mla_decode_shape(settings), dsa.index_topk if dsa else None)


def kda_prefill_shape(settings: EngineSettings) -> KdaPrefillShape:
    kda = settings.model.kda
    heads = settings.parallel_config.own_heads(kda.num_heads)
    return KdaPrefillShape(heads, kda.head_dim, settings.dtype, kda.gate_lower_bound)


ATTENTION_SHAPES: dict[str, Callable[[EngineSettings], object]] = {
    "mla_decode": mla_decode_shape,
    "mla_prefill": mla_prefill_shape,
    "sparse_mla": sparse_mla_shape,
    "kda_prefill": kda_prefill_shape,
}
