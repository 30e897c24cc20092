"""The routed dispatch gives the experts rows that hold no token: their ids are -1, and the rest may be anything."""

import pytest
import torch

from tests.kernels.moe.test_experts import SITU, mxfp4, route
from tests.kernels.tensors import randn


@pytest.mark.parametrize(("rows", "fp8_activations"), [(2, False), (24, False), (4, True)])
def test_an_empty_row_spoils_no_other(kernels, rows, fp8_activations):
    x, ids, weights = randn(rows, 256, dtype=torch.bfloat16), route(rows, 2, held=2, elsewhere=0), randn(rows, 2)
    matrices = mxfp4(2, 512, 256, x.dtype), mxfp4(2, 256, 256, x.dtype)
    ids[::2] = -1
    expected = kernels.experts(x, ids, weights, *matrices, SITU, fp8_activations=fp8_activations)
    x[::2] = weights[::2] = torch.nan
    result = kernels.experts(x, ids, weights, *matrices, SITU, fp8_activations=fp8_activations)
    assert expected[1::2].any()
    assert torch.equal(result[1::2], expected[1::2])
