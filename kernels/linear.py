"""Dense products, by the library routine that is quickest for the device, dtype and row count."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Without BF16 instructions torch multiplies one row at a time, eight times slower than in FP32.
_CPU_HAS_BF16: bool = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
_WIDENED_FROM_ROWS = 3
_WIDENED_VALUES = 2**21  # of a weight at a time, so that the copy is used while it is in the cache
# With up to this many rows, BLAS is quicker with the weight on the left, which it then does not repack.
_FEW_ROWS = 32


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """[rows, in] times the transpose of [out, in]; the result is contiguous."""
    rows = x.shape[0]
    if rows == 1 or not x.is_cpu:
        return F.linear(x, weight)
    if x.dtype == torch.float32:
        return torch.mm(weight, x.T).T.contiguous() if rows <= _FEW_ROWS else F.linear(x, weight)
    if _CPU_HAS_BF16 or rows < _WIDENED_FROM_ROWS:
        return F.linear(x, weight)
    return linear_fp32(x, weight).to(x.dtype)


def linear_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """The same product, not rounded to the inputs' dtype."""
    if x.dtype == torch.float32:
        return linear(x, weight)
    if not x.is_cpu:
        return torch.mm(x, weight.T, out_dtype=torch.float32)
    x = x.float()
    if weight.numel() <= _WIDENED_VALUES:
        return linear(x, weight.float())
    slabs = weight.chunk(-(-weight.numel() // _WIDENED_VALUES))
    return torch.cat([linear(x, slab.float()) for slab in slabs], dim=1)
