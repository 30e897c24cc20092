import json
import os
import signal
import subprocess
import time
from dataclasses import replace
from functools import partial

import pytest

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.kernels.registry.tuning_file import Card, Tuning, write_tuning
from kimi_launch.orchestrator.cli import main
from kimi_launch.orchestrator.doctor import check_settings, diagnose, jobs, machine
from kimi_launch.orchestrator.doctor.child import run_in_child
from kimi_launch.orchestrator.doctor.report import Check
from kimi_launch.orchestrator.node.kernel_cache import opening
from kimi_launch.orchestrator.preflight.verdict import require_feasible
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.workers.spec import stack
from tests.support.deployments.mounts import mounting
from tests.support.deployments.packages import write_libcuda
from tests.support.deployments.server import COMMAND
from tests.support.workers.planted_kernels import negated, planted
from tests.support.workers.timed_kernels import Race

SECRET = "hf_0123456789abcdef"


def doctor(*arguments):
    with pytest.raises(SystemExit) as exit_:
        main(["doctor", *map(str, arguments)])
    return exit_.value.code


@pytest.fixture(autouse=True)
def _own_default_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "DEFAULT_PARENT", tmp_path / "var-tmp")


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """What a machine with GPUs would have."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(write_libcuda(tmp_path / "driver", 13000)))
    monkeypatch.setattr(stack, "torch_cuda_version", lambda: "13.0")


@pytest.fixture
def no_children(monkeypatch):
    monkeypatch.setattr(diagnose, "run_in_child", lambda job, hear: job(hear))


@pytest.mark.usefixtures("no_children")
def test_a_failure_exits_1_and_the_report_keeps_secrets_out(tmp_path, monkeypatch, capsys):
    def fail(settings, rank, device, skipped, send):
        if not skipped:
            send(Check(name="experts", status="failed", detail=f"denied for {SECRET}", way_out="kernels.backend=torch"))

    monkeypatch.setattr(jobs, "check_kernels", fail)
    for name, value in {"HF_TOKEN": SECRET, "SITE_NOTE": "private words", "NCCL_DEBUG": "INFO"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    assert doctor("--json") == 1
    out, err = capsys.readouterr()
    text = (file := tmp_path / "kimi-launch-doctor.json").read_text()
    report = json.loads(text)
    assert json.loads(out) == report
    assert (report["format_version"], report["ok"], report["environment"]["NCCL_DEBUG"]) == (1, False, "INFO")
    assert report["checks"][0]["detail"] == "denied for <hidden>"
    assert "private words" not in text
    assert "avoid it with --set kernels.backend=torch" in err
    assert f"0 passed, 1 failed, 1 skipped; the report is in {file}" in err


@pytest.mark.usefixtures("no_children")
def test_a_refused_recipe_is_reported_and_bad_usage_is_not(tmp_path, capsys):
    file = tmp_path / "report.json"
    assert doctor("no_such_recipe", "-o", file) == doctor("-o", tmp_path / "absent" / "report.json") == 2
    assert not file.exists()
    assert doctor("mini", "--set", "tensor_parallel_size=7", "-o", file) == 1
    assert [check["name"] for check in json.loads(file.read_text())["checks"]] == ["recipe"]


@pytest.mark.usefixtures("no_children", "driver")
@pytest.mark.parametrize(("gpus", "backend", "required"), [(1, "auto", True), (1, "torch", False), (0, "auto", False)])
def test_a_broken_compiler_is_shown_and_fails_only_where_it_is_needed(
    tmp_path, monkeypatch, capsys, gpus, backend, required
):
    gpu = {"index": 0, "name": "GPU", "capability": (10, 0), "memory_bytes": 1}
    monkeypatch.setattr(jobs, "survey", lambda send: send(jobs.Survey({"cuda": "13.0"}, [gpu] * gpus)))
    monkeypatch.setattr(machine, "driver_version", lambda: None)
    seen, before, file = [], dict(os.environ), tmp_path / "report.json"
    monkeypatch.setattr(jobs, "check_kernels", lambda *_: seen.append(dict(os.environ)))
    monkeypatch.setattr(jobs, "check_graphs", lambda *_: None)
    code = doctor("-o", file, "--set", "cluster.env={CC: /absent/cc}", "--set", f"kernels.backend={backend}")
    report = json.loads(file.read_text())
    (need,) = (need for need in report["needs"] if not need["met"])
    assert (need["name"], need["required"], report["ok"], code) == ("C compiler", required, not required, int(required))
    assert {"Python headers", "cache folder"} <= {need["name"] for need in report["needs"]}
    assert need["remedy"] in capsys.readouterr().out
    assert dict(os.environ) == before
    if required:
        assert (seen, [check["name"] for check in report["checks"]]) == ([], ["node"])
    else:
        assert seen[0]["TRITON_CACHE_DIR"].startswith(str(tmp_path / "var-tmp"))


@pytest.mark.slow
def test_a_real_noexec_mount_is_found(tmp_path):
    folder, file = tmp_path / "noexec", tmp_path / "report.json"
    refused = ["--set", "tensor_parallel_size=7"]  # so that no kernel is tried
    command = [*COMMAND, "doctor", "mini", *refused, "--set", f"kernels.cache_dir={folder}", "-o", file]
    subprocess.run([*mounting({folder: "noexec"}), *command], capture_output=True)
    (need,) = (need for need in json.loads(file.read_text())["needs"] if need["name"] == "cache folder")
    assert (need["met"], str(folder) in need["found"], "kernels.cache_dir" in need["remedy"]) == (False, True, True)


@pytest.mark.usefixtures("no_children", "driver")
def test_each_gpu_gets_its_own_rank_and_kernels_and_then_the_graphs(tmp_path, monkeypatch):
    gpus = [
        {"index": i, "name": "GPU", "capability": each, "memory_bytes": 1} for i, each in enumerate([(9, 0), (10, 3)])
    ]
    asked = []

    def kernels(settings, rank, device, skipped, send):
        asked.append((device, rank, settings.kernels.capability, settings.model.hidden_size))
        send(Check(name="experts", status="ok"))

    monkeypatch.setattr(jobs, "survey", lambda send: send(jobs.Survey({"cuda": "13.0"}, gpus)))
    monkeypatch.setattr(jobs, "check_kernels", kernels)
    monkeypatch.setattr(jobs, "check_graphs", lambda settings, device, send: send(Check(name="graphs", status="ok")))
    file = tmp_path / "report.json"
    monkeypatch.setattr(machine, "package_version", {"triton": "3.6.0"}.get)
    write_tuning(tuning := tmp_path / "tuning.json", Tuning(Card("GPU", (9, 0), "3.6.0"), {}))
    assert doctor("-o", file, "--set", f"kernels.tuning={tuning}") == 0
    warnings = json.loads(file.read_text())["warnings"]
    assert any(warning.startswith("FlashInfer is absent") for warning in warnings)
    (ignored,) = (warning for warning in warnings if "kernels.tuning" in warning)
    assert "is ignored on GPU (sm_103)" in ignored
    assert sorted(asked) == [("cuda:0", 0, (9, 0), 7168), ("cuda:1", 1, (10, 3), 7168)]
    checks = [(check["device"], check["name"], check["status"]) for check in json.loads(file.read_text())["checks"]]
    assert checks == [(f"cuda:{i}", name, "ok") for i in range(2) for name in ("experts", "graphs")]


@pytest.mark.slow
def test_the_graph_check_starts_a_lone_rank_for_a_sharded_recipe():
    changes = ["kernels.backend=torch", "max_batch_size=2", "max_num_tokens=64", "max_seq_len=128"]
    settings, heard = (
        check_settings.interpreted(require_feasible(read_recipe("tep16_dcp16_dspark_b200", changes))[0].settings),
        [],
    )
    jobs.check_graphs(settings, "cpu", heard.append)
    assert heard[-1].status == "ok", heard[-1].detail


@pytest.mark.usefixtures("no_children")
def test_a_recipe_with_stages_has_the_kernels_of_all_its_layers_tried(tmp_path, monkeypatch):
    asked, file = [], tmp_path / "report.json"
    monkeypatch.setattr(jobs, "check_kernels", lambda settings, *_: asked.append(settings))
    assert doctor("tep8_pp2_b200", "-o", file) == 0
    assert [(len(each.stage.layers), each.parallel_config.name) for each in asked] == [(93, "TEP8")]
    assert '"stages": 2' in file.read_text()


@pytest.mark.usefixtures("no_children")
def test_each_candidate_is_checked_and_those_that_pass_are_timed(tmp_path, monkeypatch, capsys):
    def as_a_small_hopper(settings):
        return check_settings.on_gpu(replace(interpreted(settings), kernels=KernelPolicy(), max_num_tokens=16), (9, 0))

    def report_with(**changes):
        with planted(experts=race.experts() | changes):
            doctor("mini", "-o", file := tmp_path / "report.json")
        report = json.loads(file.read_text())
        return report, {check["backend"]: check["status"] for check in report["checks"] if check["name"] == "experts"}

    race, interpreted = Race(monkeypatch), check_settings.interpreted
    monkeypatch.setattr(check_settings, "interpreted", as_a_small_hopper)
    report, statuses = report_with()
    assert statuses == {"w4a16": "ok", "triton": "ok"}
    choices = report["kernel_choices"]["cpu"]
    assert [(choice["min_tokens"], choice["backend"]) for choice in choices[:2]] == [(1, "w4a16"), (16, "triton")]
    printed = " ".join("".join(capsys.readouterr()).split())
    assert "experts from 16 tokens: triton (w4a16 9.0 us, triton 3.0 us)" in printed

    report, statuses = report_with(w4a16=negated)
    assert (statuses, report["kernel_choices"], report["ok"]) == ({"w4a16": "failed", "triton": "ok"}, {}, False)


def _crashing_experts(skipped, send):
    for name in sorted({"draw", "experts", "route"} - skipped):
        send(jobs.CheckInProgress(Check(name=name, status="failed", way_out="kernels.backend=torch")))
        if name == "experts":
            os.kill(os.getpid(), signal.SIGSEGV)
        send(jobs.CheckInProgress(None))
        send(Check(name=name, status="ok"))


def _hanging(send):
    time.sleep(60)


@pytest.mark.slow
def test_a_kernel_that_crashes_its_process_is_named_and_the_rest_still_run():
    checks = diagnose.kernel_checks(lambda skipped: partial(_crashing_experts, skipped), lambda _: None)
    assert {check.name: check.status for check in checks} == {"draw": "ok", "route": "ok", "experts": "failed"}
    assert "Segmentation fault" in checks[-1].detail
    assert "_crashing_experts" in checks[-1].detail


def test_a_silent_child_is_ended():
    assert run_in_child(_hanging, print, silence_s=0.1) == "hung for 0.1 s"


@pytest.mark.usefixtures("no_children")
def test_each_side_is_checked_and_a_way_out_names_its_side(tmp_path, monkeypatch, capsys):
    def fail(settings, rank, device, skipped, send):
        if not skipped:
            send(Check(name="experts", status="failed", detail="it differs", way_out="kernels.backend=torch"))

    monkeypatch.setattr(jobs, "check_kernels", fail)
    monkeypatch.chdir(tmp_path)
    assert doctor("pd_gb300", "--json") == 1
    failed = [each for each in json.loads(capsys.readouterr().out)["checks"] if each["name"] == "experts"]
    assert [(each["detail"], each["way_out"]) for each in failed] == [
        (f"{role} side: it differs", f"disaggregation.{role}.kernels.backend=torch") for role in ("prefill", "decode")
    ]
