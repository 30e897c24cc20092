"""These allowances bound the activation memory of the MLP and of the MoE."""

from kimi_launch.kernels.registry.support import MXFP4_GROUP, expert_workspace_rows
from kimi_launch.workers.spec.kernel_candidates import flashinfer_experts_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES


def feed_forward_bytes(settings: EngineSettings, tokens: int, width: int) -> int:
    """Returns the bytes of gate, up and their product, and of SiTU's FP32 copies."""
    share = -(-width // settings.parallel_config.attn_tp_size)
    return tokens * share * (3 * DTYPE_BYTES[settings.dtype] + (4 * 4 if settings.model.situ_caps else 0))


def moe_bytes(settings: EngineSettings, tokens: int) -> int:
    model, moe, parallel_config = settings.model, settings.model.moe, settings.parallel_config
    item, hidden = DTYPE_BYTES[settings.dtype], model.expert_hidden_size
    pieces = settings.dispatch_pieces([tokens] * parallel_config.dp_size)
    # Uneven steps may fill a piece more than this even one does.
    arriving = min(sum(map(sum, pieces)) or tokens, max(settings.max_expert_tokens, parallel_config.tp_size))
    exchange = 0
    if pieces:  # Tokens arrive with their routing, and their results leave. A CPU copies both on the way.
        exchange = arriving * (2 * hidden * item + 8 * moe.num_experts_per_token + 16)
        exchange *= 1 if settings.kernels.capability else 2
    routing = tokens * (2 * moe.num_experts * 4 + 4 * hidden * item)
    shared = feed_forward_bytes(settings, tokens, moe.num_shared_experts * moe.moe_intermediate_size)
    experts = max(_experts_bytes(settings, arriving), flashinfer_experts_bytes(settings, arriving))
    return routing + max(experts + exchange, shared, 2 * tokens * (model.hidden_size + hidden) * item)


def _experts_bytes(settings: EngineSettings, tokens: int) -> int:
    """Returns the workspace of one call of our own experts."""
    moe, parallel_config, item = settings.model.moe, settings.parallel_config, DTYPE_BYTES[settings.dtype]
    hidden, width = settings.model.expert_hidden_size, -(-moe.moe_intermediate_size // parallel_config.moe_tp_size)
    pairs, rounds = tokens * moe.num_experts_per_token, settings.fp8_activations
    if settings.kernels.backends()["experts"] == "triton":
        rows = expert_workspace_rows(pairs, 1, parallel_config.ep_size)
        in_mxfp8 = (tokens * hidden + rows * width) * (MXFP4_GROUP + 1) // MXFP4_GROUP
        return (in_mxfp8 if rounds else rows * width * item) + rows * hidden * item + 8 * pairs
    # Torch's version rounds to MXFP8 in FP32, and then stays in FP32.
    rounding = tokens * hidden * 13 if rounds else 0
    if settings.kernels.capability:  # eight experts at a time, unpacked, each on every token
        return rounding + 8 * (tokens * (width * 24 + hidden * 8) + 3 * width * hidden * 4)
    return rounding + pairs // parallel_config.ep_size * (width + hidden) * 24 + 3 * width * hidden * 8
