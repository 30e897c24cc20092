"""Small DSpark drafters for any target, in which hardly a width is a power of two."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from kimi_launch.workers.model.loader.random_weights import random_tensor
from kimi_launch.workers.spec.drafter_config import DSPARK, parse_drafter_config
from kimi_launch.workers.spec.weights.drafter import drafter_weights, unread_embedding


def drafter_config(target_config, **changes):
    """The contents of a `config.json`. Its six rotary pairs are stretched by 0, 0, 1/4, 1/2, 3/4 and 1."""
    layers = len(target_config.layer_types)
    taps = changes.get("target_layer_ids", sorted({0, layers // 2, layers - 1}))
    return {
        "architectures": [DSPARK],
        "hidden_size": target_config.hidden_size,
        "intermediate_size": 54,
        "num_hidden_layers": 2,
        "rms_norm_eps": 1e-5,
        "num_attention_heads": 4,
        "q_lora_rank": 22,
        "kv_lora_rank": 24,
        "qk_nope_head_dim": 10,
        "qk_rope_head_dim": 12,
        "v_head_dim": 14,
        "vocab_size": target_config.vocab_size,
        "mask_token_id": target_config.vocab_size - 3,
        "max_position_embeddings": target_config.max_position_embeddings,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 50.0,
            "factor": 8.0,
            "original_max_position_embeddings": 128,
            "beta_fast": 8,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
        "target_layer_ids": taps,
        "num_target_layers": len(taps),
        "target_hidden_size": target_config.hidden_size,
        "target_num_hidden_layers": layers,
        "markov_rank": 6,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    } | changes


def k31_design():
    """The changes that give K3.1's design. This `attn_factor` does not cancel YaRN's, so that a test sees both."""
    rope = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 128}
    rope |= {"beta_fast": 8, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 0.0, "attn_factor": 0.6}
    causal = {"dflash_config": {"causal": True}, "full_attention_causal": True}
    return causal | {"rope_parameters": rope, "rope_interleave": True, "block_size": 7, "num_attention_heads": 6}


def write_drafter(config, folder):
    """Seeded random weights in the published format: those that `drafter_checkpoint=None` gives a CPU rank."""
    drafter, folder = parse_drafter_config(config), Path(folder)
    stored = [unread_embedding(drafter), *(source for weight in drafter_weights(drafter) for source in weight.sources)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {each.name: random_tensor(each.name, each, torch.device("cpu")) for each in stored}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
