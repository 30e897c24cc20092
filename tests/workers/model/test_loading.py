import errno
import fcntl
import json
import mmap
import os
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_launch.workers.model.loader import load_checkpoint, loader
from kimi_launch.workers.model.loader.plan import MAX_GAP_BYTES, Read, ReadPlan
from kimi_launch.workers.model.loader.random_weights import fill_randomly, write_random_checkpoint
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.sizing import LOAD_WINDOWS
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights.inventory import rank_weights_bytes
from tests.support.configs import odd_k3, odd_linear
from tests.support.golden import MODELS
from tests.support.workers.engines import settings_for

CPU, PAGE = torch.device("cpu"), mmap.PAGESIZE


def loaded(settings, rank, progress=lambda _: None):
    weights = Weights.allocate(settings, rank, CPU)
    load_checkpoint(weights, settings.checkpoint, len(settings.model.layer_types), progress)
    return weights


def all_tensors(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def test_a_rank_holds_its_slices_with_the_experts_still_packed():
    settings, steps = settings_for(parallel_config=ParallelConfig(4, 4), dtype="bfloat16"), []
    weights, stored = loaded(settings, 2, steps.append).under("layers.1"), all_tensors(MODELS["mini-k3"])
    at = "language_model.model.layers.1"
    assert torch.equal(weights["attention.in_proj"][128:256], stored[f"{at}.self_attn.k_proj.weight"][256:384])
    assert torch.equal(weights["attention.out_proj"], stored[f"{at}.self_attn.o_proj.weight"][:, 256:384])
    assert torch.equal(weights["attention.a_log"], stored[f"{at}.self_attn.A_log"][8:12])
    assert weights["ffn.experts.down"].shape == (8, 32, 32)
    assert torch.equal(weights["ffn.experts.down"][3], stored[f"{at}.block_sparse_moe.experts.19.w2.weight_packed"])
    assert sum(steps) == weights.nbytes == rank_weights_bytes(settings.model, settings.parallel_config, "bfloat16")


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
def test_no_shard_stays_open_or_mapped(tmp_path):
    folder = shutil.copytree(MODELS["mini-k3"], tmp_path / "model")
    weights = loaded(settings_for(folder, parallel_config=ParallelConfig(2, 2)), 1)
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
    lone, sharded = (
        loaded(settings_for(model, parallel_config=ParallelConfig(2, 2)), 1) for model in (tmp_path, "mini-linear")
    )
    torch.testing.assert_close(lone.tensors, sharded.tensors, rtol=0, atol=0)


@pytest.mark.parametrize("config", [odd_k3(), odd_linear()])
@pytest.mark.parametrize("layout", [ParallelConfig(1, 1), ParallelConfig(3, 3), ParallelConfig(3, 1, dp_size=3)])
def test_dummy_weights_are_one_model_in_every_layout(tmp_path, config, layout):
    write_random_checkpoint(config, tmp_path)
    settings, rank = settings_for(tmp_path, parallel_config=layout), layout.world_size - 1
    dummy = Weights.allocate(settings, rank, CPU)
    fill_randomly(dummy, lambda _: None)
    torch.testing.assert_close(dummy.tensors, loaded(settings, rank).tensors, rtol=0, atol=0)


def test_a_node_that_sees_another_checkpoint_says_so():
    with pytest.raises(LaunchError, match="is missing; do all nodes see the same checkpoint"):
        loaded(settings_for("mini-k3", checkpoint=MODELS["mini-linear"]), 0)


@pytest.fixture
def small_blocks(monkeypatch):
    """A miniature then goes round the ring many times, and its rows straddle windows."""
    monkeypatch.setattr(loader, "load_block_bytes", lambda _: PAGE)


@pytest.fixture
def odd(tmp_path):
    write_random_checkpoint(odd_k3("km"), tmp_path)
    return settings_for(tmp_path, parallel_config=ParallelConfig(3, 3))


def assert_loads_rightly(settings):
    expected, weights, steps = Weights.allocate(settings, 2, CPU), Weights.allocate(settings, 2, CPU), []
    fill_randomly(expected, lambda _: None)
    for tensor in weights.tensors.values():
        tensor.view(torch.uint8).fill_(255)
    load_checkpoint(weights, settings.checkpoint, len(settings.model.layer_types), steps.append)
    assert all(
        torch.equal(t.view(torch.uint8), expected[name].view(torch.uint8)) for name, t in weights.tensors.items()
    )
    assert sum(steps) == weights.nbytes


@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "at odd bytes"])
@pytest.mark.parametrize("fp8_weights", [False, True])
def test_rows_may_be_cut_anywhere(odd, small_blocks, shift, fp8_weights):
    path = odd.checkpoint / "model.safetensors"
    raw = path.read_bytes()
    length = int.from_bytes(raw[:8], "little")
    path.write_bytes((length + shift).to_bytes(8, "little") + raw[8 : 8 + length] + b" " * shift + raw[8 + length :])
    assert_loads_rightly(settings_for(odd.checkpoint, parallel_config=odd.parallel_config, fp8_weights=fp8_weights))


def test_neighbours_share_a_read_and_wide_gaps_are_skipped():
    a, b, far = Path("a"), Path("b"), 3 * PAGE + MAX_GAP_BYTES
    plan = ReadPlan([{a: [(10, 20), (far + 5, far + 9)], b: [(PAGE, 4 * PAGE)]}, {a: [(15, PAGE + 1)]}], 4 * PAGE)
    assert [list(plan.reads(block)) for block in range(3)] == [
        [Read(0, a, 0, PAGE + 1), Read(2 * PAGE, a, far, 9), Read(3 * PAGE, b, PAGE, PAGE)],
        [Read(4 * PAGE, b, 2 * PAGE, 2 * PAGE)],
        [],
    ]
    assert plan.position(a, far + 5) == 2 * PAGE + 5


def test_a_rank_has_several_reads_in_flight(odd, small_blocks, monkeypatch):
    real, turns, together = os.preadv, iter(range(LOAD_WINDOWS - 1)), threading.Barrier(LOAD_WINDOWS - 1)

    def preadv(*arguments):
        if next(turns, None) is not None:
            together.wait(60)
        return real(*arguments)

    monkeypatch.setattr(os, "preadv", preadv)
    assert_loads_rightly(odd)
    assert next(turns, None) is None


def cached_pages(path):
    return json.loads(subprocess.check_output(["fincore", "--json", path]))["fincore"][0]["pages"]


def fail(number):
    raise OSError(number, os.strerror(number))


@pytest.mark.skipif(not shutil.which("fincore"), reason="needs util-linux's fincore")
@pytest.mark.parametrize("refused", [None, "flag", "read"])
def test_nothing_stays_in_the_page_cache_even_without_o_direct(odd, small_blocks, monkeypatch, refused):
    path, real = odd.checkpoint / "model.safetensors", os.preadv
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_pages(path):
        pytest.skip("the temporary folder is in memory")

    def refuse_direct(descriptor, *arguments):
        direct = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT
        return fail(errno.EINVAL) if direct else real(descriptor, *arguments)

    if refused == "flag":
        monkeypatch.setattr(fcntl, "fcntl", lambda *_: fail(errno.EINVAL))
    elif refused == "read":
        monkeypatch.setattr(os, "preadv", refuse_direct)
    assert_loads_rightly(odd)
    assert not cached_pages(path)


def test_a_short_read_is_continued(odd, monkeypatch):
    real = os.preadv
    monkeypatch.setattr(os, "preadv", lambda descriptor, buffers, at: real(descriptor, [buffers[0][:PAGE]], at))
    assert_loads_rightly(odd)


@pytest.mark.parametrize(
    ("read", "complaint"),
    [(lambda *_: fail(errno.EIO), "cannot be read: Input/output error"), (lambda *_: 0, "was cut off")],
)
def test_a_read_error_names_the_shard_and_the_node(odd, monkeypatch, read, complaint):
    monkeypatch.setattr(os, "preadv", read)
    with pytest.raises(LaunchError) as caught:
        loaded(odd, 0)
    assert f"node {socket.gethostname()}, shard {odd.checkpoint}/model.safetensors {complaint}" in str(caught.value)
