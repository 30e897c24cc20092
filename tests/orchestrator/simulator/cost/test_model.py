"""How the cost model prices steps. The counts themselves are held by `test_counts.py`."""

import numpy as np
import pytest

from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.simulator.cost.pricing import Prices, network_work, overlapped
from kimi_launch.orchestrator.simulator.cost.profile import shipped_profile
from kimi_launch.orchestrator.simulator.cost.routing import busiest_load
from kimi_launch.orchestrator.simulator.cost.work import Collective, Work, on_aux_stream
from kimi_launch.workers.step import CacheOps, KVTransfer
from tests.support.step_costs import cost_model
from tests.support.workers.plans import agreed, plan_of


def dep_step(model, *busy):
    return agreed(model.rank.settings, [*busy, *(plan_of() for _ in range(16 - len(busy)))])


@pytest.mark.parametrize("recipe", ["tep16_b200", "tep16_dcp16_dspark_b200", "kimi_linear_48b"])
def test_a_step_costs_what_its_counts_do_and_its_parts_add_up(recipe):
    model = cost_model(recipe)
    plans = [plan_of([9000, 70], spans=[(500, 4000)], cache=CacheOps(copies=[(1, 2)]))]
    for _ in range(2):  # the second time from memory
        cost = model.step(plans)
        assert cost.device_s == pytest.approx(model.prices.of(model.step_counts(plans)).seconds)
        assert cost.device_s == pytest.approx(sum(cost.parts.values()))
    assert ("drafter" in cost.parts) == ("dspark" in recipe)
    assert cost.parts["cache copies"] > 0


def test_the_slowest_rank_sets_the_time_of_a_dep_step():
    model = cost_model("dep16_gb300")
    for slow, others in [(plan_of([100_000] * 2), plan_of([99] * 2)), (plan_of(spans=[(8192, 0)]), plan_of([99]))]:
        plans = dep_step(model, others, slow)
        each = [model.prices.of(model.step_counts(plans, replica)).seconds for replica in range(16)]
        assert model.step(plans).device_s == pytest.approx(each[1])
        assert each[1] == max(each) > 1.01 * each[0]


def test_rows_of_padding_wake_few_experts():
    model = cost_model("dep16_gb300")
    alone, full = dep_step(model, plan_of([99] * 4)), dep_step(model, *(plan_of([99] * 4) for _ in range(16)))
    assert model.step(alone).parts["routed experts"] < 0.5 * model.step(full).parts["routed experts"]


def test_a_short_prefill_waits_for_the_host_and_a_graph_does_not():
    model = cost_model("tep16_gb200")
    eager, in_pieces = (model.step([plan_of(spans=[(11, 8000)], eager=each)]) for each in (True, False))
    graph = model.step([plan_of([8000])])
    assert eager.launch_s > in_pieces.device_s > eager.device_s > in_pieces.launch_s
    assert graph.launch_s < 0.1 * graph.device_s


def test_a_plan_that_only_copies_runs_no_model():
    model = cost_model("tep16_gb200")
    assert model.step([plan_of(cache=CacheOps(copies=[(1, 2)]))]).parts.keys() == {"cache copies"}
    assert model.step([plan_of(cache=CacheOps(awaited=[1]))]).device_s == 0


def test_only_collectives_that_leave_an_nvlink_domain_pay_for_the_network():
    kinds = {}
    for recipe in ("tep16_b200", "tep16_gb200", "tep8_b300"):
        model = cost_model(recipe)
        kinds[recipe] = {each.kind for each in model.step_counts([plan_of([9])]) if isinstance(each, Collective)}
        at_least_s = 187 * model.profile["network.launch_s"]
        assert (model.step([plan_of([9])]).parts["collectives"] >= at_least_s) == (recipe == "tep16_b200")
    assert ["one_shot_all_reduce" in each for each in kinds.values()] == [False, True, True]
    torchs = cost_model("tep8_b300", "kernels.all_reduce=symmetric-memory").step_counts([plan_of([9])])
    assert {each.kind for each in torchs if isinstance(each, Collective)} == {"symmetric_all_reduce", "all_gather"}
    assert network_work(Collective("all_gather", 8, 800), domain=8) is None
    assert network_work(Collective("all_gather", 8, 800, stride=2), domain=8).bytes == 700 / 4
    assert network_work(Collective("all_to_all", 16, 1600), domain=8).bytes == 800


def test_the_auxiliary_streams_collectives_are_free_only_beneath_the_experts():
    prices, gather = Prices(shipped_profile("gb300"), 72), Collective("all_gather", 16, 1e8)
    alone = prices.seconds(gather)
    for experts_bytes in (1e8, 1e11):
        experts = Work("experts", "experts", 3, experts_bytes)
        parts = overlapped(prices.of([gather, *on_aux_stream([gather]), experts]).parts)
        assert sum(parts.values()) == pytest.approx(alone + max(alone, prices.seconds(experts)))


def test_a_transfer_takes_about_its_share_of_the_bytes_over_the_host_link():
    model = cost_model("tep16_b200")
    pages = list(range(2000))
    least_s = 2000 * 24 * 64 * 576 * 2 / 16 / model.profile["host_link.bytes_per_s"]
    assert least_s < model.transfer_s(KVTransfer(1, False, pages, [], (), ())) < 1.1 * least_s


@pytest.mark.parametrize("gpu", GPUS)
def test_no_decode_step_beats_the_time_to_read_its_weights(gpu):
    model = cost_model("tep16_b200", f"cluster.gpu={gpu}")
    assert model.step([plan_of([8000])]).device_s > 19.6e9 / (GPUS[gpu].bandwidth_tb_s * 1e12)


@pytest.mark.parametrize(("groups", "tokens"), [(16, 1), (16, 8), (16, 256), (4, 3), (32, 64), (1, 20)])
def test_the_busiest_ranks_load_is_that_of_random_routing(groups, tokens):
    moe, rng, drawn = cost_model("tep16_b200").rank.model.moe, np.random.default_rng(0), []
    for _ in range(60):
        ids = rng.random((tokens, moe.num_experts)).argsort(axis=1)[:, : moe.num_experts_per_token]
        here = [ids % groups == group for group in range(groups)]
        drawn.append(np.max([(len(set(ids[own])), own.sum(), own.any(axis=1).sum()) for own in here], axis=0))
    assert busiest_load(moe, groups, tokens, tokens) == pytest.approx(tuple(np.mean(drawn, axis=0)), rel=0.1)
