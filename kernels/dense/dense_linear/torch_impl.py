"""This is the torch version of the dense product."""

import torch
from torch import Tensor

from kimi_launch.kernels.dense.linear import linear, linear_fp32


def dense_linear(
    x: Tensor, weight: Tensor, add: Tensor | None = None, out: Tensor | None = None, fp32: bool = False
) -> Tensor:
    product = (linear_fp32 if fp32 else linear)(x, weight)
    if add is not None:
        return torch.add(product, add, out=product if out is None else out)
    return product if out is None else out.copy_(product)
