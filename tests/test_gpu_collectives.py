"""The GPU benchmark's stage for the collectives, as far as it goes without GPUs."""

import pytest
import torch

from benchmarks.gpu import collectives
from benchmarks.gpu.results import Results
from benchmarks.gpu.serve.processes import Skipped
from kimi_launch.kernels.registry.tuning_file import Card
from kimi_launch.workers.distributed.trials import Timing


def test_it_is_skipped_without_two_gpus(tmp_path):
    results = Results(tmp_path, Card("CPU", (0, 0), "3.6"), float("inf"), rehearsal=True)
    collectives.time_collectives(torch.device("cpu"), results)
    assert list(results.rows("collectives").values()) == [{"skipped": "it needs two GPUs"}] * 2


def test_only_a_fault_of_an_installed_kernel_fails():
    timing = Timing("all_reduce", 2, {"one-shot": 5e-6})
    findings = list(collectives.judge(["FlashInfer is not installed", "a trial sum differs"], [timing]))
    assert [each.verdict for each in findings] == ["passed", "skipped", "failed"]
    assert findings[0].figures == {"2 rows": {"one-shot": 5e-6}}
    with pytest.raises(Skipped):
        list(collectives.judge([], []))
