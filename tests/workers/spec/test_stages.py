from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights, rank_weights_bytes, stage_weights
from kimi_launch.workers.spec.weights.partition import balanced_partition
from tests.support.golden import K3_SHAPES
from tests.support.workers.engines import settings_for

DRAFTER = read_drafter_config(K3_SHAPES.with_name("kimi-k3-dspark-shapes"))


def k3(*partition, **changes):
    layout = ParallelConfig(8, 8, pp_size=len(partition))
    return settings_for(K3_SHAPES, parallel_config=layout, pp_partition=partition, dtype="bfloat16", **changes)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("TEP16", ParallelConfig(16, 16)),
        ("DEP16", ParallelConfig(16, 16, dp_size=16)),
        ("DP4xTP4", ParallelConfig(16, 16, dp_size=4)),
        ("TEP8xPP2", ParallelConfig(8, 8, pp_size=2)),
        ("DP2xTP2xPP2", ParallelConfig(4, 4, dp_size=2, pp_size=2)),
        ("PP3", ParallelConfig(1, 1, pp_size=3)),
    ],
)
def test_names(name, layout):
    assert layout.name == name


def test_a_ranks_groups():
    layout = ParallelConfig(8, 4, dp_size=2, dcp_size=2, pp_size=2)
    axes = "pp", "tp", "dp", "attn_tp", "dcp", "kv_replica"
    found = [list(layout.group_of(13, axis)) for axis in axes]
    assert found == [[5, 13], list(range(8, 16)), [9, 13], [12, 13, 14, 15], [12, 13], [13, 15]]
    assert (layout.coordinates(13), layout.experts_of(13, 8), list(layout.leaders)) == ((1, 1, 1), range(4, 6), [0, 4])


def test_the_stages_hold_each_weight_and_cache_layer_once():
    whole, stages = k3(93), k3(1, 46, 45, 1).for_each_stage()
    held = [weight.name for each in stages for weight in stage_weights(each.stage)]
    assert sorted(held) == sorted(weight.name for weight in checkpoint_weights(whole.model))
    for kind in ("mamba", "mla_attention"):
        assert sum(unit_bytes(each, kind) for each in stages) == unit_bytes(whole, kind)
    assert (unit_bytes(stages[0], "mla_attention"), unit_bytes(stages[-1], "mamba")) == (0, 0)


@pytest.mark.parametrize(("boundary", "vectors"), [(1, 2), (12, 2), (13, 3), (47, 5), (92, 9)])
def test_the_running_sum_and_the_block_residuals_cross_a_boundary(boundary, vectors):
    first, last = (each.stage for each in k3(boundary, 93 - boundary).for_each_stage())
    assert (first.num_vectors_sent, last.num_vectors_received) == (vectors, vectors)


def test_a_tap_that_ends_a_stage_is_taken_by_the_next():
    stages = [each.stage for each in k3(3, 45, 45, drafter=DRAFTER).for_each_stage()]
    assert [stage.taps for stage in stages] == [(), (2, 23), (47, 71, 89)]
    assert [stage.receives_taps for stage in stages] == [False, False, True]


@pytest.mark.parametrize("num_stages", [2, 3, 4, 9])
def test_no_partition_has_a_lighter_fullest_stage_than_the_default(num_stages):
    settings = settings_for(parallel_config=ParallelConfig(2, 2, pp_size=num_stages))

    def fullest(partition):
        stages = replace(settings, pp_partition=partition).for_each_stage()
        return max(rank_weights_bytes(each.model, each.parallel_config, "float32", stage=each.stage) for each in stages)

    every = [
        tuple(stop - start for start, stop in pairwise((0, *ends, 9)))
        for ends in combinations(range(1, 9), num_stages - 1)
    ]
    assert balanced_partition(settings) in every
    assert fullest(balanced_partition(settings)) == min(map(fullest, every))


def test_k3_is_cut_where_the_other_engines_cut_it():
    assert balanced_partition(k3(1, 92)) == (47, 46)


@pytest.mark.parametrize("most", [None, 5, 40, 100])
@pytest.mark.parametrize("rows", [(64, 64), (1, 63), (2, 1)])
def test_the_pieces_of_a_dispatch_add_up_and_none_is_empty_or_too_large(rows, most):
    settings = settings_for(parallel_config=ParallelConfig(4, 4, dp_size=2), max_num_tokens=64, moe_max_num_tokens=most)
    pieces = settings.dispatch_pieces(rows)
    assert [sum(sizes) for sizes in zip(*pieces, strict=True)] == [-(-each // 2) for each in rows for _ in range(2)]
    assert all(0 < sum(sizes) <= (most or 128) for sizes in pieces)
    assert most or len(pieces) == 1
