"""The counts of benchmarks/counts.py, which time nothing, stay within their targets."""

import pytest

from benchmarks.counts import TARGETS, cross_node_collectives

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", TARGETS)
def test_a_count_meets_its_target(name):
    assert 0 < TARGETS[name].count() <= TARGETS[name].at_most


def test_every_all_reduce_of_tep16_crosses_between_two_nodes():
    all_reduces, sampling, plan = 1 + 2 * 93, 1, 1
    assert cross_node_collectives("tep16_b200") == all_reduces + sampling + plan
