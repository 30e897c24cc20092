"""A rank's profile has the steps that were asked for, and its failure is only reported."""

import gzip
import json
import time

import pytest
import torch

from kimi_launch.workers.runner import step_profiler
from kimi_launch.workers.runner.step_profiler import StepProfiler
from kimi_launch.workers.spec.status import ProfileStatus

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def run(profiler, *plans):
    """Returns the status at the end. Each plan says whether it runs the model."""
    listening = True
    for runs_model in plans:
        listening = listening and profiler.before_step(runs_model=runs_model)
        if runs_model:
            torch.ones(2).cumsum(0)
    assert not listening
    deadline = time.monotonic() + 60
    while not profiler.status().ended:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert not torch.autograd._profiler_enabled()
    return profiler.status()


def steps_in(path):
    return [event["name"] for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]].count(
        "aten::cumsum"
    )


def test_it_stops_by_itself_and_empty_plans_do_not_count(tmp_path):
    status = run(StepProfiler(2, tmp_path / "trace", CPU), False, True, False, True, True, True)
    assert (status, steps_in(tmp_path / "trace")) == (ProfileStatus(ended=True, steps=2), 2)


@pytest.mark.parametrize("steps", [0, 1])
def test_it_stops_early_when_asked(tmp_path, steps):
    profiler = StepProfiler(5, tmp_path / "trace", CPU)
    assert profiler.before_step(runs_model=bool(steps))
    profiler.stop_soon()
    assert run(profiler, False) == ProfileStatus(ended=True, steps=steps)
    assert len(list(tmp_path.iterdir())) == steps


def test_a_failure_to_write_or_to_start_is_reported(tmp_path, monkeypatch):
    assert "No such file" in run(StepProfiler(1, tmp_path / "unseen/trace", CPU), True, True).failure

    def refuse(_):
        raise RuntimeError("CUPTI is taken")

    monkeypatch.setattr(step_profiler.profile, "start", refuse)
    assert run(StepProfiler(1, tmp_path / "trace", CPU), True).failure == "RuntimeError: CUPTI is taken"
