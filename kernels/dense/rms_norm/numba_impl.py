"""This is the Numba version of RMSNorm."""

import math

from torch import Tensor

from kimi_launch.kernels.common.jit.language import Pointer, load, row, store, subroutine, sum_of_squares
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.common.jit.target import LANES


def row_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _row_norm(x.shape[0], x, weight, out, x.shape[1], float(eps))
    return out


@Kernel
def _row_norm(token: int, x: Pointer, weight: Pointer, out: Pointer, width: int, eps: float) -> None:
    normalise(row(x, token), weight, row(out, token), width, eps)


@subroutine
def inverse_rms(x: Pointer, width: int, eps: float) -> float:
    return 1.0 / math.sqrt(sum_of_squares(x, width) / width + eps)


@subroutine
def normalise(x: Pointer, weight: Pointer, out: Pointer, width: int, eps: float) -> None:
    scale = inverse_rms(x, width, eps)
    for at in range(0, width, LANES):
        store(out + at, load(x + at, width - at) * scale * load(weight + at, width - at), width - at)
