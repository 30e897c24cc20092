"""In the Triton version of the draw, programs find the argmax of shares of a row, and a second launch picks the best.

Top-k and top-p need no sort. The noise is fixed, so the argmax stands if its token is kept. If it is not, every kept
token has a greater score, and the argmax is taken again among those. Each tile's peak tells which few tiles hold any of
them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels import sampling as contract
from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, padded, widened
from kimi_launch.kernels.registry.support import DRAW_TILE, DRAW_UNSPLIT_TILES
from kimi_launch.kernels.sampling import Noise, TopKTopP
from kimi_launch.kernels.sampling.noise import ROUNDS, STEP

_FAILED_ARGMAX = tl.constexpr(contract.FAILED_ARGMAX)
NO_ARGMAX = tl.constexpr(contract.NO_ARGMAX)
_LOW_HALF = tl.constexpr(2**32 - 1)
_MIN_TEMPERATURE = tl.constexpr(contract.MIN_TEMPERATURE)
_INFINITY = tl.constexpr(float("inf"))
_ORDERED_MINUS_INFINITY = tl.constexpr(-0x7F800001)
_STEP = tl.constexpr(STEP)
_SHIFT_1, _MULTIPLIER_1 = map(tl.constexpr, ROUNDS[0])
_SHIFT_2, _MULTIPLIER_2 = map(tl.constexpr, ROUNDS[1])


def draw(scores: Tensor, first_id: int, noise: Noise | None = None, limits: TopKTopP | None = None) -> Tensor:
    rows, width = scores.shape
    tile = min(widened(DRAW_TILE), padded(width))
    tiles = cdiv(width, tile)
    shares = 1 if limits is None and tiles <= DRAW_UNSPLIT_TILES else tiles
    temperature, keys = (None, None) if noise is None else (each.contiguous() for each in noise)
    top_k, top_p = (None, None) if limits is None else (each.contiguous() for each in limits)
    packed = scores.new_empty(rows, shares, dtype=torch.int64)
    summaries = None if limits is None else scores.new_empty(rows, 2, tiles)  # each tile's peak and mass
    arguments = scores, temperature, keys, packed, summaries, scores.stride(0), width, first_id
    warps = min(16, max(4, tile // 256))
    _argmax_kernel[(rows, shares)](*arguments, TILES=tiles // shares, TILE=tile, num_warps=warps, launch_pdl=True)
    if shares == 1 and limits is None:
        return packed.view(rows)
    best = packed.new_empty(rows)
    _pick_kernel[(rows,)](
        *arguments,
        top_k,
        top_p,
        best,
        TILES=tiles,
        BLOCK_TILES=padded(tiles),
        TILE=tile,
        num_warps=1 if limits is None else min(warps, 8),
        launch_pdl=True,
    )
    return best


@triton.jit
def _shift_right(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (x.to(tl.uint64, bitcast=True) >> BITS).to(tl.int64, bitcast=True)


@triton.jit
def gumbel(key: tl.tensor, token_id: tl.tensor) -> tl.tensor:
    """Computes what `noise.gumbel_noise` does."""
    x = key + (token_id.to(tl.int64) + 1) * _STEP
    x = (x ^ _shift_right(x, _SHIFT_1)) * _MULTIPLIER_1
    x = (x ^ _shift_right(x, _SHIFT_2)) * _MULTIPLIER_2
    bits = _shift_right(x ^ _shift_right(x, 31), 24)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-40, 1 - 2.0**-24)
    # For log1p: `rest` is rounded, but `taken` is exactly what it lacks of 1, and their ratio varies slowly.
    rest = 1.0 - uniform
    taken = 1.0 - rest
    ratio = tl.where(taken > 0, -tl.log(rest) / tl.maximum(taken, 2.0**-24), 1.0)
    return -tl.log(uniform * ratio)


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Maps the bits of FP32 values to integers in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _ordered(value: tl.tensor) -> tl.tensor:
    return tl.where(value == 0, 0, _flip_negatives(value.to(tl.int32, bitcast=True))).to(tl.int64)


@triton.jit
def _value_of(ordered: tl.tensor) -> tl.tensor:
    return _flip_negatives(ordered.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _load_tile(row_ptr: tl.tensor, tile: tl.tensor, width: int, TILE: tl.constexpr) -> tl.tensor:
    column = tile * TILE + tl.arange(0, TILE)
    return tl.load(row_ptr + column, column < width, -_INFINITY)


@triton.jit
def tile_argmax(scores: tl.tensor, first_id: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """Returns the `packed_argmax` along the last axis of a tile whose ids start at `first_id`."""
    scores = tl.where(scores < _INFINITY, scores, _INFINITY)  # `tl.max` passes over NaN
    best = tl.max(scores, -1)
    token_id = first_id + tl.min(tl.where(scores == tl.expand_dims(best, -1), tl.arange(0, TILE), TILE), -1)
    return tl.where(best < _INFINITY, (_ordered(best) << 32) | (_LOW_HALF - token_id.to(tl.int64)), _FAILED_ARGMAX)


@triton.jit
def _noisy_argmax(
    scores: tl.tensor, first_id: tl.tensor, temperature: tl.tensor, key: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """A greedy step has no `key`."""
    if key is not None:  # noqa: SIM102 (this one is settled when compiling)
        if temperature != 0:
            scores += temperature * gumbel(key, first_id + tl.arange(0, TILE))
    return tile_argmax(scores, first_id, TILE)


@triton.jit
def _weight(scores: tl.tensor, peak: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp((scores - peak) * (1.0 / tl.maximum(temperature, _MIN_TEMPERATURE)))


@triton.jit(do_not_specialize=["first_id"], do_not_specialize_on_alignment=["temperature_ptr", "keys_ptr"])
def _argmax_kernel(
    scores_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    row_stride: int,
    width: int,
    first_id: int,
    TILES: tl.constexpr,  # in a share; one where there are summaries
    TILE: tl.constexpr,
) -> None:
    await_inputs()
    row, share, shares = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    temperature = None if keys_ptr is None else tl.load(temperature_ptr + row)
    key = None if keys_ptr is None else tl.load(keys_ptr + row)
    packed = tl.full((), NO_ARGMAX, tl.int64)
    for step in tl.static_range(TILES):
        tile = share * TILES + step
        scores = _load_tile(scores_ptr + row * row_stride, tile, width, TILE)
        packed = tl.maximum(packed, _noisy_argmax(scores, first_id + tile * TILE, temperature, key, TILE))
    tl.store(packed_ptr + row * shares + share, packed)
    if summaries_ptr is not None:
        scores = tl.where(scores < _INFINITY, scores, -_INFINITY)
        peak = tl.max(scores)
        mass = tl.sum(_weight(scores, tl.where(peak > -_INFINITY, peak, 0.0), temperature))
        tl.store(summaries_ptr + 2 * row * shares + share, peak)
        tl.store(summaries_ptr + (2 * row + 1) * shares + share, mass)


@triton.jit
def _next_tile(peaks: tl.tensor, floor: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Returns the first tile from `start` on with a score above `floor`, or the length of `peaks`."""
    tile = tl.arange(0, peaks.shape[0])
    return tl.min(tl.where((peaks > floor) & (tile >= start), tile, peaks.shape[0]))


@triton.jit
def _tally_above(
    row_ptr: tl.tensor,
    width: int,
    peaks: tl.tensor,
    floor: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the count and the mass of the scores above `floor`. It gives up once they are more than `top_k`."""
    peak, count, mass = tl.max(peaks), tl.full((), 0, tl.int32), tl.full((), 0.0, tl.float32)
    tile = _next_tile(peaks, floor, 0)
    while (tile < peaks.shape[0]) & (count <= top_k):
        scores = _load_tile(row_ptr, tile, width, TILE)
        count += tl.sum((scores > floor).to(tl.int32))
        mass += tl.sum(tl.where(scores > floor, _weight(scores, peak, temperature), 0.0))
        tile = _next_tile(peaks, floor, tile + 1)
    return count, mass


@triton.jit
def _top_k_mass(
    row_ptr: tl.tensor, width: int, peaks: tl.tensor, temperature: tl.tensor, top_k: tl.tensor, TILE: tl.constexpr
) -> tl.tensor:
    """Returns the mass of exactly `top_k` tokens.

    It takes at most 32 bisections, in which more than `top_k` lie above `low`, and no more above `high`.
    """
    peak = tl.max(peaks)
    low, high = tl.full((), _ORDERED_MINUS_INFINITY - 1, tl.int64), _ordered(peak)
    high_count, high_mass = tl.full((), 0, tl.int32), tl.full((), 0.0, tl.float32)
    while (high - low > 1) & (high_count < top_k):
        middle = (low + high) >> 1
        count, mass = _tally_above(row_ptr, width, peaks, _value_of(middle), temperature, top_k, TILE)
        if count > top_k:
            low = middle
        else:
            high, high_count, high_mass = middle, count, mass
    return high_mass + (top_k - high_count) * _weight(_value_of(high), peak, temperature)  # the rest tie at `high`


@triton.jit
def _argmax_above(
    row_ptr: tl.tensor,
    width: int,
    peaks: tl.tensor,
    floor: tl.tensor,
    first_id: int,
    temperature: tl.tensor,
    key: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    packed = tl.full((), NO_ARGMAX, tl.int64)
    tile = _next_tile(peaks, floor, 0)
    while tile < peaks.shape[0]:
        scores = _load_tile(row_ptr, tile, width, TILE)
        scores = tl.where(scores > floor, scores, -_INFINITY)
        packed = tl.maximum(packed, _noisy_argmax(scores, first_id + tile * TILE, temperature, key, TILE))
        tile = _next_tile(peaks, floor, tile + 1)
    return packed


@triton.jit
def _names_a_token(packed: tl.tensor) -> tl.tensor:
    return (packed != _FAILED_ARGMAX) & ((packed >> 32) > _ORDERED_MINUS_INFINITY)


@triton.jit(
    do_not_specialize=["first_id"],
    do_not_specialize_on_alignment=["temperature_ptr", "keys_ptr", "top_k_ptr", "top_p_ptr"],
)
def _pick_kernel(
    scores_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    row_stride: int,
    width: int,
    first_id: int,
    top_k_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    best_ptr: tl.tensor,
    TILES: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    await_inputs()
    row, tile = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_TILES)
    packed = tl.max(tl.load(packed_ptr + row * TILES + tile, tile < TILES, NO_ARGMAX))
    if summaries_ptr is not None:
        temperature, key = tl.load(temperature_ptr + row), tl.load(keys_ptr + row)
        top_k, top_p = tl.load(top_k_ptr + row), tl.load(top_p_ptr + row)
        if _names_a_token(packed) & (temperature != 0) & ((top_k < width) | (top_p < 1)):
            row_ptr = scores_ptr + row * row_stride
            peaks = tl.load(summaries_ptr + 2 * row * TILES + tile, tile < TILES, -_INFINITY)
            if (top_k < width) & (top_p < 1):
                total = _top_k_mass(row_ptr, width, peaks, temperature, top_k, TILE)
            else:
                masses = tl.load(summaries_ptr + (2 * row + 1) * TILES + tile, tile < TILES, 0.0)
                total = tl.sum(masses * _weight(peaks, tl.max(peaks), temperature))
            mass_limit = tl.where(top_p < 1, top_p * total, _INFINITY)
            # Every round raises the floor, so this ends, after about log(width) rounds for even scores.
            in_doubt = _names_a_token(packed)
            while in_doubt:
                floor = tl.load(row_ptr + ((_LOW_HALF - (packed & _LOW_HALF)) - first_id))
                count, mass = _tally_above(row_ptr, width, peaks, floor, temperature, top_k, TILE)
                in_doubt = (count > 0) & ((count >= top_k) | (mass >= mass_limit))
                if in_doubt:
                    packed = _argmax_above(row_ptr, width, peaks, floor, first_id, temperature, key, TILE)
                    in_doubt = _names_a_token(packed)
    tl.store(best_ptr + row, packed)
