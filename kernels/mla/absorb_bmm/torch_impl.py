"""This is the torch version of the product by head."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.rotary import rotate
from kimi_launch.kernels.dense.linear import per_head_product


def head_product(x: Tensor, matrices: Tensor, gate: Tensor | None = None, rotations: Tensor | None = None) -> Tensor:
    inputs = matrices.shape[1]
    keeps = x.shape[2] > inputs
    product = per_head_product(x[..., :inputs] if keeps else x, matrices)
    if gate is not None:
        product = gate.sigmoid().view(product.shape).mul_(product)
    if not keeps:
        return product
    return torch.cat(
        [product, x[..., inputs:] if rotations is None else rotate(x[..., inputs:], rotations[:, None])], 2
    )
