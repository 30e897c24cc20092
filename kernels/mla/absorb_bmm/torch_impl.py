"""This is the torch version of the product by head."""

import torch
from torch import Tensor

from kimi_launch.kernels.dense.linear import per_head_product


def head_product(x: Tensor, matrices: Tensor, gate: Tensor | None = None) -> Tensor:
    inputs = matrices.shape[1]
    keeps = x.shape[2] > inputs
    product = per_head_product(x[..., :inputs] if keeps else x, matrices)
    if gate is not None:
        product = gate.sigmoid().view(product.shape).mul_(product)
    return torch.cat([product, x[..., inputs:]], dim=2) if keeps else product
