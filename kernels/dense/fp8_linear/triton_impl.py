"""The Triton version of the FP8 product widens weights as it reads them, and scales each row's finished sum.

In block FP8 it scales each step's sum instead, in FP32, so that no weight is rounded.

Where a matrix has too few tiles to occupy a GPU, several programs share out each tile's inputs (split-K), and a
second launch adds their sums in a fixed order. Shapes are arguments and not constants, so all matrices share a few
kernels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import (
    INTERPRETED,
    await_inputs,
    cdiv,
    dot,
    finished,
    has_ample_shared_memory,
    operand_type,
)
from kimi_launch.kernels.dense.fp8_linear import InputBlocks
from kimi_launch.kernels.registry.fp8_tiling import MAX_PARTS, Fp8Tiling, default_tiling, inputs_a_part
from kimi_launch.kernels.registry.tuning import launch_config
from kimi_launch.kernels.registry.tuning_file import size_class

SUM_BLOCK = 256
MAX_BLOCK_SCALED_ROWS = 128  # of a tile, whose registers then hold both a step's sum and the total
BAND = tl.constexpr(8)  # blocks of rows that pass over the weights together, and so find them in L2


def choose_tiling(x: Tensor, values: Tensor) -> Fp8Tiling:
    # A tile is full at a power of two, so 16 rows belong with fewer, and not with more.
    rows_class = size_class(len(x) - 1)
    default = default_tiling(
        len(x), fp32=x.dtype == torch.float32, ample_shared_memory=has_ample_shared_memory(x.device)
    )
    return Fp8Tiling(**launch_config("fp8_linear", (*values.shape, x.element_size()), rows_class, **default._asdict()))


def fp8_linear(
    x: Tensor,
    values: Tensor,
    scales: Tensor,
    add: Tensor | None = None,
    out: Tensor | None = None,
    blocks: InputBlocks | None = None,
) -> Tensor:
    rows, (outputs, inputs) = len(x), values.shape
    out = x.new_empty(rows, outputs) if out is None else out
    tiling = choose_tiling(x, values)
    output_blocks = cdiv(outputs, tiling.outputs)
    # Steps are counted from the start of the first block, so that none has two scales.
    spanned = inputs + (blocks.offset if blocks else 0)
    part_inputs = inputs_a_part(tiling, rows, outputs, spanned, fp32=x.dtype == torch.float32)
    parts = cdiv(spanned, part_inputs)
    if blocks:
        tiling = tiling._replace(rows=min(tiling.rows, MAX_BLOCK_SCALED_ROWS), inputs=min(tiling.inputs, blocks.size))
    sums, addend = (out, add) if parts == 1 else (x.new_empty(parts * rows, outputs, dtype=torch.float32), None)
    _fp8_gemm_kernel[(cdiv(rows, tiling.rows) * output_blocks, parts)](
        x,
        values,
        scales,
        addend,
        sums,
        rows,
        outputs,
        inputs,
        part_inputs,
        x.stride(0),
        0 if addend is None else addend.stride(0),
        sums.stride(0),
        scales.stride(0) if blocks else None,
        blocks.offset if blocks else None,
        SCALED_INPUTS=blocks.size if blocks else None,
        IN_PARTS=parts > 1,
        WAIT=not (tiling.overlap or INTERPRETED),
        BLOCK_M=tiling.rows,
        BLOCK_N=tiling.outputs,
        BLOCK_K=tiling.inputs,
        OPERAND=operand_type(x.dtype),
        num_warps=tiling.warps,
        launch_pdl=True,
        num_stages=tiling.stages,
    )
    if parts > 1:
        add_stride = 0 if add is None else add.stride(0)
        _sum_parts_kernel[(rows, cdiv(outputs, SUM_BLOCK))](
            sums,
            add,
            out,
            parts,
            outputs,
            add_stride,
            out.stride(0),
            BLOCK_P=MAX_PARTS,
            BLOCK_N=SUM_BLOCK,
            num_warps=2,
            launch_pdl=True,
        )
    return out


@triton.jit(do_not_specialize=["rows", "scales_stride"])
def _fp8_gemm_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    add_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: int,
    outputs: int,
    inputs: int,
    part_inputs: int,
    x_stride: int,
    add_stride: int,
    out_stride: int,
    scales_stride: int,
    block_offset: int,
    SCALED_INPUTS: tl.constexpr,
    IN_PARTS: tl.constexpr,
    WAIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    await_inputs()
    band_tiles = BAND * tl.cdiv(outputs, BLOCK_N)
    first_block, tile = tl.program_id(0) // band_tiles * BAND, tl.program_id(0) % band_tiles
    band_blocks = tl.minimum(tl.cdiv(rows, BLOCK_M) - first_block, BAND)
    row = ((first_block + tile % band_blocks) * BLOCK_M + tl.arange(0, BLOCK_M))[None, :]
    output = (tile // band_blocks * BLOCK_N + tl.arange(0, BLOCK_N))[:, None]
    part = tl.program_id(1) if IN_PARTS else 0
    begin = part * part_inputs
    if SCALED_INPUTS is not None:
        begin -= block_offset
    length = tl.minimum(part_inputs, inputs - begin)

    # The weights are on the left: tensor cores take that side from registers, and want 64 rows or more of it.
    k = tl.arange(0, BLOCK_K)
    weight_ptrs = values_ptr + tl.minimum(output, outputs - 1).to(tl.int64) * inputs + begin + k[None, :]
    x_ptrs = x_ptr + row.to(tl.int64) * x_stride + begin + k[:, None]
    acc = tl.full((BLOCK_N, BLOCK_M), 0.0, tl.float32)
    if SCALED_INPUTS is None:
        for done in range(0, length, BLOCK_K):
            weights = tl.load(weight_ptrs + done, k[None, :] < length - done, 0.0)
            x = tl.load(x_ptrs + done, (k[:, None] < length - done) & (row < rows), 0.0)
            acc = dot(weights, x, acc, OPERAND)
            if WAIT:
                acc = finished(acc)
        acc *= tl.load(scales_ptr + output, output < outputs, 0.0)
    else:
        scale_ptrs = scales_ptr + tl.minimum(output, outputs - 1) * scales_stride
        for done in range(0, length, BLOCK_K):
            is_input = (k >= -begin - done) & (k < length - done)
            weights = tl.load(weight_ptrs + done, is_input[None, :], 0.0)
            x = tl.load(x_ptrs + done, is_input[:, None] & (row < rows), 0.0)
            acc += dot(weights, x, None, OPERAND) * tl.load(scale_ptrs + (part * part_inputs + done) // SCALED_INPUTS)

    inside = (row < rows) & (output < outputs)
    if add_ptr is not None:
        acc += tl.load(add_ptr + row.to(tl.int64) * add_stride + output, inside, 0.0).to(tl.float32)
    tl.store(out_ptr + (part * rows + row).to(tl.int64) * out_stride + output, acc, inside)


@triton.jit(do_not_specialize=["parts"])
def _sum_parts_kernel(
    sums_ptr: tl.tensor,
    add_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts: int,
    outputs: int,
    add_stride: int,
    out_stride: int,
    BLOCK_P: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    await_inputs()
    row, rows = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    output = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    part = tl.arange(0, BLOCK_P)[:, None]
    sum_ptrs = sums_ptr + (part * rows + row) * outputs + output[None, :]
    total = tl.sum(tl.load(sum_ptrs, (part < parts) & (output[None, :] < outputs), 0.0), 0)
    if add_ptr is not None:
        total += tl.load(add_ptr + row * add_stride + output, output < outputs, 0.0).to(tl.float32)
    tl.store(out_ptr + row * out_stride + output, total, output < outputs)
