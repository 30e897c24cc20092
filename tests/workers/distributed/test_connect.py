"""The trial collective, with which a rank ends its connecting."""

import os
from unittest.mock import patch

import pytest
import torch

from kimi_launch.workers.distributed import parallel_state
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.parallel_config import ParallelConfig


def test_a_trial_sum_that_misses_a_rank_ends_the_launch(monkeypatch):
    class Deaf:
        def __init__(self, _):
            pass

        def all_reduce(self, tensor):
            return tensor

    monkeypatch.setattr(parallel_state, "Group", Deaf)
    monkeypatch.setattr(parallel_state.dist, "TCPStore", lambda *_, **__: None)
    monkeypatch.setattr(parallel_state.dist, "init_process_group", lambda *_, **__: None)
    with pytest.raises(LaunchError, match="over 2 ranks counted 1; check the network"):
        parallel_state.connect(ParallelConfig(2, 2), 0, torch.device("cpu"), "127.0.0.1", 0)


@pytest.mark.parametrize(("given", "rewritten"), [({}, "0"), ({"TORCH_DIST_USE_NCCL2": "1"}, "1")])
def test_gpus_use_torchs_older_nccl_backend_unless_the_operator_chose(monkeypatch, given, rewritten):
    def report(backend, **_):
        raise RuntimeError(f"{backend} with {os.environ.get('TORCH_DIST_USE_NCCL2')}")

    monkeypatch.setattr(parallel_state.dist, "TCPStore", lambda *_, **__: None)
    monkeypatch.setattr(parallel_state.dist, "init_process_group", report)
    with patch.dict(os.environ, given, clear=True), pytest.raises(RuntimeError, match=f"^nccl with {rewritten}$"):
        parallel_state.connect(ParallelConfig(2, 2), 0, torch.device("cuda:0"), "127.0.0.1", 0)
