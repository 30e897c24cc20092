import json

import pytest

from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import parse_config, read_config
from tests.support.configs import golden_config, layer_pattern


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
        ({"quantization_config": {"format": "nvfp4-pack-quantized"}}, "nvfp4-pack-quantized"),
        ({"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}, "NVFP4"),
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
