"""MXFP8 holds e4m3 values, with a power-of-two scale for each run of 32. This module rounds to it in torch.

A scale is the least that brings its run within e4m3's range, as in FlashInfer's `mxfp8_quantize`.
"""

import torch
from torch import Tensor

from kimi_launch.kernels.registry.support import MXFP4_GROUP

E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max


def round_to_mxfp8(x: Tensor) -> Tensor:
    """Returns in FP32 the values that MXFP8 holds for `x`, whose last axis is cut into runs."""
    runs = x.float().unflatten(-1, (-1, MXFP4_GROUP))
    peak = runs.abs().amax(dim=-1, keepdim=True)
    # E4M3_MAX is 1.75 * 2^8, and the sum carries into the exponent where the peak's significand is above 1.75.
    scale = (((peak.view(torch.int32) + 0x1FFFFF) >> 23) - 8).clamp_(min=0)
    inverse = ((254 - scale) << 23).view(torch.float32)
    values = (runs * inverse).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    rounded: Tensor = values.float().div_(inverse)
    return rounded.flatten(-2)
