"""Dense products (GEMMs) go to the library routine that is quickest for the device, dtype and row count."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.common.cpu import panels

# Without BF16 instructions torch multiplies one row at a time, eight times slower than in FP32.
_WIDENED_FROM_ROWS = 3
_WIDENED_VALUES = 2**21  # of a weight at a time, so that the copy is used while it is in the cache
# With up to this many rows, BLAS is quicker with the weight on the left, which it then does not repack.
_FEW_ROWS = 64
_CACHED_VALUES = 2**18  # A weight of up to so many is repacked in less time than two more calls would take.
_SHARED_VALUES = 2**16  # of a weight, from which threads save more than they cost


class Dense:
    """This object multiplies by an [out, in] weight. That must be loaded: a CPU may turn it into `panels`, in place."""

    def __init__(self, weight: Tensor, *, keep_plain: bool = False) -> None:
        if weight.dim() == 2 and not keep_plain and (width := panels.panel_width(weight)):
            panels.into_panels(weight, width)
        self._weight = weight
        self._in_panels = weight.dim() == 3
        self.matrix = None if self._in_panels else weight

    def __call__(self, x: Tensor, add: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Returns the product plus `add`. It is one launch on a GPU, unless there is an `add` that is not `out`."""
        if not x.is_cpu:
            return torch.mm(x, self._weight.T, out=out) if add is None else torch.addmm(add, x, self._weight.T, out=out)
        product = panels.product(x, self._weight) if self._in_panels else linear(x, self._weight)
        if add is not None:
            return torch.add(product, add, out=product if out is None else out)
        return product if out is None else out.copy_(product)

    def part(self, x: Tensor, outputs: slice) -> Tensor:
        """Returns those columns of the product. Their rows may be strided."""
        if not self._in_panels:
            return linear(x, self._weight[outputs])
        count, _, width = self._weight.shape
        start, stop, _ = outputs.indices(count * width)
        first = start // width
        return panels.product(x, self._weight[first : -(-stop // width)]).narrow(1, start - first * width, stop - start)

    def fp32(self, x: Tensor) -> Tensor:
        return panels.product_fp32(x, self._weight) if self._in_panels else linear_fp32(x, self._weight)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Returns [rows, in] times the transpose of [out, in], as a contiguous tensor."""
    rows = x.shape[0]
    if x.is_cpu and x.dtype == torch.float32 and (rows == 1 or (rows <= _FEW_ROWS and weight.numel() > _CACHED_VALUES)):
        return _one_row(x, weight) if rows == 1 else torch.mm(weight, x.T).T.contiguous()
    if rows >= _WIDENED_FROM_ROWS and _lacks_instructions(x):
        return linear_fp32(x, weight).to(x.dtype)
    return F.linear(x, weight)


def per_head_product(x: Tensor, matrices: Tensor) -> Tensor:
    """Returns [rows, heads, in] times each head's [in, out], as a strided [rows, heads, out]."""
    if _lacks_instructions(x):
        return per_head_product(x.float(), matrices.float()).to(x.dtype)
    if x.is_cpu and x.dtype == torch.bfloat16 and matrices.stride(1) == 1:  # else the library would transpose them
        return torch.bmm(matrices.mT, x.permute(1, 2, 0)).permute(2, 0, 1)
    return torch.bmm(x.transpose(0, 1), matrices).transpose(0, 1)


def linear_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """Returns the product of `linear`, not rounded to the inputs' dtype."""
    if x.dtype == torch.float32:
        return linear(x, weight)
    if not x.is_cpu:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    x = x.float()
    if weight.numel() <= _WIDENED_VALUES:
        return linear(x, weight.float())
    slabs = weight.chunk(-(-weight.numel() // _WIDENED_VALUES))
    return torch.cat([linear(x, slab.float()) for slab in slabs], dim=1)


def _lacks_instructions(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and x.is_cpu and not panels.CPU_HAS_BF16


def _one_row(x: Tensor, weight: Tensor) -> Tensor:
    """BLAS may leave a matrix-vector product to one thread, which cannot saturate memory; it shares out a batch."""
    outputs, inputs = weight.shape
    slabs = math.gcd(outputs, torch.get_num_threads())
    if slabs == 1 or outputs * inputs < _SHARED_VALUES:
        return F.linear(x, weight)
    return torch.bmm(weight.view(slabs, -1, inputs), x.T.expand(slabs, inputs, 1)).view(1, outputs)
