"""MLA's Numba kernels share the online softmax, which takes a context a block of keys at a time.

A query's *tally* is an FP32 row: its weighted sum of values, padded to whole panels, then its greatest score and the
sum of its weights.
"""

import math

from kimi_launch.kernels.common.jit.language import (
    Pointer,
    cdiv,
    clear,
    exp,
    first_lanes,
    full,
    load,
    maximum,
    peak,
    row,
    scratch,
    store,
    subroutine,
    total,
)
from kimi_launch.kernels.common.jit.matmul import PANEL, operand_scratch, pack, padded, panel_products
from kimi_launch.kernels.common.jit.target import LANES

TOP, WEIGHT_SUM = 0, 1  # among `statistics`
_LOWEST = -3e38  # Unlike -inf, it can be subtracted from itself.


@subroutine
def tally_width(value_dim: int) -> int:
    return cdiv(value_dim, PANEL) * PANEL + LANES


@subroutine
def statistics(tally: Pointer, value_dim: int) -> Pointer:
    return tally + (tally_width(value_dim) - LANES)


@subroutine
def start_tallies(tallies: Pointer, queries: int, value_dim: int) -> None:
    for query in range(queries):
        clear(row(tallies, query), tally_width(value_dim))
        statistics(row(tallies, query), value_dim)[TOP] = _LOWEST


@subroutine
def add_block(
    tallies: Pointer, queries: int, scores: Pointer, scale: float, values: Pointer, keys: int, value_dim: int, seen: int
) -> None:
    """Adds a block of `keys`, of which query number `i` sees the first `seen + i`."""
    shares, panel = operand_scratch(values, queries, keys), scratch(keys, PANEL)
    for query in range(queries):
        tally, own, visible = row(tallies, query), row(scores, query), min(keys, max(seen + query, 0))
        numbers = statistics(tally, value_dim)
        tops, sums = full(numbers[TOP]), full(0.0)
        for at in range(0, visible, LANES):
            tops = maximum(tops, first_lanes(load(own + at, LANES) * scale, visible - at, _LOWEST))
        top = peak(tops)
        for at in range(0, padded(keys), LANES):
            weights = first_lanes(exp(load(own + at, LANES) * scale - top), visible - at, 0.0)
            store(row(shares, query) + at, weights, LANES)
            sums = sums + weights
        if top > numbers[TOP]:
            kept = math.exp(numbers[TOP] - top)
            for at in range(0, value_dim, LANES):
                store(tally + at, load(tally + at, LANES) * kept, LANES)
            numbers[TOP], numbers[WEIGHT_SUM] = top, numbers[WEIGHT_SUM] * kept
        numbers[WEIGHT_SUM] += total(sums)
    for column in range(0, value_dim, PANEL):
        pack(shares, values + column, keys, value_dim - column, panel)
        panel_products(shares, queries, panel, keys, tallies + column, True, values, 0)
