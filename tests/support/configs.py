"""Configs to vary, and odd-shaped ones in which hardly a width is a power of two or divides by the ranks."""

import json

from tests.support.golden import MINI_K31, MODELS


def golden_config(model, **text_changes):
    config = json.loads((MODELS[model] / "config.json").read_text())
    config.get("text_config", config).update(text_changes)
    return config


def layer_pattern(kinds, **linear):
    """Config keys for layers spelled like "kkkm"."""
    numbers = {kind: [i + 1 for i, letter in enumerate(kinds) if letter == kind] for kind in "km"}
    linear |= {"kda_layers": numbers["k"], "full_attn_layers": numbers["m"]}
    return {"num_hidden_layers": len(kinds), "linear_attn_config": linear}


def odd_k3(kinds="kkmkm", **changes):
    pattern = layer_pattern(
        kinds, num_heads=6, head_dim=24, short_conv_kernel_size=3, gate_lower_bound=-5.0, use_full_rank_gate=True
    )
    odd = {
        "hidden_size": 72,
        "vocab_size": 515,
        "intermediate_size": 100,
        "attn_res_block_size": 2,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "q_lora_rank": 20,
        "kv_lora_rank": 40,
        "qk_nope_head_dim": 24,
        "qk_rope_head_dim": 12,
        "v_head_dim": 20,
        "num_experts": 6,
        "num_experts_per_token": 3,
        "num_shared_experts": 1,
        "moe_intermediate_size": 160,
        "routed_expert_hidden_size": 96,
    }
    return golden_config("mini-k3", **pattern | odd | changes)


def odd_linear(**changes):
    odd = {
        "hidden_size": 45,
        "vocab_size": 301,
        "intermediate_size": 7,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "kv_lora_rank": 18,
        "qk_nope_head_dim": 10,
        "qk_rope_head_dim": 6,
        "v_head_dim": 14,
        "num_experts": 9,
        "moe_intermediate_size": 22,
    }
    pattern = layer_pattern("mkkm", num_heads=9, head_dim=12, short_conv_kernel_size=5)
    return golden_config("mini-linear", **pattern | odd | changes)


def with_indexer(config, *, heads, dim, top_k):
    """Turns a K3 config into K3.1's."""
    text, golden = config["text_config"], json.loads((MINI_K31 / "config.json").read_text())
    dsa = golden["text_config"]["dsa_config"] | {"index_num_heads": heads, "index_head_dim": dim, "index_topk": top_k}
    dsa["dsa_layers"] = text["linear_attn_config"]["full_attn_layers"]
    return config | {"architectures": golden["architectures"], "text_config": text | {"dsa_config": dsa}}
