"""Each round of Triton's MLA prefill gathers cached rows, expands them in one GEMM and attends to them.

Where few queries see many rows, programs share those rows out, and a fourth launch merges their results.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.common.triton_common import (
    LOG2_E,
    cdiv,
    dot,
    has_ample_shared_memory,
    heads_per_program,
    load_row_scale,
    multiprocessors,
    only_if,
    operand_type,
    padded,
    program_heads,
    softmax_step,
    widened,
)
from kimi_launch.kernels.mla.prefill.grouping import attend_by_group, sizes_of
from kimi_launch.kernels.mla.prefill.triton_latent import attend_in_latent_space
from kimi_launch.kernels.mla.prefill.triton_rounds import plan_rounds
from kimi_launch.kernels.registry.mla_prefill_plan import MAX_PARTS, QUERY_TILE, groups
from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS
from kimi_launch.kernels.registry.tuning import launch_config


def mla_prefill(
    query: Tensor,
    kv_up: Tensor,
    pages: Tensor,
    page_table: Tensor,
    spans: PrefillMetadata,
    scale: float,
    row_scale: Tensor | None = None,
) -> Tensor:
    ways = ((which, attend_in_latent_space if short else _attend_expanded) for which, short in groups(sizes_of(spans)))
    return attend_by_group(ways, query, kv_up, pages, page_table, spans, scale, row_scale)


def _attend_expanded(
    query: Tensor,
    kv_up: Tensor,
    pages: Tensor,
    page_table: Tensor,
    spans: PrefillMetadata,
    scale: float,
    row_scale: Tensor | None = None,
) -> Tensor:
    tokens, heads, key_dim = query.shape
    row_width, latent = pages.shape[2], kv_up.shape[2]
    rope = row_width - latent
    nope = key_dim - rope
    value_dim = kv_up.shape[1] - nope
    narrow = query.dtype == torch.float32 and key_dim > 64
    config = launch_config(
        "mla_prefill",
        (heads, key_dim, value_dim, query.element_size(), pages.element_size()),
        tokens,
        queries=32 if narrow else QUERY_TILE,
        rows=32 if narrow else 64,
        warps=8,
        stages=3 if has_ample_shared_memory(query.device) else 2,
    )
    block_m, block_n = config["queries"], config["rows"]
    block_h, merged_rows = heads_per_program(heads), widened(2)
    rounds = plan_rounds(spans, MLA_PREFILL_ROWS, block_m, heads, multiprocessors(query.device))

    out = query.new_empty(tokens, heads, value_dim)
    rows = query.new_empty(rounds[0].rows, row_width)
    expanded = query.new_empty(rounds[0].rows, heads * (nope + value_dim))
    partial_rows = max(each.partial_rows for each in rounds)
    partial = query.new_empty(partial_rows, heads, value_dim, dtype=torch.float32)
    partial_lse = query.new_empty(partial_rows, heads, dtype=torch.float32)

    for count, _, pieces, tiles, merges in rounds:
        gather_pieces(pages, page_table, pieces, block_m, rows)
        torch.mm(rows[:count, :latent], kv_up.flatten(0, 1).T, out=expanded[:count])
        _attend_kernel[len(tiles), heads // block_h](
            query,
            expanded,
            rows[:, latent:],
            tiles,
            row_scale,
            partial,
            partial_lse,
            out,
            *query.stride()[:2],
            row_width,
            scale * LOG2_E,
            HEADS=heads,
            NOPE=nope,
            ROPE=rope,
            VALUE=value_dim,
            BLOCK_H=block_h,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            BLOCK_NOPE=padded(nope),
            BLOCK_ROPE=padded(rope),
            BLOCK_VALUE=padded(value_dim),
            OPERAND=operand_type(query.dtype),
            num_warps=config["warps"],
            num_stages=config["stages"],
        )
        if len(merges):
            _merge_kernel[len(merges), cdiv(min(block_m, tokens) * heads, merged_rows)](
                merges,
                row_scale,
                partial,
                partial_lse,
                out,
                HEADS=heads,
                VALUE=value_dim,
                BLOCK_P=MAX_PARTS,
                BLOCK_R=merged_rows,
                BLOCK_VALUE=padded(value_dim),
            )
    return out


def gather_pieces(pages: Tensor, page_table: Tensor, pieces: Tensor, block: int, rows: Tensor) -> None:
    """Copies `pieces`, of at most `block` rows each, to their places in `rows`, and in its dtype."""
    _, tokens_per_block, row_width = pages.shape
    block_w = min(padded(row_width), widened(64))
    _gather_rows_kernel[len(pieces), cdiv(row_width, block_w)](
        pages,
        page_table,
        pieces,
        rows,
        *pages.stride()[:2],
        page_table.stride(0),
        TOKENS_PER_BLOCK=tokens_per_block,
        WIDTH=row_width,
        BLOCK_M=block,
        BLOCK_W=block_w,
    )


@triton.jit(do_not_specialize=["page_table_ptr", "table_stride"])
def _gather_rows_kernel(
    pages_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    pieces_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    page_stride: int,
    row_stride: int,
    table_stride: int,
    TOKENS_PER_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    piece = pieces_ptr + 4 * tl.program_id(0)
    row = tl.arange(0, BLOCK_M)[:, None]
    span = tl.load(piece).to(tl.int64)
    position = tl.load(piece + 1) + row
    offset = tl.load(piece + 2).to(tl.int64) + row
    in_piece = row < tl.load(piece + 3)

    column = tl.program_id(1) * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    mask = in_piece & (column < WIDTH)
    page = tl.load(page_table_ptr + span * table_stride + position // TOKENS_PER_BLOCK, in_piece, 0).to(tl.int64)
    cached = tl.load(pages_ptr + page * page_stride + position % TOKENS_PER_BLOCK * row_stride + column, mask)
    tl.store(rows_ptr + offset * WIDTH + column, cached.to(rows_ptr.dtype.element_ty), mask)


@triton.jit
def _attend_kernel(
    query_ptr: tl.tensor,
    expanded_ptr: tl.tensor,
    rope_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    row_scale_ptr: tl.tensor | None,
    partial_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    query_stride: int,
    head_stride: int,
    rope_stride: int,
    scale: float,
    HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROPE: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """Computes flash attention for one `QueryTile`."""
    tile = tiles_ptr + 7 * tl.program_id(0)
    start, queries, diagonal = tl.load(tile).to(tl.int64), tl.load(tile + 1), tl.load(tile + 2)
    offset, rows, source = tl.load(tile + 3).to(tl.int64), tl.load(tile + 4), tl.load(tile + 5).to(tl.int64)
    head = program_heads(1, BLOCK_H)
    i = tl.arange(0, BLOCK_M)[:, None]
    nope, rope = tl.arange(0, BLOCK_NOPE)[None, :], tl.arange(0, BLOCK_ROPE)[None, :]
    value = tl.arange(0, BLOCK_VALUE)[None, :]
    is_query = i < queries
    is_output = is_query & (value < VALUE)

    query_ptrs = query_ptr + (start + i) * query_stride + head * head_stride
    q_nope = tl.load(query_ptrs + nope, is_query & (nope < NOPE), 0.0)
    q_rope = tl.load(query_ptrs + NOPE + rope, is_query & (rope < ROPE), 0.0)

    # A finished softmax is a running one whose peak is its log-sum-exp and whose total is 1.
    source_row = (source + i) * HEADS + head
    acc = tl.load(partial_ptr + source_row * VALUE + value, only_if(source >= 0, is_output), 0.0)
    peak = tl.load(partial_lse_ptr + source_row, only_if(source >= 0, is_query), float("-inf"))
    total = tl.full(peak.shape, 1.0, tl.float32)

    row_scale = load_row_scale(row_scale_ptr)
    scale *= row_scale

    seen_by_all = tl.maximum(tl.minimum(diagonal + 1, rows), 0) // BLOCK_N * BLOCK_N
    for causal in tl.static_range(2):
        for first in range(seen_by_all if causal else 0, rows if causal else seen_by_all, BLOCK_N):
            j = first + tl.arange(0, BLOCK_N)
            is_row = j[:, None] < rows
            row = offset + j[:, None]
            head_ptrs = expanded_ptr + (row * HEADS + head) * (NOPE + VALUE)
            rope_ptrs = rope_ptr + row * rope_stride + head * 0  # the same for every head
            k_nope = tl.load(head_ptrs + nope, is_row & (nope < NOPE), 0.0)
            k_rope = tl.load(rope_ptrs + rope, is_row & (rope < ROPE), 0.0)
            scores = dot(q_nope, tl.trans(k_nope), dot(q_rope, tl.trans(k_rope), None, OPERAND), OPERAND)
            scores *= scale
            if causal:
                scores = tl.where(j[None, :] <= tl.minimum(diagonal + i, rows - 1), scores, float("-inf"))
            values = tl.load(head_ptrs + NOPE + value, is_row & (value < VALUE), 0.0)
            acc, peak, total = softmax_step(scores, values, acc, peak, total, OPERAND)

    target = tl.load(tile + 6).to(tl.int64)
    if target < 0:
        tl.store(out_ptr + ((start + i) * HEADS + head) * VALUE + value, acc / total * row_scale, is_output)
    else:
        target_row = (target + i) * HEADS + head
        tl.store(partial_ptr + target_row * VALUE + value, acc / total, is_output)
        tl.store(partial_lse_ptr + target_row, peak + tl.log2(total), is_query)


@triton.jit
def _merge_kernel(
    merges_ptr: tl.tensor,
    row_scale_ptr: tl.tensor | None,
    partial_ptr: tl.tensor,
    partial_lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
) -> None:
    """Weighs the parts of one `Merge` by their log-sum-exps, for a few heads of its queries."""
    merge = merges_ptr + 5 * tl.program_id(0)
    start, rows = tl.load(merge).to(tl.int64), tl.load(merge + 1) * HEADS
    source, parts, target = tl.load(merge + 2).to(tl.int64), tl.load(merge + 3), tl.load(merge + 4).to(tl.int64)
    if tl.program_id(1) * BLOCK_R >= rows:
        return
    row = tl.program_id(1) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    value, part = tl.arange(0, BLOCK_VALUE)[None, :], tl.arange(0, BLOCK_P)[:, None, None]
    is_row = row < rows

    part_row = source * HEADS + part * rows + tl.minimum(row, rows - 1)[None]
    lse = tl.load(partial_lse_ptr + part_row, part < parts, float("-inf"))
    results = tl.load(partial_ptr + part_row * VALUE + value[None], (part < parts) & (value[None] < VALUE), 0.0)
    peak = tl.max(lse, 0)
    weights = tl.exp2(lse - peak[None])
    total = tl.sum(weights, 0)
    merged = tl.sum(weights * results, 0) / total

    if target < 0:
        merged *= load_row_scale(row_scale_ptr)
        tl.store(out_ptr + (start * HEADS + row) * VALUE + value, merged, is_row & (value < VALUE))
    else:
        tl.store(partial_ptr + (target * HEADS + row) * VALUE + value, merged, is_row & (value < VALUE))
        tl.store(partial_lse_ptr + target * HEADS + row, peak + tl.log2(total), is_row)
