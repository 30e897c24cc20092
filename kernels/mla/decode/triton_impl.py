"""In the Triton version of MLA decode, programs attend to parts of the context, and a second launch merges them.

The number of parts follows from shapes alone. Each sequence is divided among them on the device.

A run of drafts is one sequence to the first launch, with its tokens as further heads, which share each tile's reads.
That covers the rows which its first token sees. The merge adds the few that each later token sees beyond those.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.common.triton_common import (
    LOG2_E,
    await_inputs,
    cdiv,
    dot,
    has_ample_shared_memory,
    has_tensor_memory,
    heads_per_program,
    load_row_scale,
    multiprocessors,
    operand_type,
    padded,
    program_heads,
    softmax_step,
    uniform,
    widened,
)
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.registry.tuning import launch_config
from kimi_launch.kernels.registry.tuning_file import Config

MAX_PARTS = 128
MIN_PART_ROWS = 256  # a shorter part would cost more to merge than it saves
WIDE_TILE = 64  # heads, from which the products are `tcgen05` ones
LN_2 = tl.constexpr(math.log(2))


def mla_decode(
    query: Tensor,
    pages: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    latent: int,
    scale: float,
    row_scale: Tensor | None = None,
    runs: VerifyMetadata | None = None,
) -> tuple[Tensor, Tensor]:
    config = decode_config(query, pages, runs.longest if runs else 1)
    return attend_in_parts(query, pages, page_table, seq_lens, latent, scale, row_scale, runs, config)


def attend_in_parts(
    query: Tensor,
    pages: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    latent: int,
    scale: float,
    row_scale: Tensor | None,
    runs: VerifyMetadata | None,
    config: Config,
) -> tuple[Tensor, Tensor]:
    rows, heads, row_width = query.shape
    tokens_per_block = pages.shape[1]
    run_table, num_runs, run_rows, longest = (
        (runs.table, runs.table.shape[1], runs.tokens, runs.longest) if runs else (None, 0, 0, 1)
    )
    block_h, block_n = config["heads"], widened(config["rows"])
    head_blocks = cdiv(longest * heads, block_h)
    # Rounded down: a few programs over would make a wave of their own. A graph's empty runs do not count.
    busy = cdiv(run_rows, longest) * head_blocks + (rows - run_rows) * cdiv(heads, block_h)
    parts = config["programs_per_sm"] * multiprocessors(query.device) // busy
    parts = max(1, min(parts, cdiv(page_table.shape[1] * tokens_per_block, MIN_PART_ROWS), MAX_PARTS))

    part_out = query.new_empty(parts, rows, heads, latent, dtype=torch.float32)
    part_lse = query.new_empty(parts, rows, heads, dtype=torch.float32)
    inputs = query, pages, page_table, seq_lens, row_scale, run_table, part_out, part_lse
    numbers = *query.stride()[:2], pages.stride(0), page_table.stride(0), num_runs, run_rows, scale * LOG2_E
    sizes = {
        "HEADS": heads,
        "LATENT": latent,
        "ROPE": row_width - latent,
        "TOKENS_PER_BLOCK": tokens_per_block,
        "ROW_STRIDE": pages.stride(1),  # As a constant it spares a tile the registers for its rows' addresses.
        "BLOCK_L": padded(latent),
        "BLOCK_R": padded(row_width - latent),
    }
    _attend_part_kernel[head_blocks, parts, num_runs + rows - run_rows](
        *inputs,
        *numbers,
        **sizes,
        MIN_ROWS=MIN_PART_ROWS,
        BLOCK_H=block_h,
        BLOCK_N=block_n,
        OPERAND=operand_type(query.dtype),
        num_warps=config["warps"],
        num_stages=config["stages"],
        launch_pdl=True,
    )

    out = query.new_empty(rows, heads, latent)
    lse = query.new_empty(rows, heads, dtype=torch.float32)
    merged_heads = heads_per_program(heads)
    _merge_parts_kernel[rows, heads // merged_heads](
        *inputs,
        out,
        lse,
        *numbers,
        parts,
        **sizes,
        BLOCK_H=merged_heads,
        MAX_PARTS=MAX_PARTS,
        BLOCK_P=8,
        launch_pdl=True,
    )
    return out, lse


def decode_config(query: Tensor, pages: Tensor, longest_run: int) -> Config:
    rows, heads, row_width = query.shape
    heads *= longest_run
    is_fp32 = query.dtype == torch.float32
    # Against FP8 rows the queries are held in registers, where 32 heads of them do not fit.
    block_h = 16 if heads <= 16 or is_fp32 or pages.dtype == FP8 else 32
    # A wider tile would spill on Hopper, and also if its rows could lie in several pages.
    if block_h == 32 < heads and has_tensor_memory(query.device) and pages.shape[1] % 32 == 0:
        block_h = WIDE_TILE
    two_blocks_fit = has_ample_shared_memory(query.device) or pages.dtype == FP8 or not (is_fp32 or block_h > 16)
    return launch_config(
        "mla_verify" if longest_run > 1 else "mla_decode",
        (heads, row_width, query.element_size(), pages.element_size()),
        rows,
        programs_per_sm=2 if block_h == WIDE_TILE else 4,  # to even out ragged lengths
        heads=block_h,
        rows=16 if is_fp32 else 32,
        warps=4 if block_h == 16 and pages.dtype == torch.bfloat16 else 8,
        # Half of them go to the page table, which leaves two blocks of rows in flight, or one.
        stages=5 if two_blocks_fit else 3,
    )


@triton.jit
def load_row_parts(
    row_ptrs: tl.tensor,
    mask: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Loads the latent and the rotary entries of some queries or cached rows."""
    latent, rope = tl.arange(0, BLOCK_L)[None, :], tl.arange(0, BLOCK_R)[None, :]
    return (
        tl.load(row_ptrs + latent, mask & (latent < LATENT), 0.0),
        tl.load(row_ptrs + LATENT + rope, mask & (rope < ROPE), 0.0),
    )


_UNSPECIALISED = ["page_table_ptr", "seq_lens_ptr", "runs_ptr", "table_stride", "num_runs", "run_rows"]


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _attend_part_kernel(
    query_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    row_scale_ptr: tl.tensor | None,
    runs_ptr: tl.tensor | None,
    part_out_ptr: tl.tensor,
    part_lse_ptr: tl.tensor,
    query_stride: int,
    head_stride: int,
    page_stride: int,
    table_stride: int,
    num_runs: int,
    run_rows: int,
    scale: float,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    MIN_ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """Writes a part's base-2 log-sum-exp and its output. An empty part writes only -inf."""
    await_inputs()
    part, parts, sequence = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    first_row, tokens = run_rows + sequence - num_runs, 1
    if runs_ptr is not None:
        first_row = tl.load(runs_ptr + num_runs + sequence, sequence < num_runs, first_row)
        tokens = tl.load(runs_ptr + 2 * num_runs + sequence, sequence < num_runs, 1)
    if tl.program_id(0) * BLOCK_H >= tokens * HEADS:
        return
    first_row = first_row.to(tl.int64)
    head = tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]  # counted on through the run's tokens
    is_head = head < tokens * HEADS
    first_out = (part * (run_rows + tl.num_programs(2) - num_runs) + first_row) * HEADS

    length = uniform(tl.load(seq_lens_ptr + first_row))
    part_rows = tl.maximum(tl.cdiv(length, parts * BLOCK_N), tl.cdiv(MIN_ROWS, BLOCK_N)) * BLOCK_N
    begin = part * part_rows
    end = tl.minimum(begin + part_rows, length)
    if begin >= end:
        tl.store(part_lse_ptr + first_out + head, float("-inf"), is_head)
        return

    query_ptrs = query_ptr + (first_row + head // HEADS) * query_stride + head % HEADS * head_stride
    q_latent, q_rope = load_row_parts(query_ptrs, is_head, LATENT, ROPE, BLOCK_L, BLOCK_R)
    page_table_ptr += first_row * table_stride
    row_scale = load_row_scale(row_scale_ptr)
    scale *= row_scale

    acc = tl.full((BLOCK_H, BLOCK_L), 0.0, tl.float32)
    peak = tl.full((BLOCK_H, 1), float("-inf"), tl.float32)
    total = tl.full((BLOCK_H, 1), 0.0, tl.float32)
    for first in range(begin, end, BLOCK_N):
        cached = tl.arange(0, BLOCK_N) < end - first
        n = tl.minimum(tl.arange(0, BLOCK_N), end - first - 1)  # Rows past the end repeat the last, and so are finite.
        if TOKENS_PER_BLOCK % BLOCK_N == 0:  # The rows lie in one page.
            page = tl.load(page_table_ptr + first // TOKENS_PER_BLOCK).to(tl.int64)
            row_ptrs = pages_ptr + page * page_stride + first % TOKENS_PER_BLOCK * ROW_STRIDE + n * ROW_STRIDE
        else:
            page = tl.load(page_table_ptr + (first + n) // TOKENS_PER_BLOCK).to(tl.int64)
            row_ptrs = pages_ptr + page * page_stride + (first + n) % TOKENS_PER_BLOCK * ROW_STRIDE
        k_latent, k_rope = load_row_parts(row_ptrs[:, None], True, LATENT, ROPE, BLOCK_L, BLOCK_R)
        scores = dot(q_latent, tl.trans(k_latent), dot(q_rope, tl.trans(k_rope), None, OPERAND), OPERAND)
        scores = tl.where(cached[None, :], scores * scale, float("-inf"))
        acc, peak, total = softmax_step(scores, k_latent, acc, peak, total, OPERAND)

    # The compiler cannot see that these are as before, and so does not keep them in registers through the loop.
    head = uniform(tl.program_id(0) * BLOCK_H) + tl.arange(0, BLOCK_H)[:, None]
    is_head, latent = head < tokens * HEADS, tl.arange(0, BLOCK_L)[None, :]
    out_ptrs = part_out_ptr + first_out * LATENT + (head * LATENT + latent)
    tl.store(out_ptrs, acc * (row_scale / total), is_head & (latent < LATENT))
    tl.store(part_lse_ptr + first_out + head, peak + tl.log2(total), is_head)


@triton.jit
def _first_row_of_run(runs_ptr: tl.tensor, num_runs: int, row: tl.tensor) -> tl.tensor:
    """Returns -1 for a row that belongs to no run."""
    found = -1
    for first in range(0, num_runs, 256):
        run = first + tl.arange(0, 256)
        starts = tl.load(runs_ptr + num_runs + run, run < num_runs, 0)
        ends = starts + tl.load(runs_ptr + 2 * num_runs + run, run < num_runs, 0)
        found = tl.maximum(found, tl.max(tl.where((starts <= row) & (row < ends), starts, -1)))
    return found


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "parts"])
def _merge_parts_kernel(
    query_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    row_scale_ptr: tl.tensor | None,
    runs_ptr: tl.tensor | None,
    part_out_ptr: tl.tensor,
    part_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    query_stride: int,
    head_stride: int,
    page_stride: int,
    table_stride: int,
    num_runs: int,
    run_rows: int,
    scale: float,
    parts: int,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_H: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    await_inputs()
    token, head = tl.program_id(0).to(tl.int64), program_heads(1, BLOCK_H)
    row, part_stride = token * HEADS + head, tl.num_programs(0).to(tl.int64) * HEADS
    written_parts = parts
    if runs_ptr is not None:
        first_row = tl.where(token < run_rows, _first_row_of_run(runs_ptr, num_runs, token), token)
        written_parts = tl.where(first_row < 0, 0, parts)

    acc, peak, total = merge_parts(
        part_out_ptr, part_lse_ptr, row, part_stride, written_parts, LATENT, BLOCK_L, MAX_PARTS, BLOCK_P
    )
    if runs_ptr is not None:
        begin = tl.where(first_row < 0, 0, tl.load(seq_lens_ptr + tl.maximum(first_row, 0)))
        acc, peak, total = attend_to_few_rows(
            query_ptr + token * query_stride + head * head_stride,
            pages_ptr,
            page_table_ptr + token * table_stride,
            row_scale_ptr,
            begin,
            tl.load(seq_lens_ptr + token),
            page_stride,
            scale,
            acc,
            peak,
            total,
            LATENT,
            ROPE,
            TOKENS_PER_BLOCK,
            ROW_STRIDE,
            BLOCK_L,
            BLOCK_R,
            BLOCK_P,
        )
    store_merged(out_ptr, lse_ptr, row, acc, peak, total, LATENT, BLOCK_L)


@triton.jit
def merge_parts(
    part_out_ptr: tl.tensor,
    part_lse_ptr: tl.tensor,
    row: tl.tensor,
    part_stride: tl.tensor,
    parts: tl.tensor,
    LATENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns one head's online softmax over its parts, whose output is the sum of the rows of `acc / total`."""
    every_part = tl.arange(0, MAX_PARTS)[:, None]
    every_lse = tl.load(part_lse_ptr + every_part * part_stride + row, every_part < parts, float("-inf"))
    used_parts = tl.max(tl.where(every_lse == float("-inf"), 0, every_part + 1))
    peak = tl.max(every_lse, -2, keep_dims=True)
    total = tl.sum(tl.exp2(every_lse - tl.where(used_parts > 0, peak, 0.0)), -2, keep_dims=True)

    latent = tl.arange(0, BLOCK_L)[None, :]
    acc = tl.full((BLOCK_P, BLOCK_L), 0.0, tl.float32)
    for first in range(0, used_parts, BLOCK_P):
        part = first + tl.arange(0, BLOCK_P)[:, None]
        used = part < used_parts
        part_row = part * part_stride + row
        weight = tl.exp2(tl.load(part_lse_ptr + part_row, used, float("-inf")) - peak)
        acc += weight * tl.load(part_out_ptr + part_row * LATENT + latent, used & (latent < LATENT), 0.0)
    return acc, peak, total


@triton.jit
def attend_to_few_rows(
    query_ptrs: tl.tensor,
    pages_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    row_scale_ptr: tl.tensor | None,
    begin: tl.tensor,
    end: tl.tensor,
    page_stride: int,
    scale: float,
    acc: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Folds some cached rows into one head's online softmax, whose output is the sum of the rows of `acc / total`."""
    q_latent, q_rope = load_row_parts(query_ptrs, True, LATENT, ROPE, BLOCK_L, BLOCK_R)
    row_scale = load_row_scale(row_scale_ptr)
    for first in range(begin, end, BLOCK_P):
        position = first + tl.arange(0, BLOCK_P)[:, None]
        cached = position < end
        page = tl.load(entries_ptr + position // TOKENS_PER_BLOCK, cached, 0)
        row_ptrs = pages_ptr + page.to(tl.int64) * page_stride + position % TOKENS_PER_BLOCK * ROW_STRIDE
        k_latent, k_rope = load_row_parts(row_ptrs, cached, LATENT, ROPE, BLOCK_L, BLOCK_R)
        values = k_latent.to(tl.float32) * row_scale
        scores = tl.sum(q_latent.to(tl.float32) * values, -1, keep_dims=True)
        scores += tl.sum(q_rope.to(tl.float32) * k_rope.to(tl.float32), -1, keep_dims=True) * row_scale
        scores = tl.where(cached, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, -2, keep_dims=True))
        shrink, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
        acc, total = acc * shrink + weights * values, total * shrink + tl.sum(weights, -2, keep_dims=True)
        peak = new_peak
    return acc, peak, total


@triton.jit
def store_merged(
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    row: tl.tensor,
    acc: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    LATENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
) -> None:
    total = tl.where(total == 0, 1.0, total)  # With no rows the output is zero, and the peak -inf.
    latent = tl.arange(0, BLOCK_L)[None, :]
    # A scalar pointer cannot store a tile.
    tl.store(lse_ptr + row + tl.full((1, 1), 0, tl.int32), (peak + tl.log2(total)) * LN_2)
    tl.store(out_ptr + row * LATENT + latent, tl.sum(acc, -2, keep_dims=True) / total, latent < LATENT)
