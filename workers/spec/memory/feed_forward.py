"""These allowances bound the activation memory of the MLP and of the MoE."""

from kimi_launch.kernels.registry.support import expert_workspace_rows
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES


def feed_forward_bytes(settings: EngineSettings, tokens: int, width: int) -> int:
    """Returns the bytes of gate, up and their product, and of SiTU's FP32 copies."""
    share = -(-width // settings.parallel_config.attn_tp_size)
    return tokens * share * (3 * DTYPE_BYTES[settings.dtype] + (4 * 4 if settings.model.situ_caps else 0))


def moe_bytes(settings: EngineSettings, tokens: int) -> int:
    model, moe, parallel_config = settings.model, settings.model.moe, settings.parallel_config
    item, hidden = DTYPE_BYTES[settings.dtype], model.expert_hidden_size
    width = -(-moe.moe_intermediate_size // parallel_config.moe_tp_size)
    pieces = settings.dispatch_pieces([tokens] * parallel_config.dp_size)
    # Uneven steps may fill a piece more than this even one does.
    arriving = min(sum(map(sum, pieces)) or tokens, max(settings.max_expert_tokens, parallel_config.tp_size))
    pairs = arriving * moe.num_experts_per_token
    if settings.kernels.backends()["experts"] == "triton":
        experts = expert_workspace_rows(pairs, 1, parallel_config.ep_size) * (width + hidden) * item + 8 * pairs
    elif settings.kernels.capability:  # eight experts at a time, unpacked, each on every token
        experts = 8 * (arriving * (width * 24 + hidden * 8) + 3 * width * hidden * 4)
    else:
        experts = pairs // parallel_config.ep_size * (width + hidden) * 24 + 3 * width * hidden * 8
    exchange = 0
    if pieces:  # Tokens arrive with their routing, and their results leave. A CPU copies both on the way.
        exchange = arriving * (2 * hidden * item + 8 * moe.num_experts_per_token + 16)
        exchange *= 1 if settings.kernels.capability else 2
    routing = tokens * (2 * moe.num_experts * 4 + 4 * hidden * item)
    shared = feed_forward_bytes(settings, tokens, moe.num_shared_experts * moe.moe_intermediate_size)
    return routing + max(experts + exchange, shared, 2 * tokens * (model.hidden_size + hidden) * item)
