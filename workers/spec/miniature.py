"""A miniature is a model's design at the smallest widths: the same heads, layers and options, and few bytes."""

import math
from typing import Any

from kimi_launch.kernels.registry.support import MXFP4_GROUP
from kimi_launch.workers.spec.drafter_config import DSPARK, DrafterConfig
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.quantisation import declaration_of

VOCAB = 250  # no power of two divides it beyond 2, so most layouts must pad it
HEAD_DIM = 8
INDEX_TOPK = 16  # so that a short prompt leaves positions out


def miniature_config(model: ModelConfig, parallel_config: ParallelConfig) -> dict[str, Any]:
    """Returns the contents of a `config.json`, with enough experts and width for each rank to have some."""
    kda, mla, moe = model.kda, model.mla, model.moe
    experts = parallel_config.ep_size * math.ceil(8 / parallel_config.ep_size)
    text: dict[str, Any] = {
        "hidden_size": MXFP4_GROUP,
        "vocab_size": VOCAB,
        "max_position_embeddings": model.max_position_embeddings,
        "rms_norm_eps": model.rms_norm_eps,
        "num_hidden_layers": len(model.layer_types),
        "attn_res_block_size": model.attn_res_block_size,
        "linear_attn_config": {
            "full_attn_layers": [number for number, kind in enumerate(model.layer_types, 1) if kind == "mla"],
            "kda_layers": [number for number, kind in enumerate(model.layer_types, 1) if kind == "kda"],
            "num_heads": kda.num_heads,
            "head_dim": HEAD_DIM,
            "short_conv_kernel_size": kda.short_conv_kernel_size,
            "gate_lower_bound": kda.gate_lower_bound,
            "use_full_rank_gate": kda.use_full_rank_gate,
        },
        "num_attention_heads": mla.num_attention_heads,
        "q_lora_rank": mla.q_lora_rank and 2 * HEAD_DIM,
        "kv_lora_rank": 2 * HEAD_DIM,
        "qk_nope_head_dim": HEAD_DIM,
        "qk_rope_head_dim": HEAD_DIM // 2,
        "v_head_dim": HEAD_DIM,
        "mla_use_nope": True,
        "mla_use_output_gate": mla.mla_use_output_gate,
        "first_k_dense_replace": model.first_k_dense_replace,
        "intermediate_size": 2 * MXFP4_GROUP,
        "hidden_act": "situ" if model.situ_caps else "silu",
        "num_experts": experts,
        "num_experts_per_token": min(moe.num_experts_per_token, experts // 2),
        "num_shared_experts": moe.num_shared_experts,
        "moe_intermediate_size": MXFP4_GROUP * parallel_config.moe_tp_size,
        "moe_renormalize": moe.moe_renormalize,
        "routed_scaling_factor": moe.routed_scaling_factor,
        "routed_expert_hidden_size": moe.routed_expert_hidden_size and MXFP4_GROUP,
        "latent_moe_use_norm": moe.latent_moe_use_norm,
        "quantization_config": declaration_of(model.quantisation, model.layer_prefix),
    }
    if model.dsa:
        text["dsa_config"] = {
            "dsa_layers": text["linear_attn_config"]["full_attn_layers"],
            "index_topk": min(model.dsa.index_topk, INDEX_TOPK),
            "index_num_heads": model.dsa.index_num_heads,
            "index_head_dim": HEAD_DIM,
            "index_rope_dim": 0,
            "index_k_norm_type": "layernorm",
            "index_topk_freq": 1,
        }
    if model.situ_caps:
        text["activation_situ_beta"], text["activation_situ_linear_beta"] = model.situ_caps
    return {"architectures": [model.architecture]} | ({"text_config": text} if model.is_k3_family else text)


def miniature_drafter_config(drafter: DrafterConfig, model: ModelConfig) -> dict[str, Any]:
    """Returns the `config.json` of a drafter for the miniature of `model`, with plain RoPE."""
    return {
        "architectures": [DSPARK],
        "hidden_size": MXFP4_GROUP,
        "intermediate_size": 2 * MXFP4_GROUP,
        "num_hidden_layers": drafter.num_hidden_layers,
        "rms_norm_eps": drafter.rms_norm_eps,
        "num_attention_heads": drafter.mla.num_attention_heads,
        "q_lora_rank": drafter.mla.q_lora_rank and 2 * HEAD_DIM,
        "kv_lora_rank": 2 * HEAD_DIM,
        "qk_nope_head_dim": HEAD_DIM,
        "qk_rope_head_dim": HEAD_DIM // 2,
        "v_head_dim": HEAD_DIM,
        "sliding_window": drafter.mla.sliding_window,
        "vocab_size": VOCAB,
        "mask_token_id": VOCAB - 1,
        "max_position_embeddings": drafter.max_position_embeddings,
        "rope_theta": drafter.rope.rope_theta,
        "target_layer_ids": sorted({min(layer, len(model.layer_types) - 1) for layer in drafter.target_layer_ids}),
        "target_hidden_size": MXFP4_GROUP,
        "target_num_hidden_layers": len(model.layer_types),
        "is_causal": not drafter.mla.non_causal_multi_token_decode,
        "markov_rank": HEAD_DIM,
        "enable_confidence_head": False,  # a random one would cut the drafts short
    }
