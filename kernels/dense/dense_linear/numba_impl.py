"""This is the Numba version of the dense product. Where the processor has AMX, torch's takes many rows of BF16."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.jit.target import has
from kimi_launch.kernels.common.numba_product import as_operands, product
from kimi_launch.kernels.dense.dense_linear import torch_impl

_AMX_ROWS = 64 if has("amx-bf16") else torch.inf  # more than any graph has


def dense_linear(
    x: Tensor, weight: Tensor, add: Tensor | None = None, out: Tensor | None = None, fp32: bool = False
) -> Tensor:
    if x.shape[0] > _AMX_ROWS and x.dtype == torch.bfloat16 and not fp32:
        return torch_impl.dense_linear(x, weight, add, out)
    if out is None:
        out = x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32 if fp32 else x.dtype)
    return product(as_operands(x), weight, out, add)
