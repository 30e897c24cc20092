"""KDA's Numba kernels share these subroutines, which take one head through one token.

A prefill too goes token by token: with a head's state in the L1 cache, that takes less arithmetic than chunks do.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from kimi_launch.kernels.common.jit.language import (
    WIDE,
    Pointer,
    copy,
    exp,
    full,
    full_wide,
    load,
    load_wide,
    row,
    sigmoid,
    softplus,
    store,
    subroutine,
    sum_of_squares,
    total,
)
from kimi_launch.kernels.common.jit.target import LANES
from kimi_launch.kernels.common.spans import KDA_CHUNK, KdaSpans, PaddedSpans
from kimi_launch.kernels.kda.types import QK_NORM_EPS, KdaWeights

# A token's *step* is FP32 scratch with these rows. It starts with the first four, and `prepare` rewrites them.
QUERY = 0  # then of unit length, and decayed
KEY = 1  # then of unit length
VALUE = 2  # and after `advance`, what was written
LOG_DECAY = 3  # at first the decay's projection
DECAY, DECAYED_KEY, READOUT, NUMBERS = 4, 5, 6, 7
STEP_ROWS = 8
_BETA, _OVERLAP = 0, 1  # among the NUMBERS: the write's strength, and the product of the query and the key


def gate_arguments(weights: KdaWeights) -> tuple[Tensor, Tensor, float]:
    """Returns what `prepare` takes of the weights. A lower bound of NaN stands for none."""
    bound = math.nan if weights.gate_lower_bound is None else float(weights.gate_lower_bound)
    return weights.dt_bias, weights.rates, bound


@lru_cache(maxsize=1)
def span_tables(spans: KdaSpans) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the three tables of `PaddedSpans`. No chunk is longer than `KDA_CHUNK`."""
    if isinstance(spans, PaddedSpans):
        return spans.table, spans.chunks, spans.bounds
    shape = len(spans.lengths), sum(map(len, spans.chunks(KDA_CHUNK)))
    table, chunks, bounds = map(torch.from_numpy, PaddedSpans.arrays(spans, 0, KDA_CHUNK, shape))
    return table, chunks, bounds


@subroutine
def convolve(x: Pointer, window: Pointer, taps: Pointer, out: Pointer, history: int, width: int) -> None:
    """Convolves some channels of one token, applies SiLU, and moves their window on."""
    for at in range(0, width, WIDE):
        left, sums = width - at, full_wide(0.0)
        newer = load_wide(x + at, left)
        for tap in range(history, 0, -1):
            sums = sums + newer * load_wide(row(taps, tap) + at, left)
            older = load_wide(row(window, tap - 1) + at, left)
            store(row(window, tap - 1) + at, newer, left)
            newer = older
        sums = sums + newer * load_wide(taps + at, left)
        store(out + at, sums * sigmoid(sums), left)


@subroutine
def copy_rows(source: Pointer, target: Pointer, rows: int, width: int) -> None:
    for index in range(rows):
        copy(row(source, index), row(target, index), width)


@subroutine
def prepare(step: Pointer, beta: float, dt_bias: Pointer, rates: Pointer, lower_bound: float, dim: int) -> None:
    query_scale = 1.0 / math.sqrt(sum_of_squares(row(step, QUERY), dim) + QK_NORM_EPS)
    key_scale = 1.0 / math.sqrt(sum_of_squares(row(step, KEY), dim) + QK_NORM_EPS)
    overlap = full(0.0)
    for at in range(0, dim, LANES):
        left, place = dim - at, step + at
        z, rate = load(row(place, LOG_DECAY), left) + load(dt_bias + at, left), load(rates + at, left)
        log_decay = softplus(z) * rate if math.isnan(lower_bound) else sigmoid(z * rate) * lower_bound
        query, key = load(row(place, QUERY), left) * query_scale, load(row(place, KEY), left) * key_scale
        decay, overlap = exp(log_decay), overlap + query * key
        store(row(place, QUERY), query * decay, LANES)
        store(row(place, KEY), key, LANES)
        store(row(place, LOG_DECAY), log_decay, LANES)
        store(row(place, DECAY), decay, LANES)
        store(row(place, DECAYED_KEY), key * decay, LANES)
    numbers = row(step, NUMBERS)
    numbers[_BETA], numbers[_OVERLAP] = 1.0 / (1.0 + math.exp(-beta)), total(overlap)


@subroutine
def advance(strip: Pointer, step: Pointer, first: int, width: int, dim: int) -> None:
    """Applies the delta rule to a strip of a state: up to `WIDE` of its values, from `first` on, for all its keys."""
    query, decayed_key, numbers = row(step, QUERY), row(step, DECAYED_KEY), row(step, NUMBERS)
    read, recalled = full_wide(0.0), full_wide(0.0)
    for index in range(dim):
        memory = load_wide(row(strip, index), width)
        read, recalled = read + memory * query[index], recalled + memory * decayed_key[index]
    written = (load_wide(row(step, VALUE) + first, dim - first) - recalled) * numbers[_BETA]
    store(row(step, VALUE) + first, written, WIDE)
    store(row(step, READOUT) + first, read + written * numbers[_OVERLAP], WIDE)
    key, decay = row(step, KEY), row(step, DECAY)
    for index in range(dim):
        store(row(strip, index), load_wide(row(strip, index), width) * decay[index] + written * key[index], width)


@subroutine
def gated_norm(step: Pointer, gate: Pointer, norm: Pointer, out: Pointer, eps: float, dim: int) -> None:
    """Scaling the queries by dim^-0.5 before an RMSNorm is the same as scaling its eps by dim."""
    readout = row(step, READOUT)
    scale = 1.0 / math.sqrt(sum_of_squares(readout, dim) / dim + eps * dim)
    for at in range(0, dim, LANES):
        left = dim - at
        store(out + at, load(readout + at, left) * scale * load(norm + at, left) * sigmoid(load(gate + at, left)), left)
