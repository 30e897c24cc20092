"""`python -m benchmarks.gpu`, rehearsed on the CPU in an environment that has only a bare GPU box's packages."""

import json
import os
import subprocess
import sysconfig
import venv
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

from benchmarks.gpu import ROOT, kernel_times
from benchmarks.gpu.__main__ import parse
from benchmarks.gpu.calls import Call, Mismatch, Reference
from benchmarks.gpu.costs import Cost, call_cost
from benchmarks.gpu.kernel_times import TARGET_OPERATORS, target_lines
from benchmarks.gpu.profile import save_profile
from benchmarks.gpu.results import OutOfTime, Results, ResultsError
from benchmarks.gpu.roofline import Peaks, Roofline
from benchmarks.gpu.run_tests import FOLDERS, NO_USE_FOR_A_GPU
from benchmarks.gpu.workload import Step, Workload
from kimi_launch.kernels.dense.sliced_linear import torch_impl as sliced_linear
from kimi_launch.kernels.moe.fused_moe import torch_impl as experts
from kimi_launch.kernels.moe.fused_moe import w4a16_impl
from kimi_launch.kernels.registry.operators import OPERATORS, SPARSE_OPERATORS
from kimi_launch.kernels.registry.tuning_file import CHOICES, Card, read_tuning
from kimi_launch.kernels.suite import load_kernels
from kimi_launch.orchestrator.simulator.cost.profile import read_profile, shipped_profile
from kimi_launch.workers.startup.stopwatch import Stopwatch

BARE_BOX = ("torch", "triton", "numpy", "safetensors", "tiktoken", "PyYAML", "pytest")
B200 = Card("NVIDIA B200", (10, 0), "3.6.0")


def with_requirements(names):
    found, waiting = {}, list(names)
    while waiting:
        for package in metadata.distributions(name=waiting.pop()):
            if found.setdefault(package.name, package) is package:
                needs = map(Requirement, package.requires or ())
                waiting += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    return found.values()


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    """Runs Python where only those packages are linked, and the project is not installed."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for package in with_requirements(BARE_BOX):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).is_symlink():
                (site / name).symlink_to(package.locate_file(name))
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "PYTEST", "TRITON"))}
    env["PYTHONPATH"] = str(ROOT / "tests" / "support" / "quick_interpreter")

    def run(*arguments, status=0):
        command = [folder / "bin" / "python", *arguments]
        done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout

    for absent in ("ray", "kimi_launch"):
        run("-c", f"import {absent}", status=1)
    return run


@pytest.mark.slow
def test_the_gpu_tests_import_only_what_a_bare_box_has(bare_python):
    left_out = (f"--ignore={file}" for file in NO_USE_FOR_A_GPU)
    assert "test_kda.py::" in bare_python("-m", "pytest", "-qpno:cacheprovider", "--collect-only", *left_out, *FOLDERS)


@pytest.mark.triton
@pytest.mark.slow
def test_a_rehearsal_takes_every_stage_on_a_bare_box(bare_python, tmp_path):
    output = bare_python("-m", "benchmarks.gpu", "--rehearse", "--deployments", "DEP16-FP8", "--out", tmp_path)
    stages = json.loads((tmp_path / "results.json").read_text())["stages"]
    served = {name: "\n".join(row["findings"]) for name, row in stages["serve"].items() if "skipped" not in row}
    assert next(iter(stages)) == "serve"
    assert served.keys() == {"golden", "nano-k3", "TEP2", "DEP2", "restart", "handover", "K3 start", "K3 step time"}
    assert set(stages["serve"]["golden"]["kernels"].values()) == {"triton"}
    assert [served[name].count("golden tokens") for name in ("golden", "TEP2", "DEP2")] == [1, 1, 2]
    assert "8 of 8 answers are right" in served["nano-k3"]
    assert list(served)[-1] == "K3 step time"
    decode = stages["serve"]["K3 step time"]["decode 2"]
    assert decode["extrapolated_s"] == pytest.approx(decode["measured_s"] * 93 / 5)
    others = {"sliced_linear", *SPARSE_OPERATORS}  # which are TEP's and K3.1's
    assert {name.split()[3] for name in stages["kernels"]} == set(OPERATORS) - others
    assert {name.split()[3] for name in stages["layers"]} == {"eager", "graph"}
    assert ["passed" in row["summary"] for row in stages["tests"].values()] == [True]
    assert {row["kernel"] for row in stages["tune"].values()} == set(CHOICES)
    assert all("seconds" in trial for row in stages["tune"].values() for trial in row["trials"])
    assert read_tuning(tmp_path / "tuning.json").card.name == "cpu"
    target = output.partition("Target:")[2]
    assert all(operator in target for operator in TARGET_OPERATORS)
    assert "meaningless" in target
    assert "meaningless" in read_profile(tmp_path / "profile.json", "cpu").source


@pytest.mark.triton
@pytest.mark.slow
def test_k31_adds_only_its_own_operators_and_counts_only_the_chosen_rows():
    """The merge needs DCP, and so a second rank."""
    workload = Workload("DEP16-FP8-K3.1", torch.device("cpu"), drafting=True)
    steps = (Step("prefill", 9), Step("verify", 1))
    calls = {call.operator: call for step in steps for call in workload.distinct_calls(step)}
    assert set(calls) == set(SPARSE_OPERATORS) - {"indexer_merge"}
    kernels = load_kernels(dict.fromkeys(OPERATORS, "triton"), torch.device("cpu"))
    costs = {name: call_cost(call, Reference(call).check(kernels)) for name, call in calls.items()}
    # A run of two sees 61 and 62 keys of 8 bytes and a scale, and each token chooses 16 rows of 20 bytes.
    assert costs["indexer_decode"] == Cost(2 * 32 * 9 * 4 + 62 * 12 + 2 * (16 * 12 + 4), 2 * (61 + 62) * 32 * 8)
    assert costs["sparse_mla"] == Cost(2 * 2 * (20 + 16 + 1) * 4 + 2 * 16 * (20 + 4), 2 * 2 * 16 * 2 * (20 + 16))
    assert costs["indexer_prefill"].flops == 0


def test_saved_times_become_a_profile_that_prices_them(tmp_path):
    results = Results(tmp_path, B200, float("inf"), rehearsal=False)
    assert "needs the stage `kernels`" in save_profile(results, torch.device("cpu"))
    for batch in (1, 16, 64, 256):
        seconds = 9e-6 + batch * 1e6 / 2e12
        row = {"seconds": seconds, "bytes": batch * 1e6, "flops": 0, "peers": {}}
        results.rows("kernels")[f"TEP16 decode {batch} kda_decode"] = row
    results.rows("kernels")["TEP16 decode 1 experts"] = {"error": "wrong"}
    results.rows("layers")["TEP16 decode 1 eager"] = {"seconds": 1e-3}
    save_profile(results, torch.device("cpu"))
    profile, shipped = read_profile(tmp_path / "profile.json", "b200"), shipped_profile("b200")
    assert (profile["kda_decode.launch_s"], profile["kda_decode.bytes_per_s"]) == pytest.approx((9e-6, 2e12), rel=0.01)
    assert 50 < 1e-3 / profile["host.launch_s"] < 100  # the launches of three layers
    changed = {name for name, each in profile.coefficients.items() if each != shipped.coefficients[name]}
    assert changed == {"kda_decode.launch_s", "kda_decode.bytes_per_s", "host.launch_s"}


def test_the_target_is_judged_at_batch_64_by_the_published_bandwidth(tmp_path):
    results = Results(tmp_path, B200, float("inf"), rehearsal=False)
    roofline = Roofline(published=Peaks(100, 1), measured=Peaks(50, 1))
    results.rows("kernels").update(
        {
            "A decode 64 kda_decode": roofline.judge(Cost(71), 1) | {"peers": {"x": {"seconds": 0.5}}},
            "A decode 64 mla_decode": roofline.judge(Cost(69), 1) | {"peers": {"x": {"seconds": 1}}},
            "A decode 64 experts": {"error": "wrong"},
            "B decode 64 mla_decode": roofline.judge(Cost(90), 1) | {"peers": {"x": {"skipped": "absent"}}},
            "C decode 64 experts": roofline.judge(Cost(40), 1)
            | {"peers": {"x": {"seconds": 0.5, "eligible": True}, "y": {"seconds": 0.25, "eligible": False}}},
            "B decode 16 experts": {"error": "wrong"},
        }
    )
    assert [line.split(maxsplit=4)[4] for line in target_lines(results)[1:]] == [
        "71%: met; 2.00 times the time of x: missed",
        "69%: missed; 1.00 times the time of x: met",
        "missed, since it failed",
        "90%: met; not compared with x (absent)",
        "80% with x: met; 2.00 times the time of y: missed",
    ]


def test_a_second_run_goes_on_where_the_first_stopped(tmp_path):
    Results(tmp_path, B200, float("inf"), rehearsal=False).measure("kernels", "first", lambda: 1 / 0, str)
    late = Results(tmp_path, B200, 0, rehearsal=False)
    late.measure("kernels", "first", dict, str)
    assert late.failures() == ["FAILED kernels: first: ZeroDivisionError: division by zero"]
    with pytest.raises(OutOfTime):
        late.measure("kernels", "second", dict, str)
    with pytest.raises(ResultsError, match="another card"):
        Results(tmp_path, B200._replace(name="NVIDIA H200"), 0, rehearsal=False)


def test_results_from_before_the_serve_stage_are_added_to(tmp_path):
    card = {"name": B200.name, "capability": [10, 0], "triton": B200.triton}
    stages = {"kernels": {"first": {"seconds": 1.0}}}
    old = {"format": 1, "card": card, "torch": torch.__version__, "times_are_meaningless": False, "stages": stages}
    (tmp_path / "results.json").write_text(json.dumps(old))
    Results(tmp_path, B200, float("inf"), rehearsal=False).add("serve", "golden", {"findings": []}, str)
    stages["serve"] = {"golden": {"findings": []}}
    assert json.loads((tmp_path / "results.json").read_text()) == old


@pytest.fixture(scope="module")
def workload():
    return Workload("TEP16", torch.device("cpu"), drafting=False)


def call_of(workload, operator):
    return next(call for call in workload.calls(Step("decode", 2)) if call.operator == operator)


def test_a_wrong_kernel_is_not_timed(workload):
    call = call_of(workload, "sliced_linear")
    wrong = SimpleNamespace(sliced_linear=lambda **arguments: 1.1 * sliced_linear.sliced_linear(**arguments))
    with torch.inference_mode(), pytest.raises(Mismatch, match=r"result is 0\.1 from torch's"):
        Reference(call).check(wrong)


def test_only_the_rows_and_experts_in_use_count_as_bytes(workload):
    decode = call_of(workload, "mla_decode")
    query, pages = decode.arguments["query"], decode.arguments["pages"]
    shorter = replace(decode, arguments=decode.arguments | {"seq_lens": torch.tensor([3, 4])})
    assert call_cost(shorter, None).bytes == query.nbytes + 7 * pages.shape[2] * pages.element_size()

    arguments = call_of(workload, "experts").arguments
    one = sum(arguments[name].values[0].nbytes + arguments[name].scales[0].nbytes for name in ("gate_up", "down"))
    same, distinct = (
        call_cost(Call("experts", arguments | {"expert_ids": torch.tensor(ids)}), None).bytes
        for ids in ([[0, 999], [0, 999]], [[0, 999], [1, 998]])
    )
    assert distinct - same == one


@pytest.mark.parametrize(("argv", "complaint"), [(["time"], "no stage 'time'"), (["--minutes", "nan"], "above 0")])
def test_bad_arguments_are_refused(argv, complaint, capsys):
    with pytest.raises(SystemExit):
        parse(argv)
    assert complaint in capsys.readouterr().err


def test_a_candidate_is_timed_only_if_it_agrees_with_torch_and_otherwise_fails_the_run(workload, tmp_path, monkeypatch):
    results, device = Results(tmp_path, B200, float("inf"), rehearsal=False), torch.device("cpu")
    session = SimpleNamespace(rehearsing=True, device=device, stopwatch=Stopwatch(device))
    call = call_of(workload, "experts")
    assert dict(kernel_times._candidates(session, "TEP16", call))["flashinfer w4a16"] == {
        "skipped": "w4a16 runs only on sm_90"
    }

    monkeypatch.setattr(kernel_times, "why_not", lambda kernel, *_: None if kernel.name == "w4a16" else "absent")
    for name, factor in {"right": 1, "wrong": 2}.items():
        monkeypatch.setattr(w4a16_impl, "experts", lambda by=factor, **arguments: by * experts.experts(**arguments))
        results.rows("kernels")[name] = {"peers": dict(kernel_times._candidates(session, "TEP16", call))}
    assert results.rows("kernels")["right"]["peers"]["flashinfer w4a16"].keys() == {"seconds", "eligible"}
    (failure,) = results.failures()
    assert failure.startswith("FAILED kernels: wrong: flashinfer w4a16: it failed with Mismatch")
