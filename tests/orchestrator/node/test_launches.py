"""What a real launch says about its nodes and kernels."""

import os
import re
import shlex
from importlib import metadata

import pytest

from kimi_launch.workers.spec.status import KernelFallback
from tests.support.deployments.networks import two_machines
from tests.support.deployments.packages import write_metadata
from tests.support.deployments.server import launched, served

pytestmark = pytest.mark.ray

FALLBACKS = [
    {"operator": name, "failed": "this", "replacement": "that", "reason": "a long reason " * 30, "cost": "It is slow."}
    for name in ("route", "cuda_graphs")
]
# On a rank's path. A CPU has nothing to fall back from, so the rank's status is given one fallback in each stage.
FALLING_RANK = f"""
import sys
from dataclasses import replace

if any("default_worker" in word for word in sys.orig_argv):
    from kimi_launch.workers.worker import Worker
    from kimi_launch.workers.spec.status import KernelFallback

    def falling(stage, fields):
        def run(rank):
            stage(rank)
            rank._fallbacks.taken.append(KernelFallback(**fields))
            fallbacks = tuple(rank._fallbacks.taken)
            rank._status = replace(rank._status, kernel_fallbacks=fallbacks, self_check="remembered")
        return run

    Worker.load, Worker.allocate = map(falling, (Worker.load, Worker.allocate), {FALLBACKS})
"""


def test_a_launch_warns_of_an_unusable_cache_and_of_each_fallback_once(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FALLING_RANK)
    (file := tmp_path / "file").touch()
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    settings = "tensor_parallel_size=1", f"kernels.cache_dir={file}", f"cluster.env={{PYTHONPATH: '{path}'}}"
    with served("mini", *settings) as server:
        status, said = server.status(), server.stderr
    assert (status["kernel_fallbacks"], status["self_check"]) == (FALLBACKS, "remembered")
    assert [said.count(f"warning: {KernelFallback(**fields)}\n") for fields in FALLBACKS] == [1, 1]
    assert "the self-check was remembered" in said
    assert re.search(rf"warning: on .*\(127.0.0.1\), the kernel cache cannot be kept in {file}: Not a dir", said)


def test_nodes_with_different_stacks_are_refused_before_the_ranks_connect(tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    write_metadata(tmp_path, "triton", "3.6.99")
    other_stack = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    with two_machines() as (first, second), launched("mini", "--set", "cluster.nodes=2", wrapper=first.wrapper) as head:
        line = shlex.split(head.wait_for(r"kimi-launch (join .*)\n")[1])
        with launched(*line, env=other_stack, wrapper=second.wrapper):
            assert head.finish() == 1
        (difference,) = re.findall(r"stacks differ:\n +(.*)\n +give every node", head.stderr)
        assert re.search(rf"{re.escape(metadata.version('triton'))} on \S+ \({first.address}\)", difference)
        assert re.search(rf"3\.6\.99 on \S+ \({second.address}\)", difference)
        assert "connecting" not in head.stderr
