"""A launch before FlashInfer's kernel and one after it let that kernel read a run's context once.

The first folds a run's tokens into the heads of one sequence, which covers the rows that the first token sees. The
second adds the few rows that each later token sees beyond those. FlashInfer's own mask for several query tokens would
not do: under DCP a run's lengths may stand still, and trtllm-gen has no log-sum-exp for runs of unlike lengths.

FlashInfer splits a context by the size of the batch, and a graph's batch is mostly empty runs. So the real runs share
their contexts out among the places of the empty ones.
"""

# Triton ships no types.
# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.common.triton_common import (
    LOG2_E,
    await_inputs,
    cdiv,
    heads_per_program,
    padded,
    program_heads,
)
from kimi_launch.kernels.mla.decode.flashinfer_guards import NOT_FINITE, PART_ROWS, WIDTH_MULTIPLE, guard_sequence
from kimi_launch.kernels.mla.decode.triton_impl import LN_2, attend_to_few_rows, store_merged

MAX_SHARES = tl.constexpr(16)  # of one run's context
MIN_SHARE_ROWS = tl.constexpr(512)  # a multiple of every page size that FlashInfer takes


def fold_runs(
    query: Tensor, pages: Tensor, page_table: Tensor, seq_lens: Tensor, runs: VerifyMetadata, folded_heads: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the query, table and lengths of a call with a sequence for each run, and for each row after the runs.

    They are guarded as by `hide_stale_rows`. `query` has the dtype of `pages`.
    """
    rows, heads, row_width = query.shape
    num_runs, tokens_per_block = runs.table.shape[1], pages.shape[1]
    sequences = num_runs + rows - runs.tokens
    folded = query.new_empty(sequences, folded_heads, row_width)
    table = page_table.new_empty(sequences, cdiv(page_table.shape[1], WIDTH_MULTIPLE) * WIDTH_MULTIPLE)
    lengths = seq_lens.new_empty(sequences)
    integer, not_finite = NOT_FINITE[pages.dtype]
    _fold_runs_kernel[sequences, tokens_per_block // PART_ROWS](
        query.view(integer),
        pages.view(integer),
        page_table,
        seq_lens,
        runs.table,
        folded.view(integer),
        table,
        lengths,
        *query.stride()[:2],
        *pages.stride()[:2],
        page_table.stride(0),
        table.shape[1],
        num_runs,
        runs.tokens,
        HEADS=heads,
        FOLDED_HEADS=folded_heads,
        TOKENS_PER_BLOCK=tokens_per_block,
        ROW_WIDTH=row_width,
        NOT_FINITE=not_finite,
        BLOCK_N=PART_ROWS,
        BLOCK_W=padded(row_width),
        launch_pdl=True,
    )
    return folded, table, lengths


def unfold_runs(
    folded_out: Tensor,
    folded_lse: Tensor,
    query: Tensor,
    pages: Tensor,
    page_table: Tensor,
    seq_lens: Tensor,
    scale: float,
    row_scale: Tensor | None,
    runs: VerifyMetadata,
) -> tuple[Tensor, Tensor]:
    """Returns `mla_decode`'s results, from FlashInfer's for the folded call."""
    rows, heads, row_width = query.shape
    _, folded_heads, latent = folded_out.shape
    out = query.new_empty(rows, heads, latent)
    lse = query.new_empty(rows, heads, dtype=torch.float32)
    block_h = heads_per_program(heads)
    _unfold_runs_kernel[rows, heads // block_h](
        folded_out,
        folded_lse,
        query,
        pages,
        page_table,
        seq_lens,
        row_scale,
        runs.table,
        out,
        lse,
        *query.stride()[:2],
        pages.stride(0),
        page_table.stride(0),
        runs.table.shape[1],
        runs.tokens,
        scale * LOG2_E,
        HEADS=heads,
        FOLDED_HEADS=folded_heads,
        LATENT=latent,
        ROPE=row_width - latent,
        TOKENS_PER_BLOCK=pages.shape[1],
        ROW_STRIDE=pages.stride(1),
        BLOCK_L=padded(latent),
        BLOCK_R=padded(row_width - latent),
        BLOCK_H=block_h,
        BLOCK_P=8,
        launch_pdl=True,
    )
    return out, lse


@triton.jit
def _survey_runs(runs_ptr: tl.tensor, num_runs: int, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns how many sequences each real run gets, and the run that holds `row`, or -1."""
    real, found = 0, -1
    for first in range(0, num_runs, 256):
        run = first + tl.arange(0, 256)
        starts = tl.load(runs_ptr + num_runs + run, run < num_runs, 0)
        lengths = tl.load(runs_ptr + 2 * num_runs + run, run < num_runs, 0)
        real += tl.sum((lengths > 0).to(tl.int32))
        found = tl.maximum(found, tl.max(tl.where((starts <= row) & (row < starts + lengths), run, -1)))
    return tl.minimum(num_runs // tl.maximum(real, 1), MAX_SHARES), found


@triton.jit
def _share_rows(length: tl.tensor, shares: tl.tensor) -> tl.tensor:
    """Returns the rows in each share of a context but its last. They are whole pages."""
    return tl.maximum(tl.cdiv(length, shares * MIN_SHARE_ROWS), 1) * MIN_SHARE_ROWS


_UNSPECIALISED = ["page_table_ptr", "seq_lens_ptr", "runs_ptr", "table_stride", "num_runs", "run_rows"]


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "safe_width"])
def _fold_runs_kernel(
    query_ptr: tl.tensor,
    bits_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    runs_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    safe_table_ptr: tl.tensor,
    safe_seq_lens_ptr: tl.tensor,
    query_stride: int,
    head_stride: int,
    page_stride: int,
    row_stride: int,
    table_stride: int,
    safe_width: int,
    num_runs: int,
    run_rows: int,
    HEADS: tl.constexpr,
    FOLDED_HEADS: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    NOT_FINITE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    await_inputs()
    sequence, part = tl.program_id(0), tl.program_id(1)
    is_run = sequence < num_runs
    shares, _ = _survey_runs(runs_ptr, num_runs, -1)
    shares = tl.where(is_run, shares, 1)
    tokens = tl.load(runs_ptr + 2 * num_runs + sequence // shares, is_run, 1)
    first_row = tl.load(runs_ptr + num_runs + sequence // shares, is_run, run_rows + sequence - num_runs)
    first_row = tl.where(tokens > 0, first_row, 0).to(tl.int64)

    context = tl.where(tokens > 0, tl.load(seq_lens_ptr + first_row), 0)
    share_rows = _share_rows(context, shares)
    begin = sequence % shares * share_rows
    length = tl.maximum(tl.minimum(context - begin, share_rows), 0)

    column = tl.arange(0, BLOCK_W)[None, :]
    for first in range(part * BLOCK_N, FOLDED_HEADS, TOKENS_PER_BLOCK):
        head = first + tl.arange(0, BLOCK_N)[:, None]  # counted on through the run's tokens
        query_ptrs = query_ptr + (first_row + head // HEADS) * query_stride + head % HEADS * head_stride + column
        query = tl.load(query_ptrs, (head < tokens * HEADS) & (column < ROW_WIDTH), 0)
        folded_ptrs = folded_ptr + (sequence.to(tl.int64) * FOLDED_HEADS + head) * ROW_WIDTH + column
        tl.store(folded_ptrs, query, (head < FOLDED_HEADS) & (column < ROW_WIDTH))

    entries_ptr = page_table_ptr + first_row * table_stride + tl.where(length > 0, begin // TOKENS_PER_BLOCK, 0)
    guard_sequence(
        bits_ptr,
        entries_ptr,
        length,
        safe_table_ptr,
        safe_seq_lens_ptr,
        page_stride,
        row_stride,
        safe_width,
        TOKENS_PER_BLOCK,
        ROW_WIDTH,
        NOT_FINITE,
        BLOCK_N,
        BLOCK_W,
    )


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _unfold_runs_kernel(
    folded_out_ptr: tl.tensor,
    folded_lse_ptr: tl.tensor,
    query_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    row_scale_ptr: tl.tensor | None,
    runs_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    query_stride: int,
    head_stride: int,
    page_stride: int,
    table_stride: int,
    num_runs: int,
    run_rows: int,
    scale: float,
    HEADS: tl.constexpr,
    FOLDED_HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    BLOCK_L: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    await_inputs()
    token, head = tl.program_id(0).to(tl.int64), program_heads(1, BLOCK_H)
    shares, run = _survey_runs(runs_ptr, num_runs, token)
    first_row = tl.load(runs_ptr + num_runs + run, run >= 0, tl.program_id(0))
    sequence = tl.where(run >= 0, run * shares, num_runs + token - run_rows)
    shares = tl.where(run >= 0, shares, 1)
    is_padding = (run < 0) & (token < run_rows)  # such a row has had no sequence
    context = tl.where(is_padding, 0, tl.load(seq_lens_ptr + first_row))
    used_shares = tl.cdiv(context, _share_rows(context, shares))
    folded_row = sequence * FOLDED_HEADS + (token - first_row) * HEADS + head
    latent = tl.arange(0, BLOCK_L)[None, :]

    every_share = tl.arange(0, MAX_SHARES)[:, None]
    every_lse = tl.load(
        folded_lse_ptr + folded_row + every_share * FOLDED_HEADS, every_share < used_shares, float("-inf")
    )
    peak = tl.max(every_lse, -2, keep_dims=True) / LN_2
    total = tl.sum(tl.exp2(every_lse / LN_2 - tl.where(used_shares > 0, peak, 0.0)), -2, keep_dims=True)
    acc = tl.full((BLOCK_P, BLOCK_L), 0.0, tl.float32)
    for first in range(0, used_shares, BLOCK_P):
        share = first + tl.arange(0, BLOCK_P)[:, None]
        used, share_row = share < used_shares, folded_row + share * FOLDED_HEADS
        weight = tl.exp2(tl.load(folded_lse_ptr + share_row, used, float("-inf")) / LN_2 - peak)
        acc += weight * tl.load(folded_out_ptr + share_row * LATENT + latent, used & (latent < LATENT), 0.0)

    acc, peak, total = attend_to_few_rows(
        query_ptr + token * query_stride + head * head_stride,
        pages_ptr,
        page_table_ptr + token * table_stride,
        row_scale_ptr,
        context,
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
    store_merged(out_ptr, lse_ptr, token * HEADS + head, acc, peak, total, LATENT, BLOCK_L)
