import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.weights.checkpoint import shard_paths, verify_checkpoint
from tests.support.configs import golden_config
from tests.support.golden import MODELS

SHARD = "model-00002-of-000003.safetensors"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(MODELS["mini-k3"], tmp_path / "model")


def refusal(folder):
    with pytest.raises(LaunchError) as caught:
        verify_checkpoint(folder, read_config(folder))
    return str(caught.value)


def rewrite(folder, suffix, change):
    """Replace one tensor of SHARD with `change` of it, or drop it for None, and return its name."""
    tensors = load_file(folder / SHARD)
    name = next(name for name in tensors if name.endswith(suffix))
    tensors[name] = change(tensors[name])
    save_file({key: value.clone() for key, value in tensors.items() if value is not None}, folder / "new")
    (folder / "new").replace(folder / SHARD)
    return name


def test_a_missing_shard(folder):
    (folder / SHARD).unlink()
    assert f"{SHARD} is missing" in refusal(folder)


@pytest.mark.parametrize("kept", [0, 5, 2000, -1])
def test_a_cut_off_shard(folder, kept):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:kept])
    assert f"{SHARD} is cut off" in refusal(folder)


@pytest.mark.parametrize(
    ("contents", "named"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<html>Forbidden</html>", "not a safetensors file"),
        (b"\x02\0\0\0\0\0\0\0[]", "damaged header"),
    ],
)
def test_something_else_in_place_of_a_shard(folder, contents, named):
    (folder / SHARD).write_bytes(contents)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("suffix", "change", "named"),
    [
        ("w2.weight_scale", lambda _: None, "is missing"),
        ("o_proj.weight", lambda t: t.T.contiguous(), "has shape [512, 64], not [64, 512]"),
        ("A_log", lambda t: t[:15], "has shape [15], not [16]"),
        ("w1.weight_packed", lambda t: t.float(), "is F32, not U8"),
        ("q_proj.weight", lambda t: t.to(torch.float8_e4m3fn), "is F8_E4M3"),
    ],
)
def test_a_wrong_tensor(folder, suffix, change, named):
    name = rewrite(folder, suffix, change)
    message = refusal(folder)
    assert name in message
    assert named in message


@pytest.mark.parametrize("key", ["attn_res_block_size", "mla_use_output_gate", "latent_moe_use_norm"])
def test_a_config_that_leaves_out_a_part_of_the_model(folder, key):
    (folder / "config.json").write_text(json.dumps(golden_config("mini-k3", **{key: None})))
    assert "has no place in the model" in refusal(folder)


@pytest.mark.parametrize("offsets", [[-8, 0], [8, 0], [0, float("inf")], None])
def test_impossible_offsets(folder, offsets):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": offsets}}).encode()
    (folder / SHARD).write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    assert "damaged header" in refusal(folder)


def test_a_folder_without_weights_points_to_dummy_ones(folder):
    (folder / "model.safetensors.index.json").unlink()
    assert "load_format=dummy" in refusal(folder)


def test_a_trial_of_the_first_layers_needs_only_their_shards(tmp_path):
    files = '{"model.layers.1.a": "1", "model.layers.10.a": "2", "model.layers.2.a": "3", "lm_head.weight": "4"}'
    (tmp_path / "model.safetensors.index.json").write_text(f'{{"weight_map": {files}}}')
    assert [path.name for path in shard_paths(tmp_path, layers=2)] == ["1", "4"]
