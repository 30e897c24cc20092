import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_launch.workers.model.loading import load_checkpoint
from kimi_launch.workers.model.random_weights import fill_randomly, write_random_checkpoint
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.inventory import rank_weights_bytes
from kimi_launch.workers.spec.layout import Layout
from tests.support.configs import odd_k3, odd_linear
from tests.support.engines import settings_for
from tests.support.golden import MODELS

CPU = torch.device("cpu")


def loaded(settings, rank, progress=lambda _: None):
    weights = Weights.allocate(settings, rank, CPU)
    load_checkpoint(weights, settings.checkpoint, len(settings.model.layers), progress)
    return weights


def all_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def test_a_rank_holds_its_slices_with_the_experts_still_packed():
    settings, steps = settings_for(layout=Layout(4, 4), dtype="bfloat16"), []
    weights, stored = loaded(settings, 2, steps.append).under("layers.1"), all_tensors(MODELS["mini-k3"])
    at = "language_model.model.layers.1"
    assert torch.equal(weights["attention.in_proj"][128:256], stored[f"{at}.self_attn.k_proj.weight"][256:384])
    assert torch.equal(weights["attention.out_proj"], stored[f"{at}.self_attn.o_proj.weight"][:, 256:384])
    assert torch.equal(weights["attention.a_log"], stored[f"{at}.self_attn.A_log"][8:12])
    assert weights["ffn.experts.down"].shape == (8, 32, 32)
    assert torch.equal(weights["ffn.experts.down"][3], stored[f"{at}.block_sparse_moe.experts.19.w2.weight_packed"])
    assert sum(steps) == weights.nbytes == rank_weights_bytes(settings.model, settings.layout, "bfloat16")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_no_shard_stays_open_or_mapped(tmp_path):
    folder = shutil.copytree(MODELS["mini-k3"], tmp_path / "model")
    weights = loaded(settings_for(folder, layout=Layout(2, 2)), 1)
    assert str(folder) not in Path("/proc/self/maps").read_text()
    assert not any(str(folder) in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    assert weights.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_lone_file_in_any_float_dtype(tmp_path, dtype):
    shutil.copy(MODELS["mini-linear"] / "config.json", tmp_path)
    tensors = all_tensors(MODELS["mini-linear"])
    save_file(
        {n: t.to(dtype) if t.dtype == torch.bfloat16 else t for n, t in tensors.items()}, tmp_path / "model.safetensors"
    )
    lone, sharded = (loaded(settings_for(model, layout=Layout(2, 2)), 1) for model in (tmp_path, "mini-linear"))
    torch.testing.assert_close(lone.tensors, sharded.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("config", [odd_k3(), odd_linear()])
@pytest.mark.parametrize("layout", [Layout(1, 1), Layout(3, 3), Layout(3, 1, attention_dp=True)])
def test_dummy_weights_are_one_model_in_every_layout(tmp_path, config, layout):
    write_random_checkpoint(config, tmp_path)
    settings, rank = settings_for(tmp_path, layout=layout), layout.ranks - 1
    dummy = Weights.allocate(settings, rank, CPU)
    fill_randomly(dummy, lambda _: None)
    torch.testing.assert_close(dummy.tensors, loaded(settings, rank).tensors, rtol=0, atol=0)


def test_a_node_that_sees_another_checkpoint_says_so():
    with pytest.raises(LaunchError, match="is missing; do all nodes see the same checkpoint"):
        loaded(settings_for("mini-k3", checkpoint=MODELS["mini-linear"]), 0)
