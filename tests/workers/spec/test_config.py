import json

import pytest

from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import parse_config, read_config
from kimi_launch.workers.spec.weights.checkpoint import verify_checkpoint
from tests.support.configs import golden_config, layer_pattern
from tests.support.golden import MODELS


def test_nested_and_flat_configs():
    k3, linear = parse_config(golden_config("mini-k3")), parse_config(golden_config("mini-linear"))
    assert k3.layer_types == ("kda", "kda", "kda", "mla") * 2 + ("mla",)
    assert (k3.tensor_prefix, k3.num_block_residuals, k3.situ_caps, k3.moe.mxfp4) == (
        "language_model.",
        3,
        (4, 25),
        True,
    )
    assert (linear.tensor_prefix, linear.num_block_residuals, linear.situ_caps, linear.moe.mxfp4) == (
        "",
        0,
        None,
        False,
    )


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"mla_use_nope": False}, "mla_use_nope is false: rotary MLA"),
        ({"num_expert_group": 8}, "num_expert_group is 8"),
        ({"index_topk": 2048}, "index_topk is 2048: sparse attention"),
        ({"quantization_config": {"format": "pack-quantized"}}, 'format is "pack-quantized"'),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}, 'quant_algo is "FP8"'),
        ({"moe_router_activation_func": "softmax"}, "moe_router_activation_func"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ({"num_key_value_heads": 4}, "grouped-query"),
        ({"hidden_size": "64"}, 'text_config.hidden_size is "64"'),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"num_experts_per_token": 33}, "at most num_experts"),
        ({"moe_intermediate_size": 48}, "multiples of 32"),
        ({"num_hidden_layers": 10**12}, "name each layer"),
        (layer_pattern("kkm", num_heads=16, head_dim=32), "linear_attn_config.short_conv_kernel_size is missing"),
    ],
)
def test_other_designs_are_refused_by_name(changes, named):
    with pytest.raises(LaunchError, match=named):
        parse_config(golden_config("mini-k3", **changes))


def test_shapes_at_the_top_are_not_borrowed():
    config = golden_config("mini-k3")
    config["hidden_size"] = config["text_config"].pop("hidden_size")
    with pytest.raises(LaunchError, match=r"text_config\.hidden_size is missing"):
        parse_config(config)


def test_another_architecture():
    with pytest.raises(LaunchError, match="LlamaForCausalLM"):
        parse_config({"architectures": ["LlamaForCausalLM"]})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    config = golden_config("mini-linear")
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding=encoding, newline="\r\n")
    assert read_config(tmp_path) == parse_config(config)


@pytest.mark.parametrize(("text", "named"), [(None, "cannot read"), ("{", "not valid JSON"), ("[]", "JSON object")])
def test_an_unreadable_config(tmp_path, text, named):
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(LaunchError, match=named):
        read_config(tmp_path)


DSA = {
    "dsa_layers": [4, 8, 9],
    "index_topk": 16,
    "index_num_heads": 3,
    "index_head_dim": 8,
    "index_rope_dim": 0,
    "index_k_norm_type": "layernorm",
    "index_topk_freq": 1,
}


def k31_config(dsa=DSA, **changes):
    return golden_config("mini-k3", dsa_config=dsa, **changes) | {"architectures": ["KimiK31ForConditionalGeneration"]}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (k31_config(DSA | {"index_rope_dim": 64}), "dsa_config.index_rope_dim is 64"),
        (k31_config(DSA | {"index_k_norm_type": "rmsnorm"}), 'index_k_norm_type is "rmsnorm"'),
        (k31_config(DSA | {"index_topk_freq": 4}), "index_topk_freq is 4"),
        (k31_config(DSA | {"dsa_layers": [4, 8]}), r"dsa_layers is \[4, 8\]"),
        (k31_config(DSA | {"index_topk": 0}), "index_topk is 0"),
        (k31_config(DSA | {"index_topk": 10**9}), "index_topk is 1000000000"),
        (k31_config(DSA | {"index_hadamard": True}), "index_hadamard is true"),
        (k31_config({key: DSA[key] for key in DSA if key != "index_num_heads"}), "index_num_heads is missing"),
        (k31_config(None), "dsa_config is null"),
        (k31_config(q_lora_rank=None), "q_lora_rank is null"),
        (golden_config("mini-k3", dsa_config=DSA), "dsa_config is .*: sparse attention other than"),
    ],
)
def test_another_indexer_is_refused_by_name(config, named):
    with pytest.raises(LaunchError, match=named):
        parse_config(config)


def test_a_checkpoint_without_the_indexers_tensors_is_refused_by_name():
    with pytest.raises(LaunchError, match=r"layers\.3\.self_attn\.indexer\.wk\.weight is missing"):
        verify_checkpoint(MODELS["mini-k3"], parse_config(k31_config()))
