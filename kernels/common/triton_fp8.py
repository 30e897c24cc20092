"""Kernels round to e4m3 with this function, which gives the same bytes on a GPU and in the interpreter."""

import torch
import triton
import triton.language as tl

from kimi_launch.kernels.common.triton_common import IS_INTERPRETED

E4M3_MAX = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


@triton.jit
def e4m3_bytes(x: tl.tensor) -> tl.tensor:
    """Rounds FP32 to e4m3: to the nearest even, saturating, and keeping NaN."""
    if IS_INTERPRETED:  # whose own cast does none of these
        size = tl.minimum(tl.abs(x), E4M3_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3)
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # at 2^14, FP32 has e4m3's smallest step
        code = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        rounded = (code | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)).to(tl.uint8)
    else:
        rounded = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    return rounded
