"""These norms take few torch calls, since on a CPU each call costs more than a decode step's arithmetic."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor


def padded_length(x: Tensor, eps: float) -> Tensor:
    """Returns `sqrt(sum(x^2) + eps)` over the last dimension of FP32 `x`, and keeps that dimension."""
    length: Tensor = torch.linalg.vector_norm(x, 2, -1, True)
    return length.hypot_(_constant(eps**0.5, x.dtype)) if x.is_cpu else length.square_().add_(eps).sqrt_()


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Returns the RMSNorm of [rows, width], computed in FP32."""
    if not x.is_cpu or x.dim() != 2:
        return F.rms_norm(x, weight.shape, weight, eps)
    (rows, width), wide = x.shape, x.float()
    if rows == 1:
        row = wide.numpy()[0]
        scale = 1 / math.sqrt(float(row.dot(row)) / width + eps)
        return torch.addcmul(_constant(0.0, x.dtype), x, weight, value=scale)
    unit = wide / padded_length(wide, eps * width) if wide is x else wide.div_(padded_length(wide, eps * width))
    return unit.mul_(weight.float() * width**0.5).to(x.dtype)


@cache
def _constant(value: float, dtype: torch.dtype) -> Tensor:
    return torch.tensor(value, dtype=dtype, device="cpu")
