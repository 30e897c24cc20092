import pytest
import torch

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from tests.kernels import reference
from tests.kernels.tensors import DEVICE, assert_matches, ints, randn, strided

SILU, SITU = Activation(), Activation(soft_caps=(4.0, 25.0))


def plain(experts, outputs, inputs, dtype):
    return ExpertMatrices(randn(experts, outputs, inputs, dtype=dtype, scale=3 * inputs**-0.5))


def mxfp4(experts, outputs, inputs, dtype):
    values = torch.randint(256, (experts, outputs, inputs // 2), dtype=torch.uint8)
    scales = torch.randint(121, 126, (experts, outputs, inputs // 32), dtype=torch.uint8)
    return ExpertMatrices(values.to(DEVICE), scales.to(DEVICE))


def route(tokens, chosen, held, elsewhere):
    """Distinct choices, among this rank's experts and `elsewhere` more on each side of them."""
    return ints(torch.rand(tokens, held + 2 * elsewhere).topk(chosen).indices - elsewhere)


def check(kernels, dtype, expert_ids, held, hidden=32, width=32, make=plain, activation=SITU, **options):
    x = strided(randn(len(expert_ids), hidden, dtype=dtype))
    weights = randn(*expert_ids.shape).sigmoid()
    matrices = make(held, 2 * width, hidden, dtype), make(held, hidden, width, dtype)
    arguments = (x, expert_ids, weights, *matrices, activation)
    out = kernels.experts(*arguments, **options)
    assert out.dtype == dtype
    assert_matches(out, reference.experts(*arguments), dtype)


@pytest.mark.parametrize(
    ("make", "hidden", "width", "activation"),
    [
        (plain, 72, 23, SILU),
        (plain, 150, 70, SITU),
        (mxfp4, 160, 96, SITU),
        (mxfp4, 32, 32, SILU),
        (mxfp4, 512, 256, SITU),
    ],
)
def test_any_width(kernels, dtype, make, hidden, width, activation):
    check(kernels, dtype, route(21, 3, held=3, elsewhere=2), 3, hidden, width, make, activation)


@pytest.mark.parametrize(("tokens", "held"), [(1, 5), (9, 16), (9, 56)])
def test_few_rows_for_each_expert(kernels, tokens, held):
    check(kernels, torch.float32, route(tokens, 4, held, elsewhere=1), held, make=mxfp4)


def test_one_expert_takes_every_token(kernels, dtype):
    check(kernels, dtype, ints([[7, 1, -3, 9]] * 300), held=3)


def test_tiles_for_little_shared_memory(kernels, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.common.triton_common.shared_bytes", lambda _: 99 * 1024)
    check(kernels, torch.bfloat16, route(40, 2, held=2, elsewhere=1), held=2, hidden=150, width=70)


def test_no_token_chooses_this_rank(kernels):
    check(kernels, torch.float32, ints([[-1, 3], [4, -20]]), held=3)


@pytest.mark.parametrize(("make", "hidden", "width", "elsewhere"), [(plain, 150, 70, 0), (mxfp4, 32, 96, 1)])
def test_more_rows_than_the_workspace_holds(kernels, dtype, make, hidden, width, elsewhere, monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.registry.support.MIN_EXPERT_ROWS", 130)
    monkeypatch.setattr("kimi_launch.kernels.moe.fused_moe.triton_gemm.MAX_PROGRAMS", 2)
    check(kernels, dtype, route(200, 3, 4, elsewhere), 4, hidden, width, make, num_experts=400)
