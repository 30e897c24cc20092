"""No count of benchmarks/counts.py passes its target. Nothing is timed."""

import json

import pytest

from tests.kernels.compiler.test_compile import python

pytestmark = [pytest.mark.slow, pytest.mark.triton]


def test_no_count_gets_worse():
    """In a process of its own, since the interpreter takes other tiles and compiles nothing."""
    from benchmarks.counts import TARGETS

    done = python("-m", "benchmarks.counts", "--json")
    assert done.returncode == 0, done.stderr
    counts, limits = json.loads(done.stdout), {name: target.at_most for name, target in TARGETS.items()}
    assert counts.keys() == limits.keys()
    assert {name: count for name, count in counts.items() if count > limits[name]} == {}
    assert [name for name, count in counts.items() if count <= 0] == ["draft_step_host_waits"]


def test_every_all_reduce_of_tep16_crosses_between_two_nodes():
    from benchmarks.counts import cross_node_collectives

    all_reduces, sampling, plan = 1 + 2 * 93, 1, 1
    assert cross_node_collectives("tep16_b200") == all_reduces + sampling + plan
