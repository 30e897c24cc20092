"""This module generates the register tiles of `matmul`. Only here does the IR name x86 instructions."""

from collections.abc import Callable
from functools import partial

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from kimi_launch.kernels.common.jit import matmul
from kimi_launch.kernels.common.jit.lower_vectors import (
    F32,
    I8,
    I16,
    I32,
    I64,
    ITEM_BYTES,
    Place,
    PointerType,
    allocate,
    call,
    constant,
    least,
    like_first,
    multiply_add,
    prefetch,
    primitive,
    read_some,
    shuffle,
    splat,
    widened,
)
from kimi_launch.kernels.common.jit.matmul import DOT_COLUMNS, DOT_ROWS, PANEL, PANEL_ROWS
from kimi_launch.kernels.common.jit.target import HAS_AVX512, HAS_BF16_DOT, LANES, has
from kimi_launch.kernels.registry.support import MXFP4_GROUP

WORDS, INTEGERS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
CACHE_LINE = 64
PREFETCH_BYTES = 4096  # how far beyond the next tile's start the prefetches run


class _BFloat(ir.Type):  # type: ignore[misc]
    """This is LLVM's type for BF16, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_BFloat(), 2 * LANES)


def _operand_dtype(dtype: str) -> str:
    return dtype if HAS_BF16_DOT else "float32"


def _per_word(operands: Place) -> int:
    return 4 // ITEM_BYTES[operands.dtype]


def _all(value: int) -> ir.Constant:
    return constant(I32, [value] * LANES)


@primitive(matmul.operand_scratch, lambda like, *_: PointerType(_operand_dtype(like.element)))
def _operand_scratch(builder: ir.IRBuilder, like: Place, rows: ir.Value, width: ir.Value) -> Place:
    return allocate(builder, _operand_dtype(like.dtype), rows, width)


primitive(matmul.operands_per_word, types.int64)(lambda _, operands: I64(_per_word(operands)))


@primitive(matmul.pair, like_first)
def _pair(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    low = builder.lshr(builder.bitcast(first, INTEGERS), _all(16))
    return builder.bitcast(builder.or_(low, builder.bitcast(second, INTEGERS)), WORDS)


def _accumulate(like: Place, x: ir.Value, y: ir.Value, cell: ir.Value) -> None:
    builder = like.builder
    if _per_word(like) == 1:
        builder.store(multiply_add(builder, x, y, builder.load(cell)), cell)
    else:
        pairs = (builder.bitcast(each, _PAIRS) for each in (x, y))
        builder.store(call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", WORDS, builder.load(cell), *pairs), cell)


def _words(like: Place, values: Place, scales: Place, at: ir.Value, count: ir.Value | None = None) -> ir.Value:
    """Reads a vector of words for operands `like` these, from input `at` on."""
    if values.dtype == "uint8":
        return _mxfp4_words(like, values, scales, at)
    raw = read_some(values.plus(at), LANES * _per_word(like), count)
    return like.builder.bitcast(raw, WORDS) if _per_word(like) == 2 else widened(like.builder, raw)


def _mxfp4_words(like: Place, values: Place, scales: Place, at: ir.Value) -> ir.Value:
    """Each scale has a table of the 16 values, in a register, and one permutation looks up all the codes."""
    builder = like.builder
    packed = values.plus(builder.lshr(at, I64(1)))
    scale = builder.zext(scales.plus(builder.udiv(at, I64(MXFP4_GROUP))).read(I8), I64)
    table = _mxfp4_tables(builder, like.dtype).row(scale)
    if _per_word(like) == 2:
        codes = builder.zext(packed.read(ir.VectorType(I8, LANES)), INTEGERS)
        halves = ir.VectorType(I16, 2 * LANES)
        codes = builder.bitcast(builder.or_(codes, builder.shl(codes, _all(12))), halves)
        return builder.bitcast(
            call(builder, "llvm.x86.avx512.permvar.hi.512", halves, table.read(halves), codes), WORDS
        )
    eights = packed.read(ir.VectorType(I32, LANES // 8))
    spread = shuffle(builder, eights, eights, [lane // 8 for lane in range(LANES)])
    codes = builder.lshr(spread, constant(I32, [lane % 8 * 4 for lane in range(LANES)]))
    if HAS_AVX512:
        return call(builder, "llvm.x86.avx512.permvar.sf.512", WORDS, table.read(WORDS), codes)
    if has("avx2"):
        magnitudes = call(builder, "llvm.x86.avx2.permps", WORDS, table.read(WORDS), codes)
    else:
        magnitudes, indices = WORDS(None), builder.zext(builder.and_(codes, _all(7)), ir.VectorType(I64, LANES))
        for lane in map(I32, range(LANES)):
            value = table.plus(builder.extract_element(indices, lane)).read(F32)
            magnitudes = builder.insert_element(magnitudes, value, lane)
    signs = builder.and_(builder.shl(codes, _all(28)), _all(-(2**31)))
    return builder.bitcast(builder.or_(builder.bitcast(magnitudes, INTEGERS), signs), WORDS)


def _mxfp4_tables(builder: ir.IRBuilder, dtype: str) -> Place:
    """Returns a cache line for each scale. In BF16 it has the values twice, since an index has a stray fifth bit."""
    name = f"mxfp4_in_{dtype}"
    if name not in builder.module.globals:
        magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        with np.errstate(over="ignore"):
            values = np.outer(2.0 ** np.arange(-127, 129), [*magnitudes, *-magnitudes]).astype(np.float32)
        lines = values if dtype == "float32" else np.tile((values.view(np.uint32) >> 16).astype(np.uint16), 2)
        content = ir.Constant(ir.ArrayType(I8, lines.nbytes), bytearray(lines.tobytes()))
        cgutils.global_constant(builder, name, content).align = CACHE_LINE
    address = builder.bitcast(builder.module.globals[name], I8.as_pointer())
    return Place(builder, dtype, address, I64(CACHE_LINE // ITEM_BYTES[dtype]))


def _rows(place: Place, count: int) -> list[Place]:
    return [place.row(I64(index)) for index in range(count)]


def _outlined(builder: ir.IRBuilder, generate: Callable[..., None], size: int, *arguments: Place | ir.Value) -> None:
    """Calls a tile as a function of its own. Inlined, its addresses would be hoisted out of all loops, and spilled."""
    values = [
        part for each in arguments for part in ((each.address, each.stride) if isinstance(each, Place) else (each,))
    ]
    name = "_".join([generate.__name__, str(size), *(each.dtype for each in arguments if isinstance(each, Place))])
    if name not in builder.module.globals:
        function = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [each.type for each in values]), name)
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        inner, given = ir.IRBuilder(function.append_basic_block()), iter(function.args)
        own = [
            Place(inner, each.dtype, next(given), next(given)) if isinstance(each, Place) else next(given)
            for each in arguments
        ]
        generate(inner, size, *own)
        inner.ret_void()
    builder.call(builder.module.globals[name], values)


def _by_rows(
    builder: ir.IRBuilder, rows: ir.Value, most: int, generate: Callable[..., None], *arguments: Place | ir.Value
) -> None:
    """Calls the tile for so many rows, or for the `most`."""
    if most == 1:
        _outlined(builder, generate, most, *arguments)
        return
    with builder.if_else(builder.icmp_signed(">=", rows, I64(most))) as (enough, fewer):
        with enough:
            _outlined(builder, generate, most, *arguments)
        with fewer:
            _by_rows(builder, rows, most - 1, generate, *arguments)


def _dot_tile(
    builder: ir.IRBuilder,
    rows: int,
    x: Place,
    weights: Place,
    scales: Place,
    depth: ir.Value,
    sums: Place,
    part: ir.Value,
    parts: ir.Value,
) -> None:
    step, is_packed = LANES * _per_word(x), weights.dtype == "uint8"
    steps, rest = builder.udiv(depth, I64(step)), builder.urem(depth, I64(step))
    step_bytes = DOT_COLUMNS * (step // 2 if is_packed else step * ITEM_BYTES[weights.dtype])
    lines = -(-step_bytes // CACHE_LINE)
    pace = builder.udiv(I64(step_bytes), parts)
    upcoming = weights.row(I64(DOT_COLUMNS))._replace(dtype="uint8", stride=pace).plus(PREFETCH_BYTES)
    upcoming = upcoming.row(builder.mul(part, steps))
    cells = [[cgutils.alloca_once_value(builder, WORDS(None)) for _ in range(DOT_COLUMNS)] for _ in range(rows)]

    def advance(at: ir.Value, count: ir.Value | None) -> None:
        left = [_words(x, each, each, at) for each in _rows(x, rows)]
        for column in range(DOT_COLUMNS):
            right = _words(x, weights.row(I64(column)), scales.row(I64(column)), at, count)
            for words, of_row in zip(left, cells, strict=True):
                _accumulate(x, words, right, of_row[column])

    with cgutils.for_range(builder, steps) as loop:
        for line in range(lines):
            prefetch(builder, upcoming.row(loop.index).plus(line * CACHE_LINE))
        advance(builder.mul(loop.index, I64(step)), None)
    if not is_packed:
        with builder.if_then(builder.icmp_signed(">", rest, I64(0))):
            advance(builder.sub(depth, rest), rest)
    totals = _totals(builder, [builder.load(cell) for of_row in cells for cell in of_row])
    for index, place in enumerate(_rows(sums, rows)):
        vector, first = divmod(index * DOT_COLUMNS, LANES)
        place.write(shuffle(builder, totals[vector], totals[vector], range(first, first + DOT_COLUMNS)))


def _totals(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Returns vectors whose lanes hold the sum of each of these in turn. Each round adds neighbouring lanes."""
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [
            builder.fadd(*(shuffle(builder, *both, range(first, 2 * LANES, 2)) for first in (0, 1))) for both in pairs
        ]
    return vectors


def _transpose_tile(
    builder: ir.IRBuilder,
    size: int,
    like: Place,
    weights: Place,
    scales: Place,
    columns: ir.Value,
    start: ir.Value,
    depth: ir.Value,
    panel: Place,
) -> None:
    """A tile that has too few rows repeats its last."""
    rows = [least(builder, I64(index), builder.sub(columns, I64(1))) for index in range(size)]
    vectors = [_words(like, weights.row(each), scales.row(each), start, builder.sub(depth, start)) for each in rows]
    for bit in (1 << power for power in range(size.bit_length() - 1)):  # Each round swaps blocks of that size.
        for low in (index for index in range(size) if not index & bit):
            mix = partial(shuffle, builder, vectors[low], vectors[low + bit])
            vectors[low] = mix([size + lane - bit if lane & bit else lane for lane in range(size)])
            vectors[low + bit] = mix([size + lane if lane & bit else lane + bit for lane in range(size)])
    for place, words in zip(_rows(panel, size), vectors, strict=True):
        place.write(words)


def _panel_tile(
    builder: ir.IRBuilder,
    rows: int,
    x: Place,
    panel: Place,
    words: ir.Value,
    sums: Place,
    accumulate: ir.Value,
    upcoming: Place,
) -> None:
    columns = range(0, PANEL, LANES)
    places = [each.plus(column) for each in _rows(sums, rows) for column in columns]
    cells = [cgutils.alloca_once_value(builder, WORDS(None)) for _ in places]
    with builder.if_then(accumulate):
        for place, cell in zip(places, cells, strict=True):
            builder.store(place.read(WORDS), cell)
    with cgutils.for_range(builder, words) as loop:
        prefetch(builder, upcoming.row(loop.index), level=2)
        right = [panel.row(loop.index).plus(column).read(WORDS) for column in columns]
        for index, each in enumerate(_rows(x, rows)):
            left = splat(builder, each._replace(dtype="float32").plus(loop.index).read(F32), LANES)
            for column, other in enumerate(right):
                _accumulate(x, left, other, cells[index * len(right) + column])
    for place, cell in zip(places, cells, strict=True):
        place.write(builder.load(cell))


primitive(matmul.dot_tile, types.none)(lambda builder, rows, *rest: _by_rows(builder, rows, DOT_ROWS, _dot_tile, *rest))
primitive(matmul.transpose_tile, types.none)(lambda builder, *rest: _outlined(builder, _transpose_tile, LANES, *rest))
primitive(matmul.panel_tile, types.none)(
    lambda builder, rows, *rest: _by_rows(builder, rows, PANEL_ROWS, _panel_tile, *rest)
)
