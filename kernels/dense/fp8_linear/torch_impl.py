"""This is the torch version of the FP8 product."""

from torch import Tensor

from kimi_launch.kernels.dense.fp8_linear import InputBlocks
from kimi_launch.kernels.dense.linear import linear

SLAB_VALUES = 2**21  # so many weights are widened at a time, so that no wide copy of the matrix is ever whole


def fp8_linear(
    x: Tensor,
    values: Tensor,
    scales: Tensor,
    add: Tensor | None = None,
    out: Tensor | None = None,
    blocks: InputBlocks | None = None,
) -> Tensor:
    outputs, inputs = values.shape
    out = x.new_empty(len(x), outputs) if out is None else out
    wide, step = x.float(), max(SLAB_VALUES // inputs, 1)
    for first in range(0, outputs, step):
        slab = slice(first, first + step)
        if blocks is None:
            product = linear(wide, values[slab].float()).mul_(scales[slab])
        else:
            by_input = scales[slab].repeat_interleave(blocks.size, dim=1)[:, blocks.offset : blocks.offset + inputs]
            product = linear(wide, values[slab].float().mul_(by_input))
        out[:, slab] = product if add is None else product.add_(add[:, slab])
    return out
