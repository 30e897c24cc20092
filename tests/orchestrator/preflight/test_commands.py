"""`check`, `plan` and `rehearse`, as a user runs them."""

import json
import os
import subprocess
import sys

import pytest

from kimi_launch import LaunchError, check
from kimi_launch.orchestrator.launcher.rehearsal import Answer, compare
from kimi_launch.orchestrator.preflight.plan import make_plan
from kimi_launch.orchestrator.preflight.reading import read_input
from kimi_launch.orchestrator.recipe import read_recipe
from tests.release.facts import kimi_launch_command
from tests.support.deployments.hub import hub
from tests.support.golden import MODELS

pytestmark = pytest.mark.slow

TWO_PROBLEMS = ["dep16_gb300", "--gpu", "b200", "--set", "kv_cache_config.dtype=fp8"]
MANY_WARNINGS = [
    *("--set", "speculative_config={decoding_type: DSpark, max_draft_len: 7, speculative_model: /absent}"),
    *("--set", "enable_chunked_prefill=false", "--set", "stream_interval=10", "--set", "max_seq_len=2000000"),
]


def run(*arguments, env=None, python_flags=()):
    command = [sys.executable, *python_flags, "-m", "kimi_launch", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200, env=os.environ | (env or {}))
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_check_imports_nothing_heavy():
    done = run("check", *TWO_PROBLEMS, python_flags=["-X", "importtime"])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "ray", "triton", "numpy", "fastapi", "huggingface_hub"}


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["tep16_dcp16_dspark_b200"], 0),
        (["tep8_pp2_b200", *MANY_WARNINGS[:2]], 0),
        (TWO_PROBLEMS, 1),
        ([*TWO_PROBLEMS, *MANY_WARNINGS], 1),
    ],
)
def test_the_report_fits_one_screen(arguments, status):
    done = run("check", *arguments)
    lines = done.stdout.splitlines()
    assert done.returncode == status
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 80
    assert next(line for line in lines if line.startswith("a rank")).endswith("of 178.3 GiB")


def test_json_for_scripts():
    report = json.loads(run("check", *TWO_PROBLEMS, "--json").stdout)
    assert [report[key] for key in ("ok", "layout", "ranks", "gpu")] == [False, "DEP16", 16, "b200"]
    assert report["memory"].keys() >= {"capacity_bytes", "weights_bytes", "load_peak_bytes", "steady_bytes"}
    assert report["memory"]["steady_bytes"] == sum(item["bytes"] for item in report["memory"]["items"])
    assert report["capacity"].keys() >= {"kv_tokens", "sequences_at_max_len"}
    assert report["problems"][0]["remedies"][0]["set"] == report["fix"] == {"enable_attention_dp": False}


def test_an_unreadable_recipe_exits_2():
    done = run("check", "mini", "--set", "max_batch_sise=2", "--json")
    assert (done.returncode, done.stdout) == (2, "")
    assert "did you mean max_batch_size?" in done.stderr


@pytest.mark.parametrize("command", ["serve", "rehearse"])
def test_a_launch_is_refused_in_the_same_words(command):
    done = run(command, *TWO_PROBLEMS)
    assert done.returncode == 1
    assert run("check", *TWO_PROBLEMS).stdout.partition("refused:")[2] in done.stderr


def test_a_hub_model_is_checked_from_its_headers_alone(tmp_path):
    with hub("someone/mini", MODELS["mini-linear"], tmp_path) as (env, fetched):
        report = json.loads(run("check", "mini", "--model", "someone/mini", "--json", env=env).stdout)
    assert (report["ok"], report["warnings"]) == (True, [])
    assert sorted(fetched) == ["config.json", "model.safetensors.index.json"]


def test_plan_bounds_the_speed_by_the_bytes_read():
    plan = json.loads(run("plan", "--gpu", "gb300", "--gpus", 16, "--json").stdout)
    layouts = {option["layout"]: option for option in plan["layouts"]}
    assert (plan["best"], plan["fewest_gpus_that_fit"]) == ("TEP16", 8)
    assert layouts["TEP16"]["bound_tokens_per_s"] == pytest.approx(410, rel=0.02)
    assert layouts["TEP16"]["step_read_bytes"] < layouts["TEP8xPP2"]["step_read_bytes"]  # stages read in turn
    assert layouts["DEP16"]["step_read_bytes"] == pytest.approx(111e9 + 26e9 / 16, rel=0.01)


@pytest.mark.parametrize(("gpu", "gpus"), [("b200", 16), ("b200", 24), ("h100", 32)])
def test_plan_writes_a_recipe_that_passes_and_overwrites_nothing(tmp_path, gpu, gpus):
    arguments = ["plan", "--gpu", gpu, "--gpus", gpus, "--context", 200_000, "--write", tmp_path / "best.yaml"]
    assert "not a forecast" in run(*arguments).stdout
    report = check(tmp_path / "best.yaml")
    assert (report.ok, report.gpu, report.ranks, report.capacity.max_seq_len) == (True, gpu, gpus, 200_000)
    assert "File exists" in run(*arguments).stderr


def plan_of(*arguments, gpus=16):
    return json.loads(kimi_launch_command("plan", "--gpu", "gb300", "--gpus", gpus, *arguments, "--json")[1])


def test_plan_names_each_layout_for_what_it_is():
    layouts = plan_of("--set", "kv_cache_config.dtype=fp8")["layouts"]
    found = [(option["layout"], option["replicas"], option["fits"]) for option in layouts]
    in_one_replica = [(name, 1, True) for name in ("TEP16", "TEP16/DCP8", "TEP8xPP2", "TEP8xPP2/DCP4")]
    assert found == [*in_one_replica, ("DP4xTP4", 4, True), ("DEP16", 16, False)]


@pytest.mark.parametrize(
    ("key", "value", "best"),
    [
        ("decode_context_parallel_size", 4, "TEP16/DCP4"),
        ("pipeline_parallel_size", 4, "TEP4xPP4"),
        ("tensor_parallel_size", 8, "TEP8xPP2"),
        ("enable_attention_dp", True, "DP4xTP4"),
        ("attention_dp_size", 2, "DP2xTP8"),
        ("moe_expert_parallel_size", 4, "TEP16/EP4"),
    ],
)
def test_plan_keeps_a_key_that_is_set_in_every_layout(key, value, best):
    plan = plan_of("--set", f"{key}={value}")
    assert (plan["best"], {option["recipe"][key] for option in plan["layouts"]}) == (best, {value})


@pytest.mark.parametrize(("gpus", "best"), [(16, "TEP16/DCP16"), (64, "2 x TEP32/DCP32")])
def test_plan_prefers_dcp_at_a_million_tokens(gpus, best):
    plan = plan_of("--context", "1M", gpus=gpus)
    assert (plan["context"], plan["best"]) == (1_048_576, best)


def test_check_shows_dcp_and_warns_of_a_batch_far_above_what_the_cache_holds():
    assert ": TEP16/DCP16 on 16 x b200" in kimi_launch_command("check", "tep16_dcp16_dspark_b200")[1]
    assert "decode  2 x TEP16/DCP16: " in kimi_launch_command("check", "pd_gb300")[1]
    report = check("tep16_b200", ["max_batch_size=200"])
    (warning,) = (each.message for each in report.warnings if each.code == "max_batch_size")
    assert f"is 200, but the cache holds {report.capacity.sequences_at_max_len} sequences" in warning
    assert check("tep16_gb200", ["max_batch_size=200", "decode_context_parallel_size=16"]).warnings == ()


def test_plan_turns_to_fp8_weights_only_when_nothing_else_fits():
    def planned(gpu, gpus, **keys):
        recipe = {"cluster": {"gpu": gpu}, "tensor_parallel_size": gpus, "max_seq_len": 2_000_000} | keys
        return make_plan(read_input(read_recipe(recipe))[0])

    assert not any("FP8" in option.layout for option in planned("b200", 16).layouts)
    tight = planned("h200", 12)
    (best,) = (option for option in tight.layouts if option.layout == tight.best)
    assert (best.layout, best.recipe["fp8_weights"], "lossy" in best.warnings) == ("TEP12/EP4/DCP12/FP8", True, True)
    assert planned("h200", 12, fp8_weights=False).best is None


def test_plan_when_nothing_fits(tmp_path):
    done = run("plan", "--gpu", "b200", "--gpus", 8, "--write", tmp_path / "best.yaml")
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "try --gpus 16" in done.stdout
    assert "did not write" in done.stderr


@pytest.mark.parametrize("wrong", [Answer([1, 3], [-1.0, -2.0]), Answer([1, 2], [-1.0, -2.1])])
def test_a_rehearsal_fails_on_another_token_or_log_probability(wrong):
    with pytest.raises(LaunchError, match="at token 1 of answer 0"):
        compare([wrong], [Answer([1, 2], [-1.0, -2.0])])


@pytest.mark.ray
def test_a_rehearsal_of_k3s_layers_and_heads():
    done = run("rehearse", "tep8_gb300", "--set", "moe_expert_parallel_size=4")
    assert done.returncode == 0, done.stderr
    assert "93 layers and 96 heads" in done.stderr
    assert done.stdout.startswith("passed: TEP8")
