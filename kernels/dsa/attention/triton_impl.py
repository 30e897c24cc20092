"""The Triton version of sparse MLA is MLA decode over gathered rows.

A large batch takes one launch. In a small one, programs attend to parts of a token's rows, and a second launch merges
them. On a GPU a program has one token; in the interpreter it has a stack of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import (
    LOG2_E,
    await_inputs,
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
    uniform,
    widened,
)
from kimi_launch.kernels.dsa.types import Selection
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.mla.decode.triton_impl import LN_2, load_row_parts, merge_parts, store_merged
from kimi_launch.kernels.registry.dsa_sizes import MAX_PARTS, attention_head_tile, attention_parts

NO_PEAK = tl.constexpr(torch.finfo(torch.float32).min)  # finite, so that a block with no rows changes nothing


def sparse_mla(
    query: Tensor, pages: Tensor, selection: Selection, latent: int, scale: float, row_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    (tokens, heads, row_width), top_k, is_fp32 = query.shape, selection.rows.shape[1], query.dtype == torch.float32
    block_t, block_h = widened(1), attention_head_tile(heads, query.element_size(), pages.element_size())
    head_blocks = cdiv(heads, block_h)
    parts = attention_parts(tokens * head_blocks, top_k, multiprocessors(query.device))
    out, lse = query.new_empty(tokens, heads, latent), query.new_empty(tokens, heads, dtype=torch.float32)
    part_out, part_lse = (out, lse) if parts == 1 else (lse.new_empty(parts, *each.shape) for each in (out, lse))
    two_blocks_fit = has_ample_shared_memory(query.device) or pages.dtype == FP8 or not (is_fp32 or block_h > 16)
    _attend_kernel[head_blocks * cdiv(tokens, block_t), parts](
        query,
        pages,
        *selection,
        row_scale,
        part_out,
        part_lse,
        *query.stride()[:2],
        selection.rows.stride(0),
        tokens,
        scale * LOG2_E,
        HEADS=heads,
        LATENT=latent,
        ROPE=row_width - latent,
        IN_PARTS=parts > 1,
        BLOCK_T=block_t,
        BLOCK_H=block_h,
        BLOCK_N=min(widened(16 if is_fp32 else 32), padded(top_k)),
        BLOCK_L=padded(latent),
        BLOCK_R=padded(row_width - latent),
        OPERAND=operand_type(query.dtype),
        num_warps=4 if block_h == 16 and pages.dtype == torch.bfloat16 else 8,
        num_stages=5 if two_blocks_fit else 3,  # Half of them go to the rows' numbers.
        launch_pdl=True,
    )
    if parts > 1:
        merged_heads = heads_per_program(heads)
        _merge_parts_kernel[tokens, heads // merged_heads](
            part_out,
            part_lse,
            out,
            lse,
            parts,
            HEADS=heads,
            LATENT=latent,
            BLOCK_L=padded(latent),
            BLOCK_H=merged_heads,
            MAX_PARTS=MAX_PARTS,
            BLOCK_P=8,
            launch_pdl=True,
        )
    return out, lse


@triton.jit(do_not_specialize=["rows_ptr", "counts_ptr", "tokens"])
def _attend_kernel(
    query_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    row_scale_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    query_stride: int,
    head_stride: int,
    rows_stride: int,
    tokens: int,
    scale: float,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    IN_PARTS: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """Writes an output and its log-sum-exp, which is in base 2 for a part. A token's programs are neighbours."""
    await_inputs()
    HEAD_BLOCKS: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    token = (tl.program_id(0) // HEAD_BLOCKS).to(tl.int64) * BLOCK_T
    acc = tl.full((BLOCK_H, BLOCK_L), 0.0, tl.float32)
    if BLOCK_T > 1:
        token = tl.minimum(token + tl.arange(0, BLOCK_T)[:, None, None], tokens - 1)
        acc = tl.full((BLOCK_T, BLOCK_H, BLOCK_L), 0.0, tl.float32)
    count = tl.load(counts_ptr + token)
    most = tl.max(count) if BLOCK_T > 1 else uniform(count)
    part_rows = tl.cdiv(most, tl.num_programs(1) * BLOCK_N) * BLOCK_N
    begin = tl.program_id(1) * part_rows

    head = tl.program_id(0) % HEAD_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    query_ptrs = query_ptr + token * query_stride + head * head_stride
    q_latent, q_rope = load_row_parts(query_ptrs, head < HEADS, LATENT, ROPE, BLOCK_L, BLOCK_R)
    rows_ptr += token * rows_stride
    row_scale = load_row_scale(row_scale_ptr)
    scale *= row_scale

    peak = tl.full((BLOCK_H, 1), NO_PEAK, tl.float32)
    total = tl.full((BLOCK_H, 1), 0.0, tl.float32)
    for first in range(begin, tl.minimum(begin + part_rows, most), BLOCK_N):
        place = first + tl.arange(0, BLOCK_N)
        # Places past the count repeat the last row, and so are finite. Only in a stack can a token have none.
        row = tl.load(rows_ptr + tl.minimum(place[:, None], tl.maximum(count - 1, 0))).to(tl.int64)
        has_rows = count > 0 if BLOCK_T > 1 else True
        k_latent, k_rope = load_row_parts(pages_ptr + row * (LATENT + ROPE), has_rows, LATENT, ROPE, BLOCK_L, BLOCK_R)
        scores = dot(q_latent, tl.trans(k_latent), dot(q_rope, tl.trans(k_rope), None, OPERAND), OPERAND)
        scores = tl.where(place[None, :] < count, scores * scale, float("-inf"))
        acc, peak, total = softmax_step(scores, k_latent, acc, peak, total, OPERAND)

    # The compiler cannot see that these are as before, and so does not keep them in registers through the loop.
    head = uniform(tl.program_id(0) % HEAD_BLOCKS * BLOCK_H) + tl.arange(0, BLOCK_H)[:, None]
    first_out, latent = (tl.program_id(1) * tokens + token) * HEADS, tl.arange(0, BLOCK_L)[None, :]
    is_empty, total = total == 0, tl.where(total == 0, 1.0, total)
    out_ptrs = out_ptr + first_out * LATENT + (head * LATENT + latent)
    tl.store(out_ptrs, acc * (row_scale / total), (head < HEADS) & (latent < LATENT))
    lse = tl.where(is_empty, float("-inf"), peak + tl.log2(total))
    tl.store(lse_ptr + first_out + head, lse if IN_PARTS else lse * LN_2, head < HEADS)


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
    await_inputs()
    row, part_stride = tl.program_id(0) * HEADS + program_heads(1, BLOCK_H), tl.num_programs(0) * HEADS
    acc, peak, total = merge_parts(
        part_out_ptr, part_lse_ptr, row, part_stride, parts, LATENT, BLOCK_L, MAX_PARTS, BLOCK_P
    )
    store_merged(out_ptr, lse_ptr, row, acc, peak, total, LATENT, BLOCK_L)
