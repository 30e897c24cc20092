"""These allowances bound the activation memory of sparse attention."""

from kimi_launch.kernels.registry.dsa_sizes import MAX_SPARSE_QUERIES
from kimi_launch.workers.spec.model_config import ModelConfig


def sparse_pieces(tokens: int, heads: int) -> list[slice]:
    """Cuts a prefill into the pieces that attend at once. Each starts where Triton's kernels find it aligned."""
    most = max(MAX_SPARSE_QUERIES // heads // 16, 1) * 16
    return [slice(first, min(first + most, tokens)) for first in range(0, tokens, most)]


def indexer_input_width(model: ModelConfig) -> int:
    """Returns the values a token from which an indexer makes its queries."""
    return (model.mla.q_lora_rank or 0) + model.dsa.index_num_heads if model.dsa else 0
