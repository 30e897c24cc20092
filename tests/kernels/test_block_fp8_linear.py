import pytest
import torch

from kimi_launch.kernels.dense.fp8_linear import InputBlocks
from tests.kernels.tensors import DEVICE, assert_matches, assert_unchanged, randn, strided

FP8 = torch.float8_e4m3fn


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "offset"),
    [(3, 70, 300, 0), (17, 9, 48, 96), (2, 5, 2100, 127), (130, 5, 70, 100)],
    ids=["from a block's start", "across an edge", "in parts", "many rows"],
)
def test_each_block_of_inputs_has_its_own_scale(kernels, dtype, rows, outputs, inputs, offset):
    x, add = strided(randn(rows, inputs, dtype=dtype)), randn(rows, outputs, dtype=dtype)
    values = randn(outputs, inputs, scale=100).clamp(-448, 448).to(FP8)
    block = (offset + torch.arange(inputs, device=DEVICE)) // 128
    scales = (0.1 + randn(outputs, int(block[-1]) + 2).abs()) / 100 / inputs**0.5
    scales[:, -1] = torch.nan  # for a block that only other ranks touch
    out = kernels.fp8_linear(x, values, scales, add, None, InputBlocks(128, offset))
    assert_matches(out, x.double() @ (values.double() * scales[:, block]).T + add, dtype)


def test_no_weight_is_rounded_to_bf16(kernels):
    """The two weights differ by less than BF16 can show."""
    values, scales = torch.ones(1, 2, device=DEVICE).to(FP8), torch.tensor([[1 + 2**-12, 1]], device=DEVICE)
    x = torch.tensor([[1, -1]], dtype=torch.bfloat16, device=DEVICE)
    assert_unchanged(kernels.fp8_linear(x, values, scales, None, None, InputBlocks(128, 127)), x.new_tensor([[2**-12]]))
