"""These are the drafter's sizes, and its `config.json` with the keys of the published one."""

from typing import Any

from training.shape import MODELS, nano_config

SHIPPED_DRAFTER = MODELS / "nano-k3-dspark"

BLOCK = 7  # drafts a step
TAPS = (1, 3)  # the last layer of each attention-residual block, so that every layer's output is in one
HEADS = 8
QUERY_RANK = 64
LATENT = 128
NOPE_DIM = 16
ROPE_DIM = 16
VALUE_DIM = NOPE_DIM + ROPE_DIM  # torch's fused attention on CPUs needs values as wide as keys
INTERMEDIATE = 512
MARKOV_RANK = 64
EPS = 1e-5

ROPE_THETA = 1000.0  # low, so that several of the 8 pairs turn fast enough to tell a block's rows apart
YARN_FACTOR = 32.0
YARN_ORIGINAL_POSITIONS = 32768
YARN_BETA_FAST, YARN_BETA_SLOW = 32, 1

_TARGET = nano_config()["text_config"]
HIDDEN: int = _TARGET["hidden_size"]
VOCAB: int = _TARGET["vocab_size"]
MASK_ID = VOCAB - 3  # as in K3's vocabulary


def drafter_config() -> dict[str, Any]:
    return {
        "architectures": ["K3DSparkModel"],
        "model_type": "k3_dspark",
        "torch_dtype": "bfloat16",
        "_torchspec_version": "0.1.0",
        "hidden_size": HIDDEN,
        "intermediate_size": INTERMEDIATE,
        "num_hidden_layers": 1,
        "rms_norm_eps": EPS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "q_lora_rank": QUERY_RANK,
        "kv_lora_rank": LATENT,
        "qk_nope_head_dim": NOPE_DIM,
        "qk_rope_head_dim": ROPE_DIM,
        "v_head_dim": VALUE_DIM,
        "mla_use_nope": False,
        "mla_use_output_gate": False,
        "tie_word_embeddings": False,
        "vocab_size": VOCAB,
        "draft_vocab_size": VOCAB,
        "max_position_embeddings": _TARGET["max_position_embeddings"],
        "rope_theta": ROPE_THETA,
        "target_layer_ids": list(TAPS),
        "num_target_layers": len(TAPS),
        "target_hidden_size": HIDDEN,
        "target_num_hidden_layers": _TARGET["num_hidden_layers"],
        "mask_token_id": MASK_ID,
        "bos_token_id": _TARGET["bos_token_id"],
        "eos_token_id": _TARGET["eos_token_id"],
        "pad_token_id": _TARGET["pad_token_id"],
        "markov_rank": MARKOV_RANK,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": YARN_FACTOR,
            "original_max_position_embeddings": YARN_ORIGINAL_POSITIONS,
            "rope_theta": ROPE_THETA,
            "beta_fast": YARN_BETA_FAST,
            "beta_slow": YARN_BETA_SLOW,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    }
