"""The torch versions' short cuts for a CPU, which start only at sizes that the miniatures do not reach."""

import pytest
import torch

from kimi_launch.kernels.common.cpu import panels
from kimi_launch.kernels.dense.linear import Dense
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from kimi_launch.kernels.moe.fused_moe.cpu_panels import arrange_in_panels
from kimi_launch.kernels.moe.fused_moe.torch_impl import experts
from tests.kernels import reference
from tests.kernels.moe.test_experts import SITU, plain, route
from tests.kernels.tensors import DEVICE, assert_matches, randn, strided

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="only a CPU takes these paths")
BF16 = torch.bfloat16


@pytest.fixture(autouse=True, params=[True, False], ids=["bf16-instructions", "widened"])
def _panels_on_any_cpu(request, monkeypatch):
    monkeypatch.setattr(panels, "CPU_HAS_BF16", request.param)
    monkeypatch.setattr(panels, "_CPU_SUITS", True)


@pytest.mark.parametrize("rows", [0, 1, 3, 16, 200])
@pytest.mark.parametrize(("outputs", "inputs"), [(384, 176), (67 * 5, 201)])
def test_a_matrix_in_panels_gives_the_same_products(rows, outputs, inputs):
    weight, x, add = (randn(*shape, dtype=BF16) for shape in ((outputs, inputs), (rows, inputs), (rows, outputs)))
    expected = x.double() @ weight.double().T
    dense = Dense(weight)
    assert weight.dim() == 3
    if not rows:
        assert dense(x).shape == dense.fp32(x).shape == expected.shape
        return
    assert_matches(dense(strided(x)), expected, BF16)
    assert_matches(dense.fp32(strided(x)), expected, torch.float32)
    expected, out = expected + add, strided(add)
    assert dense(x, add=out, out=out) is out
    assert_matches(out, expected, BF16)


def test_a_second_holder_of_a_matrix_does_not_reorder_it_again():
    weight, x = randn(384, 176, dtype=BF16), randn(2, 176, dtype=BF16)
    expected = x.double() @ weight.double().T
    for dense in (Dense(weight), Dense(weight)):
        assert_matches(dense(x), expected, BF16)


@pytest.mark.parametrize(("tokens", "elsewhere"), [(1, 0), (1, 2), (5, 1), (14, 0), (14, 1), (300, 1)])
def test_experts_in_panels_give_the_same_sums(tokens, elsewhere):
    matrices = plain(5, 2 * 256, 256, BF16), plain(5, 256, 256, BF16)
    expert_ids = route(tokens, 3, held=5, elsewhere=elsewhere)
    x, weights = strided(randn(tokens, 256, dtype=BF16)), randn(tokens, 3).sigmoid()
    expected = reference.experts(x, expert_ids, weights, *matrices, SITU)
    arrange_in_panels(*matrices)
    assert [each.values.dim() for each in matrices] == [4, 4]
    assert_matches(experts(x, expert_ids + 10, weights, *matrices, SITU, first=10), expected, BF16)


@pytest.mark.parametrize(("avx512", "instructions", "expected"), [(1, 1, True), (1, 0, False), (0, 0, True)])
def test_emulated_bf16_does_not_count_as_instructions(monkeypatch, avx512, instructions, expected):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True, raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_supported", lambda: avx512)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    assert panels.has_bf16_instructions() is expected


def test_packed_experts_stay_as_they_are():
    packed = ExpertMatrices(
        torch.zeros(2, 512, 256, dtype=torch.uint8), torch.zeros(2, 512, 16, dtype=torch.uint8), "mxfp4"
    )
    arrange_in_panels(packed, packed)
    assert packed.values.shape == (2, 512, 256)
