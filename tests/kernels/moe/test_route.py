import pytest
import torch

from kimi_launch.kernels.moe.topk import Cast, RoutingRule
from tests.kernels import reference
from tests.kernels.moe.test_experts import SITU, plain
from tests.kernels.tensors import assert_matches, randn, strided

FP32 = torch.float32


def naive_route(logits, bias, rule):
    """Each token's weight for every expert."""
    weights = torch.zeros_like(logits, dtype=torch.float64)
    for row, scores in zip(weights, logits.double().sigmoid(), strict=True):
        best = (scores + bias).argsort(descending=True)[: rule.top_k]
        row[best] = rule.scaling * scores[best] / (scores[best].sum() if rule.renormalize else 1)
    return weights


def spread(routing, experts):
    return routing.weights.new_zeros(len(routing.weights), experts).scatter_(
        1, routing.expert_ids.long(), routing.weights
    )


@pytest.mark.parametrize(
    ("tokens", "experts", "rule"),
    [(2, 896, RoutingRule(16, True, 1.0)), (37, 21, RoutingRule(3, False, 2.5)), (1, 6, RoutingRule(6, True, 0.5))],
)
def test_the_bias_chooses_and_the_sigmoid_weighs(kernels, tokens, experts, rule):
    logits, bias = randn(tokens, experts, scale=2.0), randn(experts, scale=0.3) - 2
    routing = kernels.route(logits.clone(), bias, rule)
    assert (routing.expert_ids.dtype, routing.weights.dtype, routing.order) == (torch.int32, FP32, None)
    assert_matches(spread(routing, experts), naive_route(logits, bias, rule), FP32)


@pytest.mark.parametrize("best", [range(8, 24), range(0, 896, 56), range(880, 896)], ids=["together", "apart", "last"])
def test_the_best_experts_are_found_in_any_groups_beside_a_cast(kernels, best):
    both, narrow = randn(1, 896 + 37, scale=0.1), randn(1, 37, dtype=torch.bfloat16)
    both[0, best] = 3.0  # and so they all tie
    logits, wide = both.split([896, 37], dim=1)
    routing = kernels.route(logits, torch.zeros_like(logits[0]), RoutingRule(16, True, 1.0), None, Cast(wide, narrow))
    assert sorted(routing.expert_ids[0].tolist()) == list(best)
    assert_matches(narrow, wide, torch.bfloat16)


def test_rows_that_are_not_finite_or_tied_still_name_distinct_experts(kernels):
    logits, rule = randn(6, 11), RoutingRule(4, True, 1.0)
    logits[1], logits[2, 2:], logits[3], logits[4] = torch.nan, torch.nan, torch.inf, -torch.inf
    bias = torch.zeros_like(logits[0])
    routing = kernels.route(logits.clone(), bias, rule, range(3, 9))
    assert all(len(set(ids) & set(range(11))) == 4 for ids in routing.expert_ids.tolist())
    assert_matches(spread(routing, 11)[[0, 5]], naive_route(logits[[0, 5]], bias, rule), FP32)
    assert routing.weights[1].isnan().all()  # so that the request fails, and does not answer nonsense
    assert (routing.weights[4] == 0).all()


@pytest.mark.triton
@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["triton", "triton-gpu-tiles"], indirect=True)
def test_the_sorted_pairs_are_those_of_the_experts_own_sort(kernels):
    from kimi_launch.kernels.moe.fused_moe.triton_sort import sort_pairs  # late: `kernels` sets up the interpreter

    for tokens, held in [(70, range(35, 40)), (3, range(40)), (1, range(7, 8))]:  # each finds the counter at zero
        ids, _, order = kernels.route(randn(tokens, 40), randn(40, scale=0.1), RoutingRule(3, True, 1.0), held)
        expected = sort_pairs(ids, len(held), held.start)
        here = ((ids >= held.start) & (ids < held.stop)).flatten()
        assert torch.equal(order.bounds, expected.bounds)
        assert torch.equal(order.token_of_row[: here.sum()], expected.token_of_row[: here.sum()])
        assert torch.equal(order.row_of_pair[here], expected.row_of_pair[here])


@pytest.mark.parametrize("sorted_cells", [0, 1024], ids=["sorted apart", "sorted at once"])
def test_the_experts_take_a_routing_and_fill_some_columns(kernels, sorted_cells, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.moe.topk.triton_impl.MAX_SORTED_CELLS", sorted_cells)
    x, logits, held = randn(7, 24), randn(7, 9), range(3, 6)
    x[2] = logits[2] = torch.nan
    ids, weights, order = kernels.route(logits, randn(9, scale=0.1), RoutingRule(4, True, 1.0), held)
    matrices, wider = (plain(3, 32, 24, FP32), plain(3, 24, 16, FP32)), randn(7, 40)
    before, out = wider.clone(), wider[:, :24]
    wide_ids = torch.cat([ids, ids.flip(0)], dim=1)

    result = kernels.experts(x, wide_ids[:, :4], strided(weights), *matrices, SITU, first=3, order=order, out=out)

    finite = [0, 1, 3, 4, 5, 6]
    assert result is out
    assert_matches(out[finite], reference.experts(x, ids - 3, weights, *matrices, SITU)[finite], FP32)
    assert torch.equal(wider[:, 24:], before[:, 24:])
