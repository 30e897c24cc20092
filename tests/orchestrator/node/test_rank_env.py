import os
import resource

import pytest

from kimi_launch.orchestrator.cluster.placement import LocalPlacement
from kimi_launch.orchestrator.node import rank_env


@pytest.fixture
def bind(tmp_path, monkeypatch):
    """Binds beside a GPU whose NUMA node has the given cores, in a job that has cores 0 to 7. Returns the threads'."""
    tool, device, bound = tmp_path / "nvidia-smi", tmp_path / "0008:1b:00.0", {}
    tool.write_text('#!/bin/sh\n[ "$1" = --id=3 ] && echo 00000008:1B:00.0\n')
    tool.chmod(0o755)
    device.mkdir()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(os, "sched_setaffinity", bound.__setitem__)

    def bind(gpu, cores, neighbours=1):
        (device / "local_cpulist").write_text(cores + "\n")
        rank_env.bind_near(LocalPlacement(0, neighbours, (gpu,)), tmp_path)
        return bound

    return bind


def test_a_rank_is_bound_to_those_of_its_gpus_cores_that_the_job_has(bind):
    assert bind("3", "2-3,5,64-127")[os.getpid()] == {2, 3, 5}


@pytest.mark.parametrize(("gpu", "cores"), [("3", "64-127"), ("3", ""), ("4", "0-7")])
def test_a_rank_with_no_cores_near_its_gpu_stays_free(bind, gpu, cores):
    assert not bind(gpu, cores)


def test_a_nodes_ranks_are_not_crowded_onto_a_few_cores(bind):
    assert not bind("3", "6-63", neighbours=4)
    assert bind("3", "0-63", neighbours=4)


def test_a_rank_may_lock_as_much_memory_as_its_node_allows():
    limits = _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    try:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, hard))
        rank_env.allow_locked_memory()
        assert resource.getrlimit(resource.RLIMIT_MEMLOCK) == (hard, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
