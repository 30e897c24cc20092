"""What counts as progress, and who is blamed when there is none."""

import logging
import os
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from triton.runtime.cache import get_cache_manager

from kimi_launch.orchestrator.controller import instance
from kimi_launch.orchestrator.controller.backoff import RestartBackoff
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


def staged(*statuses):
    """Three stages of two ranks."""
    return [WorkerHandle(index, None, stage=index // 2, status=status) for index, status in enumerate(statuses)]


@pytest.mark.parametrize("stuck", range(6))
def test_a_stage_that_only_waits_for_another_is_not_blamed(stuck):
    """The stages' counts of collectives differ, as their layers do."""
    entered = [50, 50, 7, 7, 20, 20]
    workers = staged(
        *(RankStatus(phase="decode", collectives=count, waiting=rank != stuck) for rank, count in enumerate(entered))
    )
    assert describe_stragglers(workers, workers) == f"rank {stuck} of stage {stuck // 2} is behind, in phase decode"


@pytest.mark.parametrize("last_stage_waits", [True, False])
def test_on_gpus_the_leader_says_which_stage_it_waits_for(last_stage_waits):
    waiting = RankStatus(phase="decode", waiting=True, gpu=GpuReading("NVIDIA B200", (10, 0), 2, 1))
    last = replace(waiting, waiting=last_stage_waits)
    workers = staged(replace(waiting, awaited_stage=1), waiting, waiting, waiting, last, last)
    finding = describe_stragglers(workers, workers)
    assert re.findall(r"rank \d of stage \d", finding) == ["rank 2 of stage 1", "rank 3 of stage 1"]
    assert "any rank's GPU" in finding


def test_restarts_are_forgotten_after_their_hour(monkeypatch):
    now, recent = [0], RollingCounter(3600)
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    for now[0] in (0, 3000, 3700):
        recent.add()
    assert (recent.count, recent.total) == (2, 3)


@pytest.mark.parametrize(
    ("silence_s", "since_profile_s", "stuck"),
    [(9, 999, False), (11, 999, True), (300, 0, False), (300, 9, False), (300, 11, True), (311, 0, True)],
)
def test_a_profile_may_hold_up_a_step_but_only_for_so_long(monkeypatch, silence_s, since_profile_s, stuck):
    watched = SimpleNamespace(link=SimpleNamespace(silence_s=lambda: silence_s))
    monkeypatch.setattr(instance, "loop_time", iter([0, since_profile_s]).__next__)
    instance.Instance.allow_pause(watched, 300)
    assert instance.Instance._is_stuck(watched, timeout_s=10) == stuck


@pytest.mark.parametrize(("lasted_s", "requests", "next_wait_s"), [(5, 0, 300), (5, 1, 0), (60, 0, 0)])
def test_restarts_back_off_until_the_ranks_have_been_of_use(lasted_s, requests, next_wait_s):
    backoff = RestartBackoff()
    assert [backoff.wait_after_fault(0, served=7) for _ in range(6)] == [0, 10, 30, 90, 270, 300]
    backoff.note_serving(1000, served=7)
    assert backoff.wait_after_fault(1000 + lasted_s, 7 + requests) == next_wait_s
    assert backoff.wait_after_fault(2000, 7 + requests) == (next_wait_s or 10)
