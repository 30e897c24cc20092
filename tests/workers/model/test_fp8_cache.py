import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_launch.workers.model.loader import load_checkpoint
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights.checkpoint import LONE_FILE, verify_checkpoint
from kimi_launch.workers.spec.weights.inventory import rank_weights_bytes
from tests.support.configs import odd_k3
from tests.support.reference import Reference
from tests.support.workers.engines import complete, greedy, loaded_rank, settings_for

pytestmark = pytest.mark.slow

# Few rows, so that no value lies near enough to a border between FP8 values for FP32's rounding to carry it over.
PROMPT = [(7 * i * i + 3) % 300 for i in range(21)]
SCALES = {"0.self_attn.k_scale": torch.tensor(0.004), "2.self_attn.k_scale": torch.tensor([37.0])}  # 0.004 saturates


def checkpoint(folder, scales):
    """MLA, KDA and MLA, with these further tensors under `layers.`."""
    write_random_checkpoint(odd_k3("mkm"), folder, calm=True)
    added = {f"language_model.model.layers.{name}": scale for name, scale in scales.items()}
    save_file(load_file(folder / LONE_FILE) | added, folder / "new")
    (folder / "new").replace(folder / LONE_FILE)
    return folder


def answer(folder, **changes):
    engine = loaded_rank(settings_for(folder, **changes)).engine()
    (output,) = complete(engine, [greedy(0, PROMPT, 3)])
    return output.token_ids, [logprobs.chosen for logprobs in output.logprobs]


def loaded_scales(folder):
    settings, steps = settings_for(folder, parallel_config=ParallelConfig(2, 2), dtype="bfloat16", fp8_cache=True), []
    weights = Weights.allocate(settings, 1, torch.device("cpu"))
    load_checkpoint(weights, folder, 3, steps.append)
    assert sum(steps) == weights.nbytes == rank_weights_bytes(settings.model, settings.parallel_config, "bfloat16")
    return [weights[f"layers.{layer}.attention.row_scale"].item() for layer in (0, 2)]


@pytest.mark.parametrize(
    ("backend", "scales"),
    [("torch", {}), ("torch", SCALES), pytest.param("triton", SCALES, marks=pytest.mark.triton)],
    ids=["no scales", "scales", "scales in Triton"],
)
def test_answers_are_those_of_quantised_rows(tmp_path, backend, scales):
    answered = answer(checkpoint(tmp_path, scales), fp8_cache=True, backend=backend)
    Reference(tmp_path, fp8_cache=True).check_greedy(PROMPT, *answered)
    with pytest.raises(AssertionError):
        Reference(tmp_path).check_greedy(PROMPT, *answered)


@pytest.mark.parametrize("chunk", [1, 5, 16])
def test_chunking_changes_no_answer(tmp_path, chunk):
    whole = answer(checkpoint(tmp_path, SCALES), fp8_cache=True)
    token_ids, logprobs = answer(tmp_path, fp8_cache=True, max_num_tokens=chunk, max_batch_size=1)
    assert (token_ids, logprobs) == (whole[0], pytest.approx(whole[1], abs=1e-4))


def test_other_caches_ignore_the_scales(tmp_path):
    assert answer(checkpoint(tmp_path / "with", SCALES)) == answer(checkpoint(tmp_path / "without", {}))


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("k_scale", torch.bfloat16, ()),
        ("k_proj.k_scale", torch.float16, (1,)),
        ("attn.k_scale", torch.float32, ()),
        ("mla_attn.mla_attn.k_scale", torch.float64, (1,)),
        ("kv_scale", torch.float32, (1,)),
    ],
)
def test_a_scale_in_any_spelling_and_float_dtype(tmp_path, name, dtype, shape):
    checkpoint(tmp_path, {f"2.self_attn.{name}": torch.full(shape, 0.375, dtype=dtype)})
    verify_checkpoint(tmp_path, read_config(tmp_path))
    assert loaded_scales(tmp_path) == [1.0, 0.375]


def test_scales_of_no_use_are_passed_over(tmp_path):
    names = ["0.self_attn.v_scale", "2.self_attn.v_proj.v_scale", "2.self_attn.kv_scale", "1.self_attn.k_scale"]
    checkpoint(tmp_path, {name: torch.tensor(3.0) for name in names} | {"2.self_attn.k_scale": torch.tensor(0.5)})
    verify_checkpoint(tmp_path, read_config(tmp_path))
    assert loaded_scales(tmp_path) == [1.0, 0.5]


def test_a_quantised_projections_scale_still_has_no_place(tmp_path):
    checkpoint(tmp_path, {"0.self_attn.o_proj.weight_scale": torch.tensor(3.0)})
    with pytest.raises(LaunchError, match=r"o_proj\.weight_scale has no place"):
        verify_checkpoint(tmp_path, read_config(tmp_path))


@pytest.mark.parametrize(
    ("scale", "fault"),
    [
        (torch.tensor(0.0), "is 0,"),
        (torch.tensor([-2.0], dtype=torch.bfloat16), "is -2,"),
        (torch.tensor(torch.inf, dtype=torch.float16), "is inf,"),
        (torch.tensor(torch.nan), "is nan,"),
        (torch.tensor(1e-60, dtype=torch.float64), "is 1e-60,"),
        (torch.ones(12), "has shape [12]"),
        (torch.tensor(1), "is I64"),
    ],
)
def test_a_bad_scale_is_refused_by_name(tmp_path, scale, fault):
    checkpoint(tmp_path, {"2.self_attn.k_scale": scale})
    named = re.escape(f"layers.2.self_attn.k_scale in {LONE_FILE} {fault}")
    with pytest.raises(LaunchError, match=named):
        verify_checkpoint(tmp_path, read_config(tmp_path))
    with pytest.raises(LaunchError, match=named):
        loaded_scales(tmp_path)
