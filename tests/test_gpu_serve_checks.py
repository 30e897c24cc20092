"""The checks of `python -m benchmarks.gpu serve` notice faults, and one check's failure does not hide another."""

import os
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed as dist

from benchmarks.gpu.results import OutOfTime, Results
from benchmarks.gpu.serve import golden, k3, nano, ranks, stage
from benchmarks.gpu.serve.processes import Check, Finding, Skipped, as_they_end
from benchmarks.gpu.workload import rank_settings
from kimi_launch.kernels.registry.tuning_file import Card
from kimi_launch.workers.runner import offload
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.status import KernelFallback
from kimi_launch.workers.worker import Worker
from tests.support.golden import text_cases

CPU = torch.device("cpu")
CARD = Card("cpu", (0, 0), "3.6.0")
HANG = partial(time.sleep, 3600)


def failures(findings):
    return [finding.text for finding in findings if finding.verdict == "failed"]


@pytest.mark.slow
def test_a_crash_a_hang_and_an_error_each_fail_only_their_own_check(tmp_path):
    passing = partial(list, [Finding("fine", figures={"graphs": 2})])
    checks = [
        Check("passes", [passing, passing], tmp_path, 600),
        Check("crashes", [HANG, partial(os._exit, 7)], tmp_path, 600),
        Check("raises", [partial(int, "x"), HANG], tmp_path, 600),
        Check("hangs", [HANG], tmp_path, 1),
        Check("is skipped", [partial(list, [Finding("refused", "skipped")])], tmp_path, 600),
    ]
    rows = {check.name: check.row() for check in as_they_end(checks)}
    assert (rows["passes"]["findings"], rows["passes"]["graphs"]) == (["fine"], 2)
    assert rows["is skipped"]["skipped"] == "refused"
    assert {name: row["error"].partition("; see ")[0] for name, row in rows.items() if "error" in row} == {
        "crashes": "rank 1 died with exit code 7",
        "raises": "ValueError: invalid literal for int() with base 10: 'x'",
        "hangs": "rank 0 did not end within 1 s",
    }
    assert "Traceback" in (tmp_path / "raises-0.log").read_text()


@pytest.mark.slow
def test_a_run_takes_only_the_checks_that_have_no_result_and_saves_none_that_it_cut_short(tmp_path, monkeypatch):
    results = Results(tmp_path, CARD, float("inf"), rehearsal=True)
    done = {name: {} for name in ("golden", "nano-k3", "TEP2", "DEP2", "restart", "handover", "K3 start")}
    results.rows("serve").update(done)
    with monkeypatch.context() as patch:
        patch.setattr(results, "seconds_left", lambda: 0.01)
        with pytest.raises(OutOfTime):
            stage.run_checks(CPU, results)
    assert results.rows("serve") == done
    stage.run_checks(CPU, results)
    assert results.rows("serve").pop(stage.TIMED)["layers"] == k3.REHEARSED_LAYERS
    assert results.rows("serve") == done


@pytest.mark.parametrize(
    ("key", "change", "complaint"),
    [("greedy", 1, "len1 gave"), ("logprobs", 0.01, "0.01 off"), ("logprobs", float("nan"), "nan off")],
)
def test_a_wrong_golden_answer_fails(key, change, complaint):
    case, channel = text_cases("mini-k3")["len1"], ranks.ScriptedChannel([])
    given = case | {key: [*case[key][:-1], case[key][-1] + change]}
    channel.token_ids[0], channel.logprobs[0] = given["greedy"], given["logprobs"]
    (failure,) = failures(golden.judge([case], channel))
    assert complaint in failure


@pytest.mark.slow
def test_a_fallback_fails_a_check_whose_answers_are_still_judged(monkeypatch):
    fallback = KernelFallback(operator="route", failed="triton", replacement="torch", reason="it differs", cost="")
    status = Worker.status
    monkeypatch.setattr(Worker, "status", lambda rank: replace(status(rank), kernel_fallbacks=(fallback,)))
    monkeypatch.setattr(
        offload, "_restore", lambda arrays, index, runs: [each.index_fill_(0, index, 0) for each in arrays]
    )
    monkeypatch.setattr(nano, "QUESTIONS", 2)
    first, *answers = failures(nano.check_nano(CPU))
    assert first == str(fallback)
    assert answers, "nobody noticed that the host tier gives zeros back"
    assert all(text.startswith("from the host tier, ") for text in answers)


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (dist.DistBackendError("NCCL error: Duplicate GPU detected"), Skipped),
        (dist.DistBackendError("gloo lost its Duplicate"), dist.DistBackendError),
        (RuntimeError("NCCL's Duplicate counted 3"), RuntimeError),
    ],
)
def test_only_a_refusal_by_nccl_skips_a_pair(monkeypatch, error, outcome):
    def connect(*_):
        raise error

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(Worker, "connect", connect)
    with pytest.raises(outcome, match="Duplicate"):
        next(golden.check_pair(ParallelConfig(2, 2), 1, CPU, 0))
    assert os.environ["NCCL_HOSTID"].endswith("-1")


def test_an_h200_holds_all_of_a_ranks_layers_and_an_h100_some(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    settings = rank_settings("TEP16", k3.SERVING, torch.device("cuda"), drafting=False)
    assert k3.layers_that_fit(settings, 138 * 2**30) == 93
    assert 50 < k3.layers_that_fit(settings, 78 * 2**30) < 65
    with pytest.raises(MemoryError, match="not one layer fits"):
        k3.layers_that_fit(settings, 2**30)
