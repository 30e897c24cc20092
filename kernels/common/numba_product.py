"""One compiled kernel multiplies rows by a dense matrix, or groups of rows each by its own expert's."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.jit.language import Pointer, cdiv, given, load, row, scratch, store
from kimi_launch.kernels.common.jit.launch import Kernel, optional
from kimi_launch.kernels.common.jit.matmul import (
    DOT_COLUMNS,
    OPERAND_PADDING,
    PANEL,
    copy_operands,
    dot_products,
    pack_transposed,
    padded,
    panel_products,
)
from kimi_launch.kernels.common.jit.target import HAS_BF16_DOT, LANES

GROUP_ROWS = 264  # at most, so that a group's sums stay in the L2 cache
FEW_ROWS = 24  # up to which transposing the weights costs more than it saves
_PANEL_DEPTH = 1024  # inputs
_TASK_BYTES = 2**16  # of weights, below which a task spends too much of its time in starting


def operand_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if HAS_BF16_DOT else torch.float32


def as_operands(x: Tensor, sources: Tensor | None = None) -> Tensor:
    """Returns the rows of `x` as `product` takes them. int32 `sources` picks rows, and leaves one unset for each -1."""
    dtype, width = operand_dtype(x.dtype), x.shape[1]
    if sources is None and x.dtype == dtype and width % OPERAND_PADDING == 0 and x.stride(1) == 1:
        return x
    operands = x.new_empty(x.shape[0] if sources is None else sources.shape[0], padded(width), dtype=dtype)
    x = x if x.stride(1) == 1 else x.contiguous()
    _gather_operands(operands.shape[0], x, optional(sources, torch.int32), operands, width)
    return operands


def product(
    x: Tensor,
    weights: Tensor,
    out: Tensor,
    add: Tensor | None = None,
    scales: Tensor | None = None,
    groups: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Writes `x @ weights.T + add` to `out`, which is FP32 or of the model's `dtype`, by default the weights'.

    x:       from `as_operands`
    weights: [matrices * outputs, inputs], or MXFP4 with its `scales`
    groups:  int32 [groups, 3]: a matrix, its first row of `x`, and a count of up to `GROUP_ROWS`, which may be 0
    """
    (rows, outputs), dtype = out.shape, dtype or weights.dtype
    inputs = weights.shape[1] * (1 if scales is None else 2)
    count = cdiv(rows, GROUP_ROWS) if groups is None else groups.shape[0]
    block = PANEL * cdiv(_TASK_BYTES, PANEL * max(weights.shape[1], 1) * weights.itemsize)
    rounded, unrounded = (out, None) if out.dtype == dtype else (None, out)
    _product(
        count * cdiv(outputs, block),
        *(x, weights, optional(scales, torch.uint8), optional(groups, torch.int32), optional(add, dtype)),
        *(optional(rounded, dtype), optional(unrounded, torch.float32), rows, outputs, inputs, block),
    )
    return out


@Kernel
def _gather_operands(task: int, x: Pointer, sources: Pointer, operands: Pointer, width: int) -> None:
    source = sources[task] if given(sources) else task
    if source >= 0:
        copy_operands(row(x, source), row(operands, task), width)


@Kernel
def _product(
    task: int,
    x: Pointer,
    weights: Pointer,
    scales: Pointer,
    groups: Pointer,
    add: Pointer,
    out: Pointer,
    out_fp32: Pointer,
    all_rows: int,
    outputs: int,
    inputs: int,
    block: int,
) -> None:
    """A task multiplies one group of rows by a `block` of outputs."""
    blocks = cdiv(outputs, block)
    group, first_column = task // blocks, task % blocks * block
    matrix, first, rows = 0, group * GROUP_ROWS, min(GROUP_ROWS, all_rows - group * GROUP_ROWS)
    if given(groups):
        matrix, first, rows = row(groups, group)[0], row(groups, group)[1], row(groups, group)[2]
    if rows == 0:
        return
    packing = 2 if given(scales) else 1
    sums, panel, own = scratch(rows, PANEL + DOT_COLUMNS), scratch(_PANEL_DEPTH, PANEL), row(x, first)
    for column in range(first_column, min(first_column + block, outputs), PANEL):
        columns = min(PANEL, outputs - column)
        strip, strip_scales = row(weights, matrix * outputs + column), row(scales, matrix * outputs + column)
        if rows <= FEW_ROWS or inputs == 0:
            dot_products(own, rows, strip, strip_scales, columns, inputs, sums)
        else:
            for start in range(0, inputs, _PANEL_DEPTH):
                stop = min(start + _PANEL_DEPTH, inputs)
                upcoming, count = row(strip, PANEL) + start * PANEL // packing, (stop - start) * PANEL // packing
                pack_transposed(own, strip, strip_scales, columns, start, stop, panel)
                panel_products(own + start, rows, panel, stop - start, sums, start > 0, upcoming, count)
        for index in range(first, first + rows):
            for at in range(0, columns, LANES):
                values, left = load(row(sums, index - first) + at, LANES), columns - at
                if given(add):
                    values = values + load(row(add, index) + column + at, left)
                if given(out):
                    store(row(out, index) + column + at, values, left)
                else:
                    store(row(out_fp32, index) + column + at, values, left)
