"""This is the torch version of the sliced product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kimi_launch.kernels.dense.linear import linear_fp32
from kimi_launch.kernels.dense.rms_norm.torch_impl import row_norm
from kimi_launch.kernels.dense.sliced_linear import InputNorm, Matrix


def sliced_linear(
    x: Tensor,
    matrices: Sequence[Matrix],
    inputs: range,
    out: Tensor,
    norm: InputNorm | None = None,
    add: Tensor | None = None,
) -> Tensor:
    columns = slice(inputs.start, inputs.stop)
    x = (row_norm(x, *norm) if norm else x)[:, columns]
    products = []
    for values, scales in matrices:
        product = linear_fp32(x, values[:, columns].to(x.dtype))
        products.append(product if scales is None else product.mul_(scales))
    total = torch.cat(products, dim=1)
    return out.copy_(total if add is None else total.add_(add))
