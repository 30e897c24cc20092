"""What counts as progress, and who is blamed when there is none."""

import logging
import os

import pytest
from triton.runtime.cache import get_cache_manager

from kimi_launch.orchestrator.controller.group.worker_handle import WorkerHandle, describe_stragglers
from kimi_launch.orchestrator.controller.rolling_counter import RollingCounter
from kimi_launch.orchestrator.node.activity import Activity
from kimi_launch.workers.spec.status import GpuReading, RankStatus


def test_a_compilation_or_a_logged_line_is_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    os.utime(tmp_path, (0, 0))
    activity = Activity()

    def advance():
        return WorkerHandle(0, None, status=RankStatus(phase="checking"), signs=activity.signs()).startup_progress

    first = advance()
    assert advance() == first
    get_cache_manager("ab" * 32)  # as a compilation begins
    second = advance()
    activity.handle(logging.makeLogRecord({}))
    assert len({first, second, advance()}) == 3


@pytest.mark.parametrize(
    ("progress", "finding"),
    [
        ([(9, True), (8, True), (9, True)], "rank 1 is behind, in phase decode"),
        ([(9, True), (9, True), (9, False)], "rank 2 is behind, in phase decode"),
        ([(9, False)] * 2, "rank 0 is in phase decode; rank 1 is in phase decode"),
    ],
)
def test_those_who_only_wait_are_not_blamed(progress, finding):
    statuses = [RankStatus(phase="decode", collectives=entered, waiting=waiting) for entered, waiting in progress]
    workers = [WorkerHandle(index, None, status=status) for index, status in enumerate(statuses)]
    assert describe_stragglers(workers, workers) == finding


@pytest.mark.parametrize(("phase", "doubted"), [("decode", True), ("loading", False)])
def test_a_leader_that_waits_for_its_gpu_is_not_blamed_alone(phase, doubted):
    gpu = GpuReading("NVIDIA B200", (10, 0), 2, 1)
    leader = WorkerHandle(0, None, status=RankStatus(phase=phase, collectives=8, gpu=gpu))
    follower = WorkerHandle(1, None, status=RankStatus(phase="idle", collectives=9, waiting=True, gpu=gpu))
    finding = describe_stragglers([leader, follower], [leader, follower])
    assert finding.startswith(f"rank 0 is behind, in phase {phase}")
    assert ("any rank's GPU" in finding) == doubted


def test_restarts_are_forgotten_after_their_hour(monkeypatch):
    now, recent = [0], RollingCounter(3600)
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    for now[0] in (0, 3000, 3700):
        recent.add()
    assert (recent.count, recent.total) == (2, 3)
