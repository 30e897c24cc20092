"""`kimi-launch calibrate`, with real ranks. Nothing here asserts how long a step takes."""

import json

import pytest

from kimi_launch.orchestrator.calibration import steps
from kimi_launch.orchestrator.cli import main
from kimi_launch.orchestrator.simulator.cost.profile import read_profile
from tests.support.step_costs import cost_model


def run(*arguments):
    with pytest.raises(SystemExit) as exited:
        main(list(map(str, arguments)))
    return exited.value.code


@pytest.mark.slow
def test_a_calibration_gives_a_profile_that_simulate_takes(tmp_path, capsys):
    file, small = tmp_path / "profile.json", ["--set", "max_seq_len=256", "--set", "max_batch_size=4"]
    assert run("calibrate", "demo_dspark", *small, "-o", file, "--seconds", 1) == 0
    profile = read_profile(file, "cpu")
    fitted = {name.partition(".")[0] for name, each in profile.coefficients.items() if each.origin == "fitted"}
    assert fitted >= {"gemm", "experts", "kda_verify", "mla_prefill", "all_reduce", "all_to_all", "host"}
    assert fitted.isdisjoint({"fp8_gemm", "network", "server"})

    (trace := tmp_path / "trace.jsonl").write_text('{"timestamp":0,"input_length":9,"output_length":9,"hash_ids":[0]}')
    capsys.readouterr()
    assert run("simulate", "demo_dspark", *small, "--trace", trace, "--profile", file, "--json") == 0
    assert any("steps of nano-k3 as TEP2" in note for note in json.loads(capsys.readouterr().out)["notes"])


def test_a_gpu_recipe_stages_and_a_missing_folder_are_refused(tmp_path, capsys):
    assert run("calibrate", "tep16_b200", "-o", tmp_path / "profile.json") == 1
    assert "python -m benchmarks.gpu" in capsys.readouterr().err
    assert run("calibrate", "mini", "--set", "pipeline_parallel_size=2", "-o", tmp_path / "profile.json") == 1
    assert "--set pipeline_parallel_size=1" in capsys.readouterr().err
    assert run("calibrate", "mini", "-o", tmp_path / "absent" / "profile.json") == 2
    assert run("calibrate", "mini", "-o", tmp_path / ("long" * 100)) == 1
    assert "timing" not in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("batch", "tokens", "length"), [(1, 8, 16), (4, 32, 4), (256, 8192, 4096), (3, 100, 70)])
def test_the_timed_steps_stay_within_the_recipes_limits(batch, tokens, length):
    limits = f"max_batch_size={batch}", f"max_num_tokens={tokens}", f"max_seq_len={length}"
    settings = cost_model("demo_dspark", *limits).rank.settings
    for plan in steps.timed_plans(settings, 0):
        slots, positions = plan.sampled_rows()
        assert 0 < plan.tokens <= tokens
        assert max(slots) <= steps.sequences(settings) <= batch
        assert 0 <= min(positions) <= max(positions) < length
