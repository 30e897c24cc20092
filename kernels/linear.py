"""Dense products, by the library routine that is quickest for the device, dtype and row count."""

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """[rows, in] times the transpose of [out, in]."""
    return F.linear(x, weight)


def linear_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """The same product with no rounding to the inputs' dtype."""
    if x.is_cuda and x.dtype != torch.float32:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    return linear(x.float(), weight.float())
