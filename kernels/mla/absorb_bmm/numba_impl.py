"""In the Numba version of the product by head, a task takes some rows through one head's matrix."""

from torch import Tensor

from kimi_launch.kernels.common.cpu.tape import on_host
from kimi_launch.kernels.common.jit.language import (
    Pointer,
    cdiv,
    copy,
    given,
    load,
    row,
    scratch,
    sigmoid,
    store,
    with_stride,
)
from kimi_launch.kernels.common.jit.launch import Kernel, optional
from kimi_launch.kernels.common.jit.matmul import (
    DOT_COLUMNS,
    PANEL,
    copy_operands,
    dot_products,
    operand_scratch,
    pack,
    panel_products,
)
from kimi_launch.kernels.common.jit.target import LANES
from kimi_launch.kernels.mla.absorb_bmm import torch_impl

_ROWS = 48  # of a task


def head_product(x: Tensor, matrices: Tensor, gate: Tensor | None = None, rotations: Tensor | None = None) -> Tensor:
    (rows, heads, width), (_, inputs, outputs), (_, *strides) = x.shape, matrices.shape, matrices.stride()
    if rotations is not None or 1 not in strides:
        return on_host(torch_impl.head_product, x, matrices, gate, rotations)
    out = x.new_empty(rows, heads, outputs + width - inputs)
    sizes = rows, heads, inputs, outputs, width - inputs
    stored = matrices.mT if strides[0] == 1 else matrices
    _head_product(cdiv(rows, _ROWS) * heads, x, stored, optional(gate, x.dtype), out, x.stride(1), *strides, *sizes)
    return out


@Kernel
def _head_product(
    task: int,
    x: Pointer,
    matrices: Pointer,
    gate: Pointer,
    out: Pointer,
    head_stride: int,
    input_stride: int,
    output_stride: int,
    all_rows: int,
    heads: int,
    inputs: int,
    outputs: int,
    kept: int,
) -> None:
    head, first = task % heads, task // heads * _ROWS
    rows, matrix = min(_ROWS, all_rows - first), row(matrices, head)
    own, results = row(x, first) + head * head_stride, row(out, first) + head * (outputs + kept)
    operands, sums, panel = (
        operand_scratch(x, rows, inputs),
        scratch(rows, outputs + DOT_COLUMNS),
        scratch(inputs, PANEL),
    )
    for index in range(rows):
        copy_operands(row(own, index), row(operands, index), inputs)
    if input_stride == 1:
        dot_products(operands, rows, with_stride(matrix, output_stride), matrix, outputs, inputs, sums)
    else:
        for column in range(0, outputs, PANEL):
            pack(operands, with_stride(matrix, input_stride) + column, inputs, outputs - column, panel)
            panel_products(operands, rows, panel, inputs, sums + column, False, matrix, 0)
    for index in range(rows):
        for at in range(0, outputs, LANES):
            values = load(row(sums, index) + at, LANES)
            if given(gate):
                values = values * sigmoid(load(row(gate, first + index) + head * outputs + at, outputs - at))
            store(row(results, index) + at, values, outputs - at)
        copy(row(own, index) + inputs, row(results, index) + outputs, kept)
