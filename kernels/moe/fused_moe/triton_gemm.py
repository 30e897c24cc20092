"""The grouped GEMM multiplies each sorted row by its expert's matrix, plain, MXFP4 or NVFP4.

Only the device knows how many rows are this rank's, so a fixed number of programs shares out the tiles
that exist.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.triton_common import (
    INTERPRETED,
    activate,
    await_inputs,
    cdiv,
    dot,
    finished,
    has_ample_shared_memory,
    has_tensor_memory,
    operand_type,
    padded,
    uniform,
    unpacks_fp4,
    widened,
)
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from kimi_launch.kernels.moe.fused_moe.triton_mxfp8 import GROUP, Rows, store_rows
from kimi_launch.kernels.moe.fused_moe.triton_nvfp4 import NV_GROUP, SHORTFALL, unpack_nvfp4
from kimi_launch.kernels.moe.fused_moe.triton_sort import SortedPairs
from kimi_launch.kernels.registry.expert_kernels import NVFP4_GROUP
from kimi_launch.kernels.registry.support import MXFP4_GROUP
from kimi_launch.kernels.registry.tuning import launch_config
from kimi_launch.kernels.registry.tuning_file import size_class

MAX_PROGRAMS = 1024
BLOCK_N = 128  # rows of a weight matrix
LONG_STEP = tl.constexpr(256)  # inputs, with which a thread copies four bytes of scales or more


class Tiling(NamedTuple):
    """A tiling gives the sides of the grouped GEMM's tiles, and its launch options."""

    rows: int
    inputs: int
    warps: int
    stages: int
    overlap: int = 1  # 1: a product may still be running while the next MXFP4 weights are unpacked


def choose_tiling(tokens: int, matrices: ExpertMatrices, dtype: torch.dtype) -> Tiling:
    default = _default_tiling(2 * size_class(tokens), matrices, dtype)  # the middle of the class
    shape: tuple[int, ...] = (*matrices.values.shape, matrices.values.element_size(), dtype.itemsize)
    if matrices.format == "nvfp4":  # Its values have the shape of MXFP4's, but it is tuned apart.
        shape = NVFP4_GROUP, *shape
    return Tiling(**launch_config("experts", shape, tokens, **default._asdict()))


def _default_tiling(tokens: int, matrices: ExpertMatrices, dtype: torch.dtype) -> Tiling:
    """Few rows are bound by reading the weights, and many by multiplying them."""
    # Experts are spread so that a rank holds about one of each token's choices.
    rows_per_expert = tokens / len(matrices.values)
    if dtype == torch.float32:
        return Tiling(rows=16, inputs=32, warps=8, stages=2)
    if dtype == torch.uint8:  # MXFP8
        rows = 16 if rows_per_expert <= 12 else 64 if rows_per_expert <= 48 else 128
        return Tiling(rows, 256, warps=4 if rows < 128 else 8, stages=3)
    is_mxfp4, device = matrices.format == "mxfp4", matrices.values.device
    if rows_per_expert <= 12:
        if not is_mxfp4:
            return Tiling(16, 128, warps=4, stages=3)
        # Long steps and few warps spend the fewest instructions on a byte. Unpacked by hand, so many would spill.
        return Tiling(16, 256, warps=4, stages=3) if unpacks_fp4(device) else Tiling(16, 128, 8, 4)
    if rows_per_expert <= 48 and is_mxfp4 and has_tensor_memory(device):
        return Tiling(64, 128, warps=4, stages=3)
    inputs = 128 if is_mxfp4 or has_ample_shared_memory(device) else 64
    return Tiling(rows=64 if rows_per_expert <= 48 else 128, inputs=inputs, warps=8, stages=3)


def matrix_pointers(matrices: ExpertMatrices) -> tuple[torch.Tensor | None, ...]:
    """Returns a kernel's arguments for the values, the scales and the global scales. A format may lack the last two."""
    tensors = matrices.values, matrices.scales, matrices.global_scales
    return tuple(None if each is None else each.contiguous() for each in tensors)


def block_k(inputs: int, tiling: Tiling) -> int:
    return min(padded(inputs, 2 * MXFP4_GROUP), widened(tiling.inputs))


def tile_launch(x: Rows, matrices: ExpertMatrices, rows: int, tiling: Tiling) -> tuple[int, dict[str, Any]]:
    """Returns the number of programs for a grouped GEMM of so many rows, and its constants and launch options."""
    (experts, outputs, _), inputs = matrices.values.shape, x.values.shape[1]
    block_m = min(widened(tiling.rows), padded(rows, tiling.rows))
    most_tiles = min(rows, rows // block_m + experts) * cdiv(outputs, BLOCK_N)
    return min(most_tiles, MAX_PROGRAMS), {
        "FORMAT": matrices.format,
        "EXPERTS": experts,
        "OUTPUTS": outputs,
        "INPUTS": inputs,
        "WAIT": not (tiling.overlap or INTERPRETED),
        "BLOCK_E": padded(experts),
        "BLOCK_M": block_m,
        "BLOCK_N": BLOCK_N,
        "BLOCK_K": block_k(inputs, tiling),
        "OPERAND": operand_type(x.values.dtype),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        "launch_pdl": True,
    }


def grouped_gemm(
    x: Rows,
    matrices: ExpertMatrices,
    order: SortedPairs,
    out: Rows,
    tiling: Tiling,
    activation: Activation | None = None,
) -> None:
    """Fills `out` with the products of the first sorted rows.

    With an activation, `x` has a row for each token and the matrices hold gate and up rows.
    Without one, the rows of `x` are those of `out`.
    """
    rows = len(out.values)
    programs, options = tile_launch(x, matrices, rows, tiling)
    gate_cap, up_cap = (activation and activation.soft_caps) or (None, None)
    _grouped_gemm_kernel[(programs,)](
        *x,
        *matrix_pointers(matrices),
        order.bounds,
        order.token_of_row,
        *out,
        rows,
        x.values.stride(0),
        GATED=activation is not None,
        GATE_CAP=gate_cap,
        UP_CAP=up_cap,
        **options,
    )


@triton.jit
def _unpack_mxfp4(packed: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Unpacks [rows, inputs / 2] bytes and [rows, inputs / 32] scales to FP32 [rows, inputs]."""
    codes = tl.join(packed & 15, packed >> 4).to(tl.uint16)
    codes = tl.reshape(codes, (scales.shape[0], scales.shape[1], GROUP))
    # Placed in an FP16, a code's sign, exponent and mantissa bits give its value divided by 2^14.
    values = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    factors = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(values * factors[:, :, None], (packed.shape[0], 2 * packed.shape[1]))


@triton.jit
def _load_before(row_ptrs: tl.tensor, column: tl.tensor, END: tl.constexpr, ALL_BEFORE: tl.constexpr) -> tl.tensor:
    """Loads these columns, with zeros from `END` on. The compiler does not drop a mask that is always true."""
    return tl.load(row_ptrs + column) if ALL_BEFORE else tl.load(row_ptrs + column, column < END, 0.0)


@triton.jit
def _multiply(
    x_ptrs: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weight_row: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    WAIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    """Returns these rows of `x`, [m, 1], times these rows of the weights, [n, 1], as FP32 [m, n]."""
    EVEN: tl.constexpr = INPUTS % BLOCK_K == 0
    # A short step's scales are too narrow for the compiler's asynchronous copies, so they are fetched a step ahead.
    AHEAD: tl.constexpr = BLOCK_K < LONG_STEP or not EVEN
    SCALED: tl.constexpr = NV_GROUP if FORMAT == "nvfp4" else GROUP  # inputs that share a scale
    if FORMAT != "plain":
        group = tl.arange(0, BLOCK_K // SCALED)[None, :]
        scale_ptrs = scales_ptr + weight_row * (INPUTS // SCALED)
        if AHEAD:
            next_scales = _load_before(scale_ptrs, group, INPUTS // SCALED, EVEN)

    acc = tl.full((x_ptrs.shape[0], weight_row.shape[0]), 0.0, tl.float32)
    for step in range((INPUTS + BLOCK_K - 1) // BLOCK_K):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        x = _load_before(x_ptrs, k, INPUTS, EVEN)
        if FORMAT == "plain":
            acc = dot(x, tl.trans(_load_before(values_ptr + weight_row * INPUTS, k, INPUTS, EVEN)), acc, OPERAND)
        else:
            if AHEAD:
                scales = next_scales
                next_scales = _load_before(
                    scale_ptrs, (step + 1) * (BLOCK_K // SCALED) + group, INPUTS // SCALED, False
                )
            else:
                scales = tl.load(scale_ptrs + step * (BLOCK_K // SCALED) + group)
            if FORMAT == "nvfp4":
                word = step * (BLOCK_K // 8) + tl.arange(0, BLOCK_K // 8)[None, :]
                word_ptrs = values_ptr.to(tl.pointer_type(tl.uint32)) + weight_row * (INPUTS // 8)
                words = _load_before(word_ptrs, word, INPUTS // 8, EVEN)
                acc = dot(x, tl.trans(unpack_nvfp4(words, scales, OPERAND)), acc, OPERAND)
            else:
                byte = step * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[None, :]
                packed = _load_before(values_ptr + weight_row * (INPUTS // 2), byte, INPUTS // 2, EVEN)
                if x.dtype == tl.bfloat16:
                    # With the weights on the left instead, Triton stops pipelining the loads of `x`.
                    acc = tl.dot_scaled(x, None, "bf16", tl.trans(packed), scales, "e2m1", acc, fast_math=True)
                else:
                    acc = dot(x, tl.trans(_unpack_mxfp4(packed, scales)), acc, OPERAND)
            if WAIT and x.dtype == tl.bfloat16:
                acc = finished(acc)
    return acc


@triton.jit
def _multiply_mxfp8(
    x_ptrs: tl.tensor,
    x_scale_ptrs: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weight_row: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Does the same for MXFP8 rows. Tensor cores apply the scales, and want the side of 128 rows on the left."""
    EVEN: tl.constexpr = INPUTS % BLOCK_K == 0
    acc = tl.full((weight_row.shape[0], x_ptrs.shape[0]), 0.0, tl.float32)
    for step in range((INPUTS + BLOCK_K - 1) // BLOCK_K):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        byte = step * (BLOCK_K // 2) + tl.arange(0, BLOCK_K // 2)[None, :]
        group = step * (BLOCK_K // GROUP) + tl.arange(0, BLOCK_K // GROUP)[None, :]
        packed = _load_before(values_ptr + weight_row * (INPUTS // 2), byte, INPUTS // 2, EVEN)
        scales = _load_before(scales_ptr + weight_row * (INPUTS // GROUP), group, INPUTS // GROUP, EVEN)
        x = _load_before(x_ptrs, k, INPUTS, EVEN)
        x_scales = _load_before(x_scale_ptrs, group, INPUTS // GROUP, EVEN)
        acc = tl.dot_scaled(packed, scales, "e2m1", tl.trans(x), x_scales, "e4m3", acc)
    return tl.trans(acc)


@triton.jit
def _product(
    x_ptrs: tl.tensor,
    x_scales_ptr: tl.tensor,
    x_row: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weight_row: tl.tensor,
    FORMAT: tl.constexpr,
    INPUTS: tl.constexpr,
    WAIT: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    if x_scales_ptr is None:
        product = _multiply(x_ptrs, values_ptr, scales_ptr, weight_row, FORMAT, INPUTS, WAIT, BLOCK_K, OPERAND)
    else:
        x_scale_ptrs = x_scales_ptr + x_row * (INPUTS // GROUP)
        product = _multiply_mxfp8(x_ptrs, x_scale_ptrs, values_ptr, scales_ptr, weight_row, INPUTS, BLOCK_K)
    return product


@triton.jit
def gated_tile(
    x_ptrs: tl.tensor,
    x_scales_ptr: tl.tensor,
    x_row: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_scales_ptr: tl.tensor,
    expert: tl.tensor,
    first_column: tl.tensor,
    FORMAT: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    WAIT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    """Returns `BLOCK_N // 2` columns of an expert's activations. Those past the edge repeat the last."""
    n = tl.arange(0, BLOCK_N)
    n = tl.minimum(first_column + n // 2, WIDTH - 1) + n % 2 * WIDTH  # gate and up rows in turn
    weight_row = tl.cast(expert, tl.int64) * 2 * WIDTH + n[:, None]
    both = _product(
        x_ptrs, x_scales_ptr, x_row, values_ptr, scales_ptr, weight_row, FORMAT, INPUTS, WAIT, BLOCK_K, OPERAND
    )
    gate, up = tl.split(tl.reshape(both, (x_ptrs.shape[0], BLOCK_N // 2, 2)))
    if FORMAT == "nvfp4":
        gate *= SHORTFALL * tl.load(global_scales_ptr + 2 * expert)
        up *= SHORTFALL * tl.load(global_scales_ptr + 2 * expert + 1)
    return activate(gate, up, GATE_CAP, UP_CAP)


@triton.jit
def plain_tile(
    x_ptrs: tl.tensor,
    x_scales_ptr: tl.tensor,
    x_row: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_scales_ptr: tl.tensor,
    expert: tl.tensor,
    first_column: tl.tensor,
    FORMAT: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    WAIT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tensor:
    """Returns `BLOCK_N` columns of an expert's product. Those past the edge repeat the last."""
    n = tl.minimum(first_column + tl.arange(0, BLOCK_N), WIDTH - 1)
    weight_row = tl.cast(expert, tl.int64) * WIDTH + n[:, None]
    product = _product(
        x_ptrs, x_scales_ptr, x_row, values_ptr, scales_ptr, weight_row, FORMAT, INPUTS, WAIT, BLOCK_K, OPERAND
    )
    if FORMAT == "nvfp4":
        product *= SHORTFALL * tl.load(global_scales_ptr + expert)
    return product


@triton.jit
def count_row_blocks(
    bounds_ptr: tl.tensor, end_row: int, EXPERTS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tensor:
    """Returns how many blocks of rows each expert has before `end_row`."""
    experts = tl.arange(0, BLOCK_E)
    begins = tl.load(bounds_ptr + experts, experts < EXPERTS, 0)
    ends = tl.minimum(tl.load(bounds_ptr + experts + 1, experts < EXPERTS, 0), end_row)
    return (tl.maximum(ends - begins, 0) + BLOCK_M - 1) // BLOCK_M


@triton.jit
def find_tile(
    tile: tl.tensor,
    row_blocks: tl.tensor,
    bounds_ptr: tl.tensor,
    end_row: int,
    COLUMN_BLOCKS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns a tile's expert, its rows as [m, 1], the end of that expert's rows, and its block of columns."""
    before = tl.cumsum(row_blocks, 0) * COLUMN_BLOCKS <= tile
    expert = tl.sum(before.to(tl.int32))
    own_tile = tile - tl.sum(tl.where(before, row_blocks, 0)) * COLUMN_BLOCKS
    begin = tl.load(bounds_ptr + expert)
    end = tl.minimum(tl.load(bounds_ptr + expert + 1), end_row)
    own_blocks = (end - begin + BLOCK_M - 1) // BLOCK_M
    # Neighbouring programs take the same weights, which then come from L2.
    row = begin + own_tile % own_blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    return expert, row, end, own_tile // own_blocks


@triton.jit(do_not_specialize=["end_row"])
def _grouped_gemm_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    global_scales_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    token_of_row_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_scales_ptr: tl.tensor,
    end_row: int,
    x_stride: int,
    GATED: tl.constexpr,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    FORMAT: tl.constexpr,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    WAIT: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    BLOCK_W: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + BLOCK_W - 1) // BLOCK_W
    await_inputs()
    row_blocks = count_row_blocks(bounds_ptr, end_row, EXPERTS, BLOCK_E, BLOCK_M)

    for tile in range(tl.program_id(0), uniform(tl.sum(row_blocks)) * COLUMN_BLOCKS, tl.num_programs(0)):
        expert, row, end, column_block = find_tile(tile, row_blocks, bounds_ptr, end_row, COLUMN_BLOCKS, BLOCK_M)
        first_column = column_block * BLOCK_W
        # Rows and columns past the edge repeat the last one, so that the inner loop needs no masks for them.
        x_row = tl.minimum(row, end - 1)
        if GATED:
            x_row = tl.load(token_of_row_ptr + x_row)
        x_row = x_row.to(tl.int64)
        at = x_ptr + x_row * x_stride, x_scales_ptr, x_row, values_ptr, scales_ptr, global_scales_ptr, expert
        if GATED:
            out = gated_tile(
                *at, first_column, FORMAT, GATE_CAP, UP_CAP, WIDTH, INPUTS, WAIT, BLOCK_N, BLOCK_K, OPERAND
            )
        else:
            out = plain_tile(*at, first_column, FORMAT, WIDTH, INPUTS, WAIT, BLOCK_N, BLOCK_K, OPERAND)
        store_rows(out_ptr, out_scales_ptr, row.to(tl.int64), row < end, first_column, out, WIDTH)
