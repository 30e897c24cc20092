"""This version of MLA prefill attends with FlashInfer's trtllm-gen kernel, which comes compiled.

That kernel cannot split a context, so it gets only the spans whose queries alone fill the GPU. It gets them one at a
time: a tile may reach into the next sequence's rows, whose NaN a weight of 0 would not remove.

A span's first round holds its last rows, and is causal. Every query sees all rows of the other rounds.
"""

# Triton ships no types.
# mypy: allow-untyped-decorators

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.common.triton_common import cdiv, padded, widened
from kimi_launch.kernels.common.upload import upload_together
from kimi_launch.kernels.mla.prefill import triton_impl
from kimi_launch.kernels.mla.prefill.grouping import attend_by_group
from kimi_launch.kernels.mla.prefill.triton_rounds import cut
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module
from kimi_launch.kernels.registry.mla_prefill_plan import QUERY_TILE, Piece, set_apart
from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS

MIN_QUERY_HEADS = 74 * QUERY_TILE  # tokens times heads: a tile for every other multiprocessor of a B200
ROUND_ROWS = MLA_PREFILL_ROWS * 3 // 4  # Each head has a copy of the rotary entries, in no more memory than Triton's.
GUARD_BYTES = 2 << 20  # of workspace, beside the softmax's statistics


class _Round(NamedTuple):
    rows: int
    pieces: Tensor  # int32 [programs, 4], for the gather
    seq_lens: Tensor  # int32 [1]
    query_bounds: Tensor  # int32 [2]
    row_bounds: Tensor  # int32 [2]


def mla_prefill(
    query: Tensor,
    kv_up: Tensor,
    pages: Tensor,
    page_table: Tensor,
    spans: PrefillMetadata,
    scale: float,
    row_scale: Tensor | None = None,
) -> Tensor:
    takes = [tokens * query.shape[1] >= MIN_QUERY_HEADS and tokens <= ROUND_ROWS for tokens in spans.lengths]
    groups = ((which, _attend_span if taken else triton_impl.mla_prefill) for which, taken in set_apart(takes))
    return attend_by_group(groups, query, kv_up, pages, page_table, spans, scale, row_scale)


@lru_cache(maxsize=128)
def plan_rounds(span: PrefillMetadata, capacity: int) -> list[_Round]:
    (tokens,), (prefix_len,) = span.lengths, span.prefix_lens
    rounds = []
    for end in range(prefix_len + tokens, 0, -capacity):
        rows = min(end, capacity)
        tables = list(cut([Piece(0, end - rows, 0, rows)], QUERY_TILE)), [rows], [0, tokens], [0, rows]
        rounds.append(_Round(rows, *upload_together([np.array(table, np.int32) for table in tables], span.device)))
    return rounds


def _attend_span(
    query: Tensor,
    kv_up: Tensor,
    pages: Tensor,
    page_table: Tensor,
    spans: PrefillMetadata,
    scale: float,
    row_scale: Tensor | None = None,
) -> Tensor:
    query = query.contiguous()
    (tokens, heads, key_dim), row_width, latent = query.shape, pages.shape[2], kv_up.shape[2]
    nope = key_dim - (row_width - latent)
    value_dim, rounds = kv_up.shape[1] - nope, plan_rounds(spans, ROUND_ROWS)

    gathered = query.new_empty(rounds[0].rows, row_width)
    all_keys, all_values = (query.new_empty(rounds[0].rows, heads, width) for width in (key_dim, value_dim))
    out = query.new_empty(tokens, heads, value_dim)
    lse = query.new_empty(tokens, heads, dtype=torch.float32)  # in base 2
    carry = [torch.empty_like(each, dtype=torch.float32) for each in (out, lse) if len(rounds) > 1]
    # A peak and a sum for each head of each query, of which there are whole tiles of 256.
    workspace = query.new_empty(8 * heads * cdiv(tokens, 256) * 256 + GUARD_BYTES, dtype=torch.uint8)
    score_scale = scale if row_scale is None else scale * row_scale

    for index, (count, pieces, seq_lens, query_bounds, row_bounds) in enumerate(rounds):
        rows, keys, values = gathered[:count], all_keys[:count], all_values[:count]
        triton_impl.gather_pieces(pages, page_table, pieces, QUERY_TILE, rows)
        latents = rows[:, :latent].expand(heads, -1, -1)
        torch.bmm(latents, kv_up[:, :nope].mT, out=keys.transpose(0, 1)[..., :nope])
        torch.bmm(latents, kv_up[:, nope:].mT, out=values.transpose(0, 1))
        keys[..., nope:] = rows[:, None, latent:]
        flashinfer_module("prefill").trtllm_ragged_attention_deepseek(
            query=query,
            key=keys,
            value=values,
            workspace_buffer=workspace,
            seq_lens=seq_lens,
            max_q_len=tokens,
            max_kv_len=count,
            bmm1_scale=score_scale,
            bmm2_scale=1.0 if row_scale is None else row_scale,
            o_sf_scale=1.0,
            batch_size=1,
            window_left=-1,
            cum_seq_lens_q=query_bounds,
            cum_seq_lens_kv=row_bounds,
            enable_pdl=False,
            is_causal=index == 0,
            return_lse=bool(carry),
            out=out,
            lse=lse if carry else None,
        )
        if carry:
            carry_round(out, lse, *carry, is_first=index == 0, is_last=index == len(rounds) - 1)
    return out


def carry_round(out: Tensor, lse: Tensor, carry: Tensor, carry_lse: Tensor, *, is_first: bool, is_last: bool) -> None:
    """Merges a round's result into the FP32 carry. After the last round, `out` gets the whole."""
    block_r = widened(16)
    _carry_kernel[(cdiv(lse.numel(), block_r),)](
        out,
        lse,
        carry,
        carry_lse,
        lse.numel(),
        int(is_first),
        int(is_last),
        VALUE=out.shape[2],
        BLOCK_R=block_r,
        BLOCK_VALUE=padded(out.shape[2]),
    )


@triton.jit(do_not_specialize=["rows", "is_first", "is_last"])
def _carry_kernel(
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    carry_ptr: tl.tensor,
    carry_lse_ptr: tl.tensor,
    rows: int,
    is_first: int,
    is_last: int,
    VALUE: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    value = tl.arange(0, BLOCK_VALUE)[None, :]
    is_row = row < rows
    offsets, is_value = row * VALUE + value, is_row & (value < VALUE)
    merged, lse = tl.load(out_ptr + offsets, is_value, 0.0).to(tl.float32), tl.load(lse_ptr + row, is_row, 0.0)
    if is_first == 0:
        carried, carried_lse = tl.load(carry_ptr + offsets, is_value, 0.0), tl.load(carry_lse_ptr + row, is_row, 0.0)
        peak = tl.maximum(lse, carried_lse)
        weight, carried_weight = tl.exp2(lse - peak), tl.exp2(carried_lse - peak)
        merged = (weight * merged + carried_weight * carried) / (weight + carried_weight)
        lse = peak + tl.log2(weight + carried_weight)
    if is_last == 0:
        tl.store(carry_ptr + offsets, merged, is_value)
        tl.debug_barrier()  # All threads of a row have read its log-sum-exp before one of them replaces it.
        tl.store(carry_lse_ptr + row, lse, is_row)
    else:
        tl.store(out_ptr + offsets, merged, is_value)
