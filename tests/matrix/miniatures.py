"""Configs in which any option may be on or off, and a width is a power of two only by chance."""

from random import Random

from tests.support.configs import golden_config, layer_pattern, with_indexer


def random_config(chance, ranks, *, most_layers):
    """Its heads and experts divide over `ranks`."""
    between, either = chance.randint, lambda *options: chance.choice(options)
    kinds = ["k", "m", *chance.choices("kkm", k=between(0, most_layers - 2))]
    chance.shuffle(kinds)
    k3, mla_heads, experts = chance.random() < 0.7, ranks * between(1, 3), ranks * between(-(-3 // ranks), 4)
    linear = {"num_heads": ranks * between(1, 3), "head_dim": between(5, 26), "short_conv_kernel_size": between(2, 5)}
    if k3:
        linear |= {"gate_lower_bound": either(-5.0, -2.0, None), "use_full_rank_gate": either(True, False)}
    text = layer_pattern(kinds, **linear) | {
        "hidden_size": between(17, 90),
        "vocab_size": between(512, 560) if k3 else between(290, 400),
        "intermediate_size": between(1, 100),
        "first_k_dense_replace": either(0, 1, 1),
        "num_attention_heads": mla_heads,
        "num_key_value_heads": mla_heads,
        "q_lora_rank": either(None, between(5, 30)),
        "kv_lora_rank": between(7, 45),
        "qk_nope_head_dim": between(3, 25),
        "qk_rope_head_dim": 2 * between(1, 7),
        "v_head_dim": between(3, 25),
        "num_experts": experts,
        "num_experts_per_token": between(1, min(experts - 1, 4)),
        "num_shared_experts": either(0, 1, 2),
        "moe_renormalize": either(True, False),
        "moe_intermediate_size": 32 * between(1, 3) if k3 else between(3, 40),  # MXFP4's groups
    }
    if not k3:
        return golden_config("mini-linear", **text)
    text |= {
        "attn_res_block_size": between(1, 3),
        "mla_use_output_gate": either(True, False),
        "routed_expert_hidden_size": 32 * between(1, 3),
        "latent_moe_use_norm": either(True, False),
    }
    config, tower_heads, tower_width = golden_config("mini-k3", **text), between(1, 3), between(9, 30)
    config["vision_config"] |= {
        "text_hidden_size": text["hidden_size"],
        "vt_hidden_size": tower_width,
        "mm_hidden_size": tower_width,
        "vt_intermediate_size": between(5, 40),
        "vt_num_attention_heads": tower_heads,
        "vt_num_hidden_layers": between(1, 2),
        "qkv_hidden_size": tower_heads * 4 * between(1, 3),
        "init_pos_emb_height": between(2, 7),
        "init_pos_emb_width": between(2, 7),
    }
    apart = Random(text["hidden_size"])  # so that the other draws of a seed do not depend on these
    if text["q_lora_rank"] and apart.random() < 0.6:
        sizes = {"heads": apart.randint(1, 7), "dim": apart.randint(3, 20), "top_k": apart.randint(1, 21)}
        return with_indexer(config, **sizes)
    return config
