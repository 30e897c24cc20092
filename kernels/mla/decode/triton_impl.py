"""In the Triton version of MLA decode, programs attend to parts of the context, and a second launch merges them.

The number of parts follows from shapes alone. Each sequence is divided among them on the device.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import (
    LOG2_E,
    cdiv,
    dot,
    has_ample_shared_memory,
    heads_per_program,
    load_row_scale,
    multiprocessors,
    operand_type,
    padded,
    program_heads,
    softmax_step,
    widened,
)
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.registry.tuning import launch_config
from kimi_launch.kernels.registry.tuning_file import Config

MAX_PARTS = 128
MIN_PART_ROWS = 256  # a shorter part would cost more to merge than it saves
LN_2 = tl.constexpr(math.log(2))


def mla_decode(
    query: Tensor,
    pages: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    latent: int,
    scale: float,
    row_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    sequences, heads, row_width = query.shape
    tokens_per_block = pages.shape[1]
    config = _config(query, pages)
    block_h = config["heads"]
    head_blocks = cdiv(heads, block_h)
    longest = page_table.shape[1] * tokens_per_block
    # Rounded down: a few programs over would make a wave of their own.
    parts = config["programs_per_sm"] * multiprocessors(query.device) // (sequences * head_blocks)
    parts = max(1, min(parts, cdiv(longest, MIN_PART_ROWS), MAX_PARTS))

    part_out = query.new_empty(sequences, heads, parts, latent, dtype=torch.float32)
    part_lse = query.new_empty(sequences, heads, parts, dtype=torch.float32)
    sizes = {"HEADS": heads, "LATENT": latent, "BLOCK_L": padded(latent)}
    _attend_part_kernel[head_blocks, parts, sequences](
        query,
        pages,
        page_table,
        seq_lens,
        row_scale,
        part_out,
        part_lse,
        *query.stride()[:2],
        *pages.stride()[:2],
        page_table.stride(0),
        scale * LOG2_E,
        **sizes,
        ROPE=row_width - latent,
        TOKENS_PER_BLOCK=tokens_per_block,
        MIN_ROWS=MIN_PART_ROWS,
        BLOCK_H=block_h,
        BLOCK_R=padded(row_width - latent),
        BLOCK_N=widened(config["rows"]),
        OPERAND=operand_type(query.dtype),
        num_warps=config["warps"],
        num_stages=config["stages"],
    )

    out = query.new_empty(sequences, heads, latent)
    lse = query.new_empty(sequences, heads, dtype=torch.float32)
    merged_heads = heads_per_program(heads)
    _merge_parts_kernel[sequences, heads // merged_heads](
        part_out, part_lse, out, lse, parts, **sizes, BLOCK_H=merged_heads, MAX_PARTS=MAX_PARTS, BLOCK_P=8
    )
    return out, lse


def _config(query: Tensor, pages: Tensor) -> Config:
    sequences, heads, row_width = query.shape
    is_fp32 = query.dtype == torch.float32
    # Against FP8 rows the queries are held in registers, where 32 heads of them do not fit.
    block_h = 16 if heads <= 16 or is_fp32 or pages.dtype == FP8 else 32
    two_blocks_fit = has_ample_shared_memory(query.device) or pages.dtype == FP8 or not (is_fp32 or block_h > 16)
    return launch_config(
        "mla_decode",
        (heads, row_width, query.element_size(), pages.element_size()),
        sequences,
        programs_per_sm=4,  # to even out ragged lengths
        heads=block_h,
        rows=16 if is_fp32 else 32,
        warps=4 if block_h == 16 and pages.dtype == torch.bfloat16 else 8,
        # Half of them go to the page table, which leaves two blocks of rows in flight, or one.
        stages=5 if two_blocks_fit else 3,
    )


@triton.jit(do_not_specialize=["page_table_ptr", "seq_lens_ptr", "table_stride"])
def _attend_part_kernel(
    query_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    row_scale_ptr: tl.tensor | None,
    part_out_ptr: tl.tensor,
    part_lse_ptr: tl.tensor,
    query_stride: int,
    head_stride: int,
    page_stride: int,
    row_stride: int,
    table_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    ROPE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    MIN_ROWS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """Writes a part's base-2 log-sum-exp and its output. An empty part writes only -inf."""
    head = tl.program_id(0).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    part, parts = tl.program_id(1), tl.num_programs(1)
    sequence = tl.program_id(2).to(tl.int64)
    is_head = head < HEADS
    out_row = (sequence * HEADS + head) * parts + part

    length = tl.load(seq_lens_ptr + sequence)
    part_rows = tl.maximum(tl.cdiv(length, parts * BLOCK_N) * BLOCK_N, MIN_ROWS)
    begin = part * part_rows
    end = tl.minimum(begin + part_rows, length)
    if begin >= end:
        tl.store(part_lse_ptr + out_row, float("-inf"), is_head)
        return

    latent, rope = tl.arange(0, BLOCK_L)[None, :], tl.arange(0, BLOCK_R)[None, :]
    query_ptrs = query_ptr + sequence * query_stride + head * head_stride
    q_latent = tl.load(query_ptrs + latent, is_head & (latent < LATENT), 0.0)
    q_rope = tl.load(query_ptrs + LATENT + rope, is_head & (rope < ROPE), 0.0)

    row_scale = load_row_scale(row_scale_ptr)
    scale *= row_scale

    acc = tl.full((BLOCK_H, BLOCK_L), 0.0, tl.float32)
    peak = tl.full((BLOCK_H, 1), float("-inf"), tl.float32)
    total = tl.full((BLOCK_H, 1), 0.0, tl.float32)
    for first in range(begin, end, BLOCK_N):
        position = first + tl.arange(0, BLOCK_N)
        cached = position < end
        page = tl.load(page_table_ptr + sequence * table_stride + position // TOKENS_PER_BLOCK, cached, 0)
        row_ptrs = (pages_ptr + page.to(tl.int64) * page_stride + position % TOKENS_PER_BLOCK * row_stride)[:, None]
        k_latent = tl.load(row_ptrs + latent, cached[:, None] & (latent < LATENT), 0.0)
        k_rope = tl.load(row_ptrs + LATENT + rope, cached[:, None] & (rope < ROPE), 0.0)
        scores = dot(q_latent, tl.trans(k_latent), dot(q_rope, tl.trans(k_rope), None, OPERAND), OPERAND)
        scores = tl.where(cached[None, :], scores * scale, float("-inf"))
        acc, peak, total = softmax_step(scores, k_latent, acc, peak, total, OPERAND)

    tl.store(part_out_ptr + out_row * LATENT + latent, acc / total * row_scale, is_head & (latent < LATENT))
    tl.store(part_lse_ptr + out_row, peak + tl.log2(total), is_head)


@triton.jit(do_not_specialize=["parts"])
def _merge_parts_kernel(
    part_out_ptr: tl.tensor,
    part_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    parts: int,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_H: tl.constexpr,
    MAX_PARTS: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * HEADS + program_heads(1, BLOCK_H)
    latent = tl.arange(0, BLOCK_L)[None, :]

    every_part = tl.arange(0, MAX_PARTS)[:, None]
    every_lse = tl.load(part_lse_ptr + row * parts + every_part, every_part < parts, float("-inf"))
    used_parts = tl.max(tl.where(every_lse == float("-inf"), 0, every_part + 1))
    peak = tl.where(used_parts > 0, tl.max(every_lse, -2, keep_dims=True), 0.0)
    total = tl.where(used_parts > 0, tl.sum(tl.exp2(every_lse - peak), -2, keep_dims=True), 1.0)
    lse = tl.where(used_parts > 0, (peak + tl.log2(total)) * LN_2, float("-inf"))
    tl.store(lse_ptr + row + tl.full((1, 1), 0, tl.int32), lse)  # a scalar pointer cannot store a tile

    acc = tl.full((BLOCK_P, BLOCK_L), 0.0, tl.float32)
    for first in range(0, used_parts, BLOCK_P):
        part = first + tl.arange(0, BLOCK_P)[:, None]
        used = part < used_parts
        part_row = row * parts + part
        weight = tl.exp2(tl.load(part_lse_ptr + part_row, used, float("-inf")) - peak)
        acc += weight * tl.load(part_out_ptr + part_row * LATENT + latent, used & (latent < LATENT), 0.0)
    tl.store(out_ptr + row * LATENT + latent, tl.sum(acc, -2, keep_dims=True) / total, latent < LATENT)
