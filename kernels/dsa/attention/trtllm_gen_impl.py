"""This version of sparse MLA runs FlashInfer's trtllm-gen decode, with each token as a sequence of its own.

A launch before it and one after it hold it to our contract. It loads whole tiles of rows, so the places past a count
must be -1, which reads as zeros. Nor does it define the result for a count of 0.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, padded
from kimi_launch.kernels.common.triton_fp8 import e4m3_bytes
from kimi_launch.kernels.dsa.types import Selection
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.mla.decode.flashinfer_call import attend
from kimi_launch.kernels.mla.decode.flashinfer_guards import clear_empty_sequences
from kimi_launch.kernels.registry.attention_kernels import SPARSE_MLA_KERNEL

BLOCK_H = 8


def sparse_mla(
    query: Tensor, pages: Tensor, selection: Selection, latent: int, scale: float, row_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    tokens, heads, _ = query.shape
    queries, (rows, counts) = prepare_inputs(query, selection, pages.dtype)
    out, lse = attend(
        SPARSE_MLA_KERNEL.name,
        queries,
        pages,
        rows,
        counts,
        latent,
        score_scale=scale if row_scale is None else scale * row_scale,
        out_scale=1.0 if row_scale is None else row_scale,
        longest=rows.shape[1],
        workspace_bytes=SPARSE_MLA_KERNEL.scratch_bytes(tokens, heads),
        sparse=True,
    )
    clear_empty_sequences(out, lse, selection.counts)
    return out[:, :heads].contiguous(), lse[:, :heads].contiguous()


def prepare_inputs(query: Tensor, selection: Selection, dtype: torch.dtype) -> tuple[Tensor, Selection]:
    """Returns contiguous queries of the pages' dtype, with padded heads, and a selection with counts of at least 1."""
    (tokens, heads, row_width), top_k = query.shape, selection.rows.shape[1]
    queries = query.new_empty(tokens, SPARSE_MLA_KERNEL.padded_heads(heads), row_width, dtype=dtype)
    safe = Selection(selection.rows.new_empty(tokens, top_k), selection.counts.new_empty(tokens))
    _prepare_inputs_kernel[tokens, cdiv(queries.shape[1], BLOCK_H)](
        query,
        *selection,
        queries.view(torch.uint8) if dtype == FP8 else queries,
        *safe,
        *query.stride()[:2],
        selection.rows.stride(0),
        HEADS=heads,
        PADDED_HEADS=queries.shape[1],
        ROW_WIDTH=row_width,
        TOP_K=top_k,
        BLOCK_H=BLOCK_H,
        BLOCK_W=padded(row_width),
        BLOCK_K=padded(top_k),
        num_warps=8,
        launch_pdl=True,
    )
    return queries, safe


@triton.jit(do_not_specialize=["rows_ptr", "counts_ptr"])
def _prepare_inputs_kernel(
    query_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    safe_rows_ptr: tl.tensor,
    safe_counts_ptr: tl.tensor,
    query_stride: int,
    head_stride: int,
    rows_stride: int,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    await_inputs()
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    column = tl.arange(0, BLOCK_W)[None, :]
    is_column = column < ROW_WIDTH
    query = tl.load(query_ptr + token * query_stride + head * head_stride + column, (head < HEADS) & is_column, 0.0)
    if queries_ptr.dtype.element_ty == tl.uint8:
        query = e4m3_bytes(query.to(tl.float32))
    tl.store(queries_ptr + (token * PADDED_HEADS + head) * ROW_WIDTH + column, query, (head < PADDED_HEADS) & is_column)
    if tl.program_id(1) == 0:
        count, place = tl.load(counts_ptr + token), tl.arange(0, BLOCK_K)
        rows = tl.load(rows_ptr + token * rows_stride + place, place < count, -1)
        tl.store(safe_rows_ptr + token * TOP_K + place, rows, place < TOP_K)
        tl.store(safe_counts_ptr + token, tl.maximum(count, 1))
