"""The Numba version of the draw makes a token's noise only where that could let it win. Torch's applies the limits."""

import math

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.cpu.tape import on_host
from kimi_launch.kernels.common.jit.language import (
    Pointer,
    first_lanes,
    float_bits,
    given,
    leading_zeros,
    load,
    maximum,
    peak,
    row,
    subroutine,
    total,
)
from kimi_launch.kernels.common.jit.launch import Kernel, optional
from kimi_launch.kernels.common.jit.target import LANES
from kimi_launch.kernels.sampling import FAILED_ARGMAX, Noise, TopKTopP, torch_impl
from kimi_launch.kernels.sampling.noise import ROUNDS, STEP

_MOST_NOISE = 41 * math.log(2) + 0.01  # The least uniform is 2^-41.


def draw(scores: Tensor, first_id: int, noise: Noise | None = None, limits: TopKTopP | None = None) -> Tensor:
    if limits is not None:
        return on_host(torch_impl.draw, scores, first_id, noise, limits)
    (rows, width), (temperature, keys) = scores.shape, noise or (None, None)
    out = scores.new_empty(rows, dtype=torch.int64)
    _draw(rows, scores, optional(temperature, torch.float32), optional(keys, torch.int64), out, first_id, width)
    return out


@Kernel
def _draw(
    task: int, all_scores: Pointer, temperatures: Pointer, keys: Pointer, out: Pointer, first_id: int, width: int
) -> None:
    scores, temperature = row(all_scores, task), row(temperatures, task)[0] if given(temperatures) else 0.0
    best, winner = -math.inf, 0
    for first in range(0, width, LANES):
        some = first_lanes(load(scores + first, width - first), width - first, -math.inf)
        if math.isnan(total(maximum(some, 0.0) * 0.0)):  # as it is for +inf too
            out[task] = FAILED_ARGMAX
            return
        if peak(some) + temperature * _MOST_NOISE <= best:
            continue
        for column in range(first, min(first + LANES, width)):
            value = scores[column]
            if temperature:
                bits = _mixed(row(keys, task)[0] + (first_id + column + 1) * STEP)
                # The noise is at most minus the logarithm of the uniform.
                if value + temperature * (leading_zeros(bits) + 1.01) * math.log(2) <= best:
                    continue
                uniform = min(float(np.float32(_shift_right(bits, 24) + 0.5)) * 2.0**-40, 1 - 2.0**-24)
                value = np.float32(value - temperature * math.log(-math.log1p(-uniform)))
            if value > best:
                best, winner = value, column
    ordered = float_bits(best + 0.0)  # The rest is `packed_argmax`.
    out[task] = (ordered ^ (ordered >> 31 & 0x7FFFFFFF)) << 32 | (0xFFFFFFFF - first_id - winner)


@subroutine
def _shift_right(x: int, bits: int) -> int:
    return (x >> bits) & ((1 << (64 - bits)) - 1)


@subroutine
def _mixed(x: int) -> int:
    for bits, multiplier in ROUNDS:
        x = (x ^ _shift_right(x, bits)) * multiplier
    return x ^ _shift_right(x, 31)
