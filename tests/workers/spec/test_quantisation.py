import os
import subprocess
import sys

import pytest

from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.miniature import miniature_config
from kimi_launch.workers.spec.model_config import parse_config, read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weight_formats import BLOCK_FP8, MODELOPT_NVFP4, MXFP4, PLAIN
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights
from tests.support.configs import golden_config
from tests.support.formats import COMPRESSED_NVFP4, FORMATS, LAYERS, in_format, manifest, unquantised
from tests.support.golden import K3_SHAPES

K3 = golden_config("mini-k3")
DECLARED = manifest(K3, "block FP8")


def listing(name, **entry):
    return DECLARED | {"quantized_layers": DECLARED["quantized_layers"] | {name: entry}}


def test_either_file_may_declare_it():
    in_config = parse_config(in_format(K3, "block FP8"))
    assert in_config.moe.expert_format == MODELOPT_NVFP4
    assert dict(in_config.layer_kind(3)[2])["self_attn.kv_b_proj"] == BLOCK_FP8
    assert parse_config(unquantised(K3), {"quantization": DECLARED}) == in_config
    assert parse_config(K3, DECLARED) == in_config  # a flat file, beside the source's own declaration
    assert parse_config(K3, {"quantization": {"quant_algo": None}}).moe.expert_format == MXFP4
    assert parse_config(unquantised(K3)).moe.expert_format == PLAIN


@pytest.mark.parametrize("key", ["exclude_modules", "ignore"])
def test_an_exclusion_wins(key):
    declared = DECLARED | {"exclude_modules": None, key: ["*.layers.3.self_attn.*"]}
    formats = parse_config(K3, declared).projection_formats
    assert [index for index, each in enumerate(formats) if not each] == [3]


def test_one_algorithm_for_the_whole_model_is_the_experts():
    model = parse_config(K3, {"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["*attn*"]}})
    assert model.quantisation == (MODELOPT_NVFP4, ())


@pytest.mark.parametrize(
    ("declared", "named"),
    [
        ({"quant_algo": "W4A16_AWQ"}, 'hf_quant_config.json\'s quantization.quant_algo is "W4A16_AWQ"'),
        ({"quant_algo": ["NVFP4"]}, "quant_algo is"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "group_size is 32"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers is missing"),
        ({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"layers.0.x": {}}}, "names modules under"),
        ({"quant_method": "awq"}, 'quant_method is "awq"'),
        ({"format": "float-quantized"}, 'format is "float-quantized"'),
        (COMPRESSED_NVFP4 | {"config_groups": {"a": {"format": "float-quantized"}}}, "config_groups.a.format"),
        (COMPRESSED_NVFP4 | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (listing(f"{LAYERS}2.self_attn.q_proj", quant_algo="FP8"), '2.self_attn.q_proj.quant_algo is "FP8"'),
        (listing(f"{LAYERS}0.mlp.up_proj", quant_algo="NVFP4"), '0.mlp.up_proj.quant_algo is "NVFP4"'),
        (listing(f"{LAYERS}2.block_sparse_moe.experts", quant_algo="MXFP8"), "experts other than NVFP4"),
        (listing("language_model.model.embed_tokens", quant_algo="MXFP8"), "a quantised embedding"),
        (DECLARED | {"exclude_modules": ["*.4.block*"]}, "leaves out language_model.model.layers.4.block_sparse_moe"),
        (DECLARED | {"exclude_modules": "lm_head"}, "a list of names"),
    ],
)
def test_an_unknown_quantisation_is_refused_by_name(declared, named):
    with pytest.raises(LaunchError, match=named):
        parse_config(K3, {"quantization": declared})


@pytest.mark.parametrize("name", FORMATS)
def test_a_miniature_keeps_the_formats(name):
    model = parse_config(in_format(K3, name))
    assert parse_config(miniature_config(model, ParallelConfig(2, 1))).quantisation == model.quantisation


@pytest.mark.parametrize(
    ("shapes", "gigabytes"),
    [("kimi-k3-nvfp4", 1610), ("kimi-k3.1-nvfp4", 1605), ("kimi-k3-compressed-nvfp4", 1646)],
)
def test_the_shipped_shapes_come_to_the_published_sizes(shapes, gigabytes):
    weights = checkpoint_weights(read_config(K3_SHAPES.with_name(f"{shapes}-shapes")))
    assert sum(weight.stored_bytes for weight in weights) / 1e9 == pytest.approx(gigabytes, abs=1)


def test_a_configs_repr_is_the_same_in_every_process():
    """A node remembers its self-checks by it."""
    script = "import sys, pathlib; from kimi_launch.workers.spec.model_config import read_config as read"
    script += "; print(read(pathlib.Path(sys.argv[1])))"
    command = [sys.executable, "-c", script, K3_SHAPES.with_name("kimi-k3-nvfp4-shapes")]
    assert len({subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"}) == 1
