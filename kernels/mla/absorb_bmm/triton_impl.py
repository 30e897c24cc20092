"""The Triton version of the product by head applies the gate and copies the kept columns in the same launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import (
    await_inputs,
    cdiv,
    dot,
    load_rotated,
    operand_type,
    padded,
    widened,
)
from kimi_launch.kernels.registry.tuning import launch_config

MANY_ROWS = 64  # where a size class starts; with fewer, narrow tiles spread the matrices over more multiprocessors


def head_product(x: Tensor, matrices: Tensor, gate: Tensor | None = None, rotations: Tensor | None = None) -> Tensor:
    rows, (heads, inputs, outputs) = len(x), matrices.shape
    kept = x.shape[2] - inputs
    out = x.new_empty(rows, heads, outputs + kept)
    config = launch_config("head_product", (heads, inputs, outputs, x.element_size()), rows, **_default_tiles(x))
    block_m = config["rows"]
    block_n = min(padded(outputs), widened(config["outputs"]))
    block_k = min(padded(inputs), widened(config["inputs"]))
    _head_product_kernel[cdiv(rows, block_m), cdiv(outputs, block_n), heads](
        x,
        matrices,
        gate,
        rotations,
        out,
        rows,
        *x.stride()[:2],
        *matrices.stride(),
        0 if gate is None else gate.stride(0),
        HEADS=heads,
        INPUTS=inputs,
        OUTPUTS=outputs,
        KEPT=kept,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        BLOCK_KEPT=padded(kept),
        OPERAND=operand_type(x.dtype),
        launch_pdl=True,
        maxnreg=128 if block_m == 16 else None,  # Without it, ptxas aims at 80 registers for such a tile, and spills.
    )
    return out


def _default_tiles(x: Tensor) -> dict[str, int]:
    if x.dtype == torch.float32:
        return {"rows": 16, "outputs": 32, "inputs": 32}
    if len(x) < MANY_ROWS:
        return {"rows": 16, "outputs": 32, "inputs": 128}
    return {"rows": 64, "outputs": 64, "inputs": 64}


@triton.jit(do_not_specialize=["rows"])
def _head_product_kernel(
    x_ptr: tl.tensor,
    matrices_ptr: tl.tensor,
    gate_ptr: tl.tensor | None,
    rotations_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    rows: int,
    x_row_stride: int,
    x_head_stride: int,
    matrix_stride: int,
    input_stride: int,
    output_stride: int,
    gate_stride: int,
    HEADS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    KEPT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_KEPT: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    head = tl.program_id(2).to(tl.int64)
    is_row, is_column = row < rows, column < OUTPUTS
    x_ptrs = x_ptr + row * x_row_stride + head * x_head_stride
    matrix_ptrs = matrices_ptr + head * matrix_stride + column * output_stride
    out_ptrs = out_ptr + (row * HEADS + head) * (OUTPUTS + KEPT)

    await_inputs()
    acc = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
    for first in range(0, INPUTS, BLOCK_K):
        k = first + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptrs + k[None, :], is_row & (k[None, :] < INPUTS), 0.0)
        matrix = tl.load(matrix_ptrs + k[:, None] * input_stride, (k[:, None] < INPUTS) & is_column, 0.0)
        acc = dot(x, matrix, acc, OPERAND)
    if gate_ptr is not None:
        gate = tl.load(gate_ptr + row * gate_stride + head * OUTPUTS + column, is_row & is_column, 0.0)
        acc *= tl.sigmoid(gate.to(tl.float32))
    tl.store(out_ptrs + column, acc, is_row & is_column)

    if KEPT > 0:  # noqa: SIM102 (this test is made by the compiler, the next by the program)
        if tl.program_id(1) == 0:
            kept = tl.arange(0, BLOCK_KEPT)[None, :]
            is_kept = is_row & (kept < KEPT)
            if rotations_ptr is None:
                values = tl.load(x_ptrs + INPUTS + kept, is_kept)
            else:
                values = load_rotated(x_ptrs + INPUTS, rotations_ptr + row * KEPT, kept, is_kept)
            tl.store(out_ptrs + OUTPUTS + kept, values, is_kept)
