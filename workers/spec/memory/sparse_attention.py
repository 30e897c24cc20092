"""These allowances bound the activation memory of sparse attention."""

from kimi_launch.kernels.registry import dsa_sizes
from kimi_launch.workers.spec.kernel_candidates import flashinfer_sparse_mla_bytes
from kimi_launch.workers.spec.model_config import DsaConfig, ModelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES


def sparse_pieces(tokens: int, heads: int) -> list[slice]:
    """Cuts a prefill into the pieces that attend at once. Each starts where Triton's kernels find it aligned."""
    most = max(dsa_sizes.MAX_SPARSE_QUERIES // heads // 16, 1) * 16
    return [slice(first, min(first + most, tokens)) for first in range(0, tokens, most)]


def indexer_input_width(model: ModelConfig) -> int:
    """Returns the values a token from which an indexer makes its queries."""
    return (model.mla.q_lora_rank or 0) + model.dsa.index_num_heads if model.dsa else 0


def sparse_prefill_bytes(settings: EngineSettings, dsa: DsaConfig, tokens: int) -> int:
    """Returns the peak of choosing for a prefill's tokens, and then of attending to one piece of them."""
    heads = settings.parallel_config.own_heads(settings.model.mla.num_attention_heads)
    selections = 2 * tokens * 4 * (dsa.index_topk + 1)  # a rank's share or an earlier call's, beside the whole
    attending = _attention_bytes(settings, dsa, sparse_pieces(tokens, heads)[0].stop, heads)
    return selections + max(_choice_bytes(settings, dsa, "indexer_prefill", tokens), 2 * attending)


def sparse_decode_bytes(settings: EngineSettings, dsa: DsaConfig, rows: int) -> int:
    """Returns the like for decoded and verified tokens, with their block tables and every owner's candidates."""
    parallel_config, owners = settings.parallel_config, settings.parallel_config.dcp_size
    held = rows * (dsa.index_topk * 8 * (2 + owners) + 2 * settings.pages_for(settings.max_seq_len) * 4)
    in_torch = settings.kernels.backends()["indexer_merge"] == "torch"
    merging = dsa_sizes.torch_merge_bytes(rows, owners, dsa.index_topk) if owners > 1 and in_torch else 0
    heads = parallel_config.decode_heads(settings.model.mla.num_attention_heads)
    choosing = _choice_bytes(settings, dsa, "indexer_decode", rows)
    return held + max(choosing, merging, _attention_bytes(settings, dsa, rows, heads))


def _choice_bytes(settings: EngineSettings, dsa: DsaConfig, operator: str, tokens: int) -> int:
    heads, dim = dsa.index_num_heads, dsa.index_head_dim
    sizes = tokens, settings.pages_for(settings.max_seq_len) * settings.tokens_per_block, dsa.index_topk
    queries = tokens * heads * dim * DTYPE_BYTES[settings.dtype]
    if settings.kernels.backends()[operator] == "torch":
        return queries + dsa_sizes.torch_indexer_bytes(*sizes, heads, dim)
    return queries + dsa_sizes.triton_indexer_bytes(*sizes)


def _attention_bytes(settings: EngineSettings, dsa: DsaConfig, tokens: int, heads: int) -> int:
    """Returns the bytes of the queries and the results in the latent space, and of the kernel's workspace."""
    mla = settings.model.mla
    in_latent_space = tokens * heads * ((mla.row_width + mla.kv_lora_rank) * DTYPE_BYTES[settings.dtype] + 4)
    if settings.kernels.backends()["sparse_mla"] == "torch":
        return 2 * in_latent_space + dsa_sizes.torch_attention_bytes(tokens, heads, mla.row_width, dsa.index_topk)
    ours = dsa_sizes.triton_attention_bytes(tokens, heads, mla.kv_lora_rank, dsa.index_topk)
    return in_latent_space + max(ours, flashinfer_sparse_mla_bytes(settings, tokens, heads))
