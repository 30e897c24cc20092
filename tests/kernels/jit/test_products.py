"""The compiled products, at sizes on both sides of each tile, for this processor and for others."""

import os
import subprocess
import sys

import pytest
import torch

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from kimi_launch.kernels.suite import load_kernel
from tests.kernels.tensors import assert_matches

pytestmark = pytest.mark.numba

CPU, BF16 = torch.device("cpu"), torch.bfloat16
SHAPES = [(1, 1, 1), (2, 7, 33), (3, 66, 96), (24, 17, 31), (25, 65, 1025), (270, 130, 64), (5, 3, 0), (0, 4, 32)]


def among_nans(rows, width, dtype):
    """A read past a row's end would bring in a NaN, and a write there would remove one."""
    whole = torch.full((rows + 1, width + 40), torch.nan, dtype=dtype)
    return whole[:rows, :width].copy_(torch.randn(rows, width)), whole


def check_dense(rows, outputs, inputs, dtype):
    dense_linear = load_kernel("dense_linear", "numba", CPU)
    (x, _), (total, whole) = among_nans(rows, inputs, dtype), among_nans(rows, outputs, dtype)
    weight = torch.cat([torch.randn(outputs, inputs), torch.full((1, inputs), torch.nan)]).to(dtype)[:outputs]
    expected = x.double() @ weight.double().T
    with_addend, unrounded = expected + total, dense_linear(x, weight, fp32=True)
    assert (unrounded.dtype, unrounded.shape) == (torch.float32, expected.shape)
    assert dense_linear(x, weight, total, total) is total
    assert whole.isnan().sum() == whole.numel() - total.numel()
    if rows:
        assert_matches(unrounded, expected, torch.float32)
        assert_matches(total, with_addend, dtype)


def check_mxfp4(tokens):
    def packed(outputs, inputs):
        values = torch.randint(256, (3, outputs, inputs // 2), dtype=torch.uint8)
        return ExpertMatrices(values, torch.randint(119, 125, (3, outputs, inputs // 32), dtype=torch.uint8), "mxfp4")

    x, ids = torch.randn(tokens, 1056).to(BF16), torch.rand(tokens, 3).topk(2).indices.int()
    inputs = x, ids, torch.rand(tokens, 2), packed(192, 1056), packed(1056, 96), Activation((4.0, 25.0))
    assert_matches(*(load_kernel("experts", backend, CPU)(*inputs) for backend in ("numba", "torch")), BF16)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_dense_product_keeps_within_its_rows(shape, dtype):
    check_dense(*shape, dtype)


@pytest.mark.parametrize("tokens", [1, 9, 420])
def test_mxfp4_experts_are_read_packed(tokens):
    check_mxfp4(tokens)


def test_a_strided_last_axis_is_refused():
    with pytest.raises(ValueError, match="needs a contiguous last axis"):
        load_kernel("row_norm", "numba", CPU)(torch.ones(2, 8), torch.ones(16)[::2], 1e-5)


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="the other tests have had its code")
def test_on_a_processor_without_avx512():
    code = (
        "from tests.kernels.jit.test_products import *\n"
        "from kimi_launch.kernels.common.jit.target import LANES\n"
        "assert LANES == 8\n"
        "for shape in SHAPES: check_dense(*shape, BF16)\n"
        "check_mxfp4(2), check_mxfp4(60)"
    )
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], env=os.environ | avx2, check=True, timeout=300)
