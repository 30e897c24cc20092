"""Where a model comes from, and what the command says when it cannot be served."""

import json
import shutil

import pytest

from tests.support.configs import golden_config
from tests.support.deployments.hub import hub
from tests.support.deployments.server import launched, served
from tests.support.golden import MODELS, text_cases

pytestmark = pytest.mark.slow

SHARD = "model-00003-of-000003.safetensors"


def refusal(*arguments, env=None):
    with launched(*arguments, env=env) as launch:
        assert launch.finish() == 1
        assert not list(launch.run_dir.glob("rank*"))
        return launch.stderr


@pytest.mark.ray
def test_a_hub_model_is_downloaded_once_for_all_ranks(tmp_path):
    case = text_cases("mini-linear")["len3"]
    with hub("someone/mini", MODELS["mini-linear"], tmp_path) as (env, fetched):
        with served("mini", "model=someone/mini", env=env) as server:
            fields = {"prompt": case["prompt"], "temperature": 0, "ignore_eos": True, "return_token_ids": True}
            assert (
                server.client.post("/v1/completions", json=fields).json()["choices"][0]["token_ids"] == case["greedy"]
            )
        assert sorted(fetched) == sorted(path.name for path in MODELS["mini-linear"].iterdir())
        assert "someone/else is not a folder here" in refusal("mini", "--model", "someone/else", env=env)


def test_a_cut_off_shard(tmp_path):
    folder = shutil.copytree(MODELS["mini-k3"], tmp_path / "model")
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-100])
    assert f"{SHARD} is cut off" in refusal("mini", "--model", folder)


def test_an_unsupported_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(golden_config("mini-k3", mla_use_nope=False)))
    assert "rotary MLA is not supported" in refusal("mini", "--model", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["mini", "--model", "./nowhere"], "nowhere is not a folder"),
        (["mini", "--model", "maxi-k3"], "bundled model (mini-k3, nano-k3)"),
        (["mini", "--set", "tensor_parallel_size=3"], "16 heads do not divide over 3 ranks"),
        (["mini", "--set", "tensor_parallel_size=3", "--set", "enable_attention_dp=true"], "32 experts do not divide"),
        (["dep16_gb300", "--gpu", "b200"], "190.7 GiB"),
        (["tep8_gb300", "--gpu", "gb200"], "191.8 GiB"),
    ],
)
def test_refused_before_anything_starts(arguments, named):
    assert named in refusal(*arguments)


def test_a_test_without_the_ray_marker_cannot_start_ray():
    assert "this_test_needs_the_ray_marker" in refusal("mini")
