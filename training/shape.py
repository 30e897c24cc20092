"""nano-k3's `config.json` is the miniature K3's, with other sizes."""

import json
from pathlib import Path
from typing import Any

from kimi_launch.orchestrator.tokenizer.vocabulary import SPECIAL_TOKENS

MODELS = Path(__file__).resolve().parents[1] / "recipes" / "models"
TEMPLATE = MODELS / "mini-k3"
SHIPPED = MODELS / "nano-k3"

TEMPLATE_ORDINARY_TOKENS = 256
ORDINARY_TOKENS = 1536

_TEXT = {
    "vocab_size": ORDINARY_TOKENS + SPECIAL_TOKENS,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "attn_res_block_size": 2,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "num_experts": 8,
    "num_experts_per_token": 2,
    "num_shared_experts": 4,
    "moe_intermediate_size": 32,
    "routed_expert_hidden_size": 32,
}
_LINEAR_ATTENTION = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "num_heads": 4, "head_dim": 16}


def special_id(template_id: int) -> int:
    """Special tokens keep their distance from the last ordinary one."""
    return template_id - TEMPLATE_ORDINARY_TOKENS + ORDINARY_TOKENS


def read_template(name: str) -> dict[str, Any]:
    """Returns one of the miniature's JSON files, with every `*_token_id` moved to our vocabulary."""

    def move(section: dict[str, Any]) -> dict[str, Any]:
        return {key: special_id(value) if key.endswith("_token_id") else value for key, value in section.items()}

    document: dict[str, Any] = json.loads((TEMPLATE / name).read_text(), object_hook=move)
    return document


def nano_config() -> dict[str, Any]:
    config = read_template("config.json")
    config["text_config"] |= _TEXT
    config["text_config"]["linear_attn_config"] |= _LINEAR_ATTENTION
    config["vision_config"] |= {"text_hidden_size": _TEXT["hidden_size"], "vt_num_hidden_layers": 1}
    return config
