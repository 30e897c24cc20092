"""These are the random models that CPU speed is measured on, as the contents of their `config.json`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from common.model_181m import CONFIG as LINEAR_181M
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint

# Its widths are odd multiples of 64. With any other, llama.cpp would end each BF16 dot product in scalar code.
LINEAR_UNEVEN: dict[str, Any] = LINEAR_181M | {
    "vocab_size": 12000,
    "hidden_size": 1088,
    "num_hidden_layers": 6,
    "linear_attn_config": {
        "full_attn_layers": [3, 6],
        "kda_layers": [1, 2, 4, 5],
        "num_heads": 10,
        "head_dim": 96,
        "short_conv_kernel_size": 4,
    },
    "num_attention_heads": 10,
    "num_key_value_heads": 10,
    "kv_lora_rank": 320,
    "qk_nope_head_dim": 96,
    "qk_rope_head_dim": 64,
    "v_head_dim": 96,
    "intermediate_size": 2880,
    "num_experts": 21,
    "num_experts_per_token": 3,
    "moe_intermediate_size": 448,
}

# It has an eighth of K3's widths, heads and experts. Each head keeps its size, and each token its 16 experts.
K3_MXFP4: dict[str, Any] = {
    "architectures": ["KimiK3ForConditionalGeneration"],
    "model_type": "kimi_k3",
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "text_config": {
        "dtype": "bfloat16",
        "vocab_size": 8192,
        "hidden_size": 896,
        "num_hidden_layers": 8,
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "attn_res_block_size": 2,
        "linear_attn_config": {
            "full_attn_layers": [4, 8],
            "kda_layers": [1, 2, 3, 5, 6, 7],
            "num_heads": 12,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
        },
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "q_lora_rank": 192,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "first_k_dense_replace": 1,
        "intermediate_size": 4224,
        "num_experts": 112,
        "num_experts_per_token": 16,
        "num_shared_experts": 2,
        "moe_intermediate_size": 384,
        "routed_expert_hidden_size": 448,
        "latent_moe_use_norm": True,
        "moe_renormalize": True,
        "moe_router_activation_func": "sigmoid",
        "routed_scaling_factor": 1.0,
        "quantization_config": {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
    },
}

MODELS = {"181m": LINEAR_181M, "uneven": LINEAR_UNEVEN, "k3": K3_MXFP4}


@contextmanager
def random_checkpoint(name: str) -> Iterator[Path]:
    """Writes one of `MODELS` to a temporary folder."""
    with TemporaryDirectory() as folder:
        write_random_checkpoint(MODELS[name], Path(folder))
        yield Path(folder)
