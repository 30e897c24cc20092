"""A model's design at the smallest widths: the same heads, layer pattern and options, and next to no bytes."""

import math
from typing import Any

from kimi_launch.kernels.registry.support import MXFP4_GROUP
from kimi_launch.workers.spec.drafter_config import DSPARK, DrafterConfig
from kimi_launch.workers.spec.model_config import K3, MXFP4_FORMAT, ModelConfig
from kimi_launch.workers.spec.parallel_config import Layout

VOCAB = 250  # no power of two divides it beyond 2, so most layouts must pad it
HEAD_DIM = 8


def miniature_config(model: ModelConfig, layout: Layout) -> dict[str, Any]:
    """The contents of a `config.json`, with enough experts and width for each rank of `layout` to have some."""
    kda, mla, moe = model.kda, model.mla, model.moe
    experts = layout.expert_groups * math.ceil(8 / layout.expert_groups)
    text: dict[str, Any] = {
        "hidden_size": MXFP4_GROUP,
        "vocab_size": VOCAB,
        "max_position_embeddings": model.max_positions,
        "rms_norm_eps": model.eps,
        "num_hidden_layers": len(model.layers),
        "attn_res_block_size": model.residual_block,
        "linear_attn_config": {
            "full_attn_layers": [number for number, kind in enumerate(model.layers, 1) if kind == "mla"],
            "kda_layers": [number for number, kind in enumerate(model.layers, 1) if kind == "kda"],
            "num_heads": kda.heads,
            "head_dim": HEAD_DIM,
            "short_conv_kernel_size": kda.conv_taps,
            "gate_lower_bound": kda.gate_lower_bound,
            "use_full_rank_gate": kda.full_rank_gate,
        },
        "num_attention_heads": mla.heads,
        "q_lora_rank": mla.query_rank and 2 * HEAD_DIM,
        "kv_lora_rank": 2 * HEAD_DIM,
        "qk_nope_head_dim": HEAD_DIM,
        "qk_rope_head_dim": HEAD_DIM // 2,
        "v_head_dim": HEAD_DIM,
        "mla_use_nope": True,
        "mla_use_output_gate": mla.output_gate,
        "first_k_dense_replace": model.dense_layers,
        "intermediate_size": 2 * MXFP4_GROUP,
        "hidden_act": "situ" if model.situ_caps else "silu",
        "num_experts": experts,
        "num_experts_per_token": min(moe.chosen, experts // 2),
        "num_shared_experts": moe.shared_experts,
        "moe_intermediate_size": MXFP4_GROUP * layout.expert_width_ranks,
        "moe_renormalize": moe.renormalize,
        "routed_scaling_factor": moe.scaling,
        "routed_expert_hidden_size": moe.latent and MXFP4_GROUP,
        "latent_moe_use_norm": moe.latent_norm,
        "quantization_config": {"format": MXFP4_FORMAT} if moe.mxfp4 else None,
    }
    if model.situ_caps:
        text["activation_situ_beta"], text["activation_situ_linear_beta"] = model.situ_caps
    return {"architectures": [model.architecture]} | ({"text_config": text} if model.architecture == K3 else text)


def miniature_drafter_config(drafter: DrafterConfig, model: ModelConfig) -> dict[str, Any]:
    """Likewise for the miniature of `model`, with plain rotary positions."""
    return {
        "architectures": [DSPARK],
        "hidden_size": MXFP4_GROUP,
        "intermediate_size": 2 * MXFP4_GROUP,
        "num_hidden_layers": drafter.layers,
        "rms_norm_eps": drafter.eps,
        "num_attention_heads": drafter.mla.heads,
        "q_lora_rank": drafter.mla.query_rank and 2 * HEAD_DIM,
        "kv_lora_rank": 2 * HEAD_DIM,
        "qk_nope_head_dim": HEAD_DIM,
        "qk_rope_head_dim": HEAD_DIM // 2,
        "v_head_dim": HEAD_DIM,
        "sliding_window": drafter.mla.window,
        "vocab_size": VOCAB,
        "mask_token_id": VOCAB - 1,
        "max_position_embeddings": drafter.max_positions,
        "rope_theta": drafter.rope.theta,
        "target_layer_ids": sorted({min(tap, len(model.layers) - 1) for tap in drafter.taps}),
        "target_hidden_size": MXFP4_GROUP,
        "target_num_hidden_layers": len(model.layers),
        "markov_rank": HEAD_DIM,
        "enable_confidence_head": False,  # a random one would cut the drafts short
    }
