"""Kernels multiply matrices with these subroutines, which read weights in the checkpoint's layout.

The left matrix holds *operands*: BF16 where the processor multiplies pairs of them, and else FP32. Its rows are padded
with zeros to a multiple of `OPERAND_PADDING`. Sums are FP32. There are two ways to multiply:

- A few rows take dot products with the weights as they lie, at the speed of memory.
- For more, a strip of the weights is first transposed into a *panel*, as in BLIS. Each row of a panel has one 32-bit
  word for each of `PANEL` outputs, and a word is one operand or a pair.

`lower_matmul` generates the primitives, whose sums stay in registers.
"""

from kimi_launch.kernels.common.jit.language import (
    Pointer,
    Vector,
    cdiv,
    clear,
    copy,
    load,
    row,
    store,
    subroutine,
    with_stride,
)
from kimi_launch.kernels.common.jit.target import HAS_AVX512, LANES

OPERAND_PADDING = 32
# These tiles fill 32 registers, or 16.
DOT_ROWS, DOT_COLUMNS = 4 if HAS_AVX512 else 3, 4
PANEL_ROWS, PANEL = 6, (4 if HAS_AVX512 else 2) * LANES


def operand_scratch(like: Pointer, rows: int, width: int) -> Pointer:
    """Does what `scratch` does, for the operands of a model whose values are `like` these."""


def operands_per_word(operands: Pointer) -> int:
    """Returns 2 for BF16, and 1 for FP32."""


def pair(first: Vector, second: Vector) -> Vector:
    """Returns words that each hold both values, which must be exact in BF16."""


def dot_tile(
    rows: int, x: Pointer, weights: Pointer, scales: Pointer, depth: int, sums: Pointer, part: int, parts: int
) -> None:
    """Writes the dot products of up to `DOT_ROWS` rows with `DOT_COLUMNS` rows of weights.

    Weights of uint8 are MXFP4, and no others have a use for `scales`. Meanwhile it prefetches one of so many `parts`
    of the weights that follow.
    """


def transpose_tile(
    like: Pointer, weights: Pointer, scales: Pointer, columns: int, start: int, depth: int, panel: Pointer
) -> None:
    """Transposes `LANES` words of up to `LANES` rows of weights, from input `start` on. Those past `depth` are zero."""


def panel_tile(
    rows: int, x: Pointer, panel: Pointer, words: int, sums: Pointer, accumulate: bool, upcoming: Pointer
) -> None:
    """Multiplies up to `PANEL_ROWS` rows by a panel of so many `words`, and writes or adds to `PANEL` sums of each.

    For each word it prefetches the start of one row of `upcoming`.
    """


@subroutine
def padded(width: int) -> int:
    return cdiv(width, OPERAND_PADDING) * OPERAND_PADDING


@subroutine
def copy_operands(source: Pointer, target: Pointer, width: int) -> None:
    copy(source, target, width)
    clear(target + width, padded(width) - width)


@subroutine
def dot_products(
    x: Pointer, rows: int, weights: Pointer, scales: Pointer, columns: int, depth: int, sums: Pointer
) -> None:
    """Writes `x @ weights.T`. The rows of `sums` need room for `DOT_COLUMNS` more."""
    passes, column = cdiv(rows, DOT_ROWS), 0
    while column < columns:
        own, own_scales, step = row(weights, column), row(scales, column), DOT_COLUMNS
        if column + step > columns:  # The last few go one at a time.
            own, own_scales, step = with_stride(own, 0), with_stride(own_scales, 0), 1
        for index in range(passes):
            first = index * DOT_ROWS
            dot_tile(rows - first, row(x, first), own, own_scales, depth, row(sums, first) + column, index, passes)
        column += step


@subroutine
def pack_transposed(
    like: Pointer, weights: Pointer, scales: Pointer, columns: int, start: int, stop: int, panel: Pointer
) -> None:
    """Fills a panel with those inputs of [columns, inputs], for operands `like` these."""
    step = LANES * operands_per_word(like)
    for column in range(0, columns, LANES):
        own, own_scales = row(weights, column), row(scales, column)
        for tile in range(cdiv(padded(stop - start), step)):
            place = row(panel, tile * LANES) + column
            transpose_tile(like, own, own_scales, columns - column, start + tile * step, stop, place)


@subroutine
def pack(like: Pointer, matrix: Pointer, depth: int, columns: int, panel: Pointer) -> None:
    """Fills a panel with the first columns of [depth, columns], for operands `like` these."""
    each = operands_per_word(like)
    for word in range(cdiv(depth, each)):
        source = row(matrix, word * each)
        for at in range(0, PANEL, LANES):
            values = load(source + at, columns - at)
            if each == 2:
                values = pair(values, load(row(source, 1) + at, columns - at if 2 * word + 1 < depth else 0))
            store(row(panel, word) + at, values, LANES)


@subroutine
def panel_products(
    x: Pointer, rows: int, panel: Pointer, depth: int, sums: Pointer, accumulate: bool, upcoming: Pointer, count: int
) -> None:
    """Writes or adds the product with a panel. Meanwhile it prefetches `count` elements from `upcoming` on."""
    words, tiles = cdiv(depth, operands_per_word(x)), cdiv(rows, PANEL_ROWS)
    paced = with_stride(upcoming, cdiv(count, max(words * tiles, 1)))
    for tile in range(tiles):
        first = tile * PANEL_ROWS
        panel_tile(rows - first, row(x, first), panel, words, row(sums, first), accumulate, row(paced, tile * words))
