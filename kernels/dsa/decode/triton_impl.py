"""The Triton version of the indexer's decode has two launches for each slice: the scores, and the top-k.

The table's width fixes only the number of slices. Their bounds follow from the longest real context, on the device, so
with short contexts the first has every token and the others end at once.

The scores' programs share out the real lengths evenly, so a long context is spread over the GPU whatever else the batch
holds. A run's tokens share a tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, multiprocessors, padded, uniform, widened
from kimi_launch.kernels.dsa.decode import Candidates
from kimi_launch.kernels.dsa.triton_scores import GROUP, ScoreBuffers, score_settings, score_tile, tokens_per_tile
from kimi_launch.kernels.dsa.triton_top_k import choose_rows, top_k_settings
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries, Selection
from kimi_launch.kernels.registry.dsa_sizes import decode_slices

PROGRAMS_PER_SM = 2
MIN_SHARE = 256  # positions of the table, for each program
# Of a tile. They hold the heads of a run of eight, or of four where FP8 keys need registers to be widened in.
RUN_COLUMNS, FP8_RUN_COLUMNS = 256, 128
BLOCK_TILES = tl.constexpr(256)  # that are shared out at a time
BLOCK_LENGTHS = tl.constexpr(2048)


def indexer_decode(
    queries: IndexQueries,
    keys: IndexKeys,
    page_table: Tensor,
    seq_lens: Tensor,
    top_k: int,
    entries: Tensor | None = None,
    runs: VerifyMetadata | None = None,
) -> Candidates:
    (tokens, width), tokens_per_block, device = page_table.shape, keys.pages.shape[1], page_table.device
    slices = decode_slices(tokens, width * tokens_per_block)
    buffers = ScoreBuffers.of(slices, top_k, device)
    selection = Selection(page_table.new_empty(tokens, top_k), page_table.new_empty(tokens))
    packed = page_table.new_empty(tokens, top_k, dtype=torch.int64)
    run_table, num_runs, longest = (runs.table, runs.table.shape[1], runs.longest) if runs else (None, 0, 1)
    columns = RUN_COLUMNS if keys.scales is None else FP8_RUN_COLUMNS
    block_t = min(tokens_per_tile(queries.query, columns), padded(longest, 8)) if runs else 1
    scoring, choosing = score_settings(queries, keys, block_t), top_k_settings(top_k, tokens_per_block)
    programs, capacity = PROGRAMS_PER_SM * multiprocessors(device), len(buffers.scores)
    for number in range(len(slices)):
        _score_kernel[(min(programs, cdiv(capacity, widened(MIN_SHARE))),)](
            *queries,
            *keys,
            page_table,
            seq_lens,
            run_table,
            buffers.scores,
            buffers.maxima,
            queries.weights.stride(0),
            page_table.stride(0),
            tokens,
            capacity,
            number,
            num_runs,
            cdiv(longest, block_t),
            **scoring,
            launch_pdl=True,
        )
        _choose_kernel[(min(programs, cdiv(tokens, choosing["BLOCK_T"])),)](
            *buffers,
            page_table,
            entries,
            seq_lens,
            *selection,
            packed,
            page_table.stride(0),
            0 if entries is None else entries.stride(0),
            tokens,
            capacity,
            number,
            **choosing,
            launch_pdl=True,
        )
    return Candidates(selection, packed)


@triton.jit
def _slice(seq_lens_ptr: tl.tensor, tokens: int, capacity: int, number: int) -> tuple[tl.tensor, ...]:
    """Returns a slice's first token, its end, and the positions that each token has room for among the scores."""
    longest = 1
    for first in range(0, tokens, BLOCK_LENGTHS):
        token = first + tl.arange(0, BLOCK_LENGTHS)
        longest = tl.maximum(longest, tl.max(tl.load(seq_lens_ptr + token, token < tokens, 0)))
    positions = tl.cdiv(longest, GROUP) * GROUP
    size = tl.minimum(capacity // positions, tokens)
    return number * size, tl.minimum((number + 1) * size, tokens), positions


@triton.jit
def _rows_in_runs(runs_ptr: tl.tensor, num_runs: int) -> tl.tensor:
    rows = 0
    for first in range(0, num_runs, BLOCK_TILES):
        run = first + tl.arange(0, BLOCK_TILES)
        rows += tl.sum(tl.load(runs_ptr + 2 * num_runs + run, run < num_runs, 0))
    return rows


_UNSPECIALISED = ["page_table_ptr", "seq_lens_ptr", "table_stride", "tokens", "capacity", "number"]


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "weights_ptr", "runs_ptr", "num_runs", "tiles_per_run"])
def _score_kernel(
    query_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    scales_ptr: tl.tensor | None,
    page_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    runs_ptr: tl.tensor | None,
    scores_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    weights_stride: int,
    table_stride: int,
    tokens: int,
    capacity: int,
    number: int,
    num_runs: int,
    tiles_per_run: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """The runs' tiles come first, cut to the slice, and then one for each token that belongs to no run."""
    await_inputs()
    first_token, end_token, positions = _slice(seq_lens_ptr, tokens, capacity, number)
    if first_token >= end_token:
        return
    run_tiles, first_single = num_runs * tiles_per_run, first_token
    if runs_ptr is not None:
        first_single = tl.maximum(first_token, _rows_in_runs(runs_ptr, num_runs))
    for first_tile in range(0, run_tiles + tl.maximum(end_token - first_single, 0), BLOCK_TILES):
        tile = first_tile + tl.arange(0, BLOCK_TILES)
        starts = first_single + tile - run_tiles
        stops = starts + 1
        if runs_ptr is not None:
            run, is_run = tile // tiles_per_run, tile < run_tiles
            run_starts = tl.load(runs_ptr + num_runs + run, is_run, starts)
            starts = run_starts + tl.where(is_run, tile % tiles_per_run * BLOCK_T, 0)
            stops = tl.minimum(run_starts + tl.load(runs_ptr + 2 * num_runs + run, is_run, 1), starts + BLOCK_T)
        starts, stops = tl.maximum(starts, first_token), tl.minimum(stops, end_token)
        blocks = tl.cdiv(tl.load(seq_lens_ptr + stops - 1, starts < stops, 0), BLOCK_N)
        ends, total = tl.cumsum(blocks, 0), tl.sum(blocks)

        share = tl.cdiv(total, tl.num_programs(0))
        block = tl.program_id(0) * share
        last = tl.minimum(block + share, total)
        while block < last:
            is_own = (ends - blocks <= block) & (block < ends)
            start, stop = tl.sum(tl.where(is_own, starts, 0)), tl.sum(tl.where(is_own, stops, 0))
            tile_block = tl.sum(tl.where(is_own, ends - blocks, 0))
            token = start + tl.arange(0, BLOCK_T)[None, :]
            begin = uniform((block - tile_block) * BLOCK_N)
            end = uniform(tl.minimum((last - tile_block) * BLOCK_N, tl.load(seq_lens_ptr + stop - 1)))
            score_tile(
                query_ptr + start.to(tl.int64) * (HEADS * DIM),
                weights_ptr + start.to(tl.int64) * weights_stride,
                pages_ptr,
                scales_ptr,
                page_table_ptr + (stop - 1).to(tl.int64) * table_stride,
                scores_ptr + (start - first_token) * positions,
                maxima_ptr + (start - first_token) * (positions // GROUP),
                weights_stride,
                positions,
                stop - start,
                tl.load(seq_lens_ptr + token, token < stop, 0),
                begin,
                end,
                HEADS,
                DIM,
                TOKENS_PER_BLOCK,
                BLOCK_T,
                BLOCK_H,
                BLOCK_D,
                BLOCK_N,
                OPERAND,
            )
            block = tile_block + tl.cdiv(end, BLOCK_N)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "entries_ptr", "entries_stride"])
def _choose_kernel(
    scores_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    entries_ptr: tl.tensor | None,
    seq_lens_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    table_stride: int,
    entries_stride: int,
    tokens: int,
    capacity: int,
    number: int,
    TOP_K: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    await_inputs()
    first_token, end_token, positions = _slice(seq_lens_ptr, tokens, capacity, number)
    for first in range(first_token + tl.program_id(0) * BLOCK_T, end_token, tl.num_programs(0) * BLOCK_T):
        token = first + tl.arange(0, BLOCK_T)[:, None]
        is_token = token < end_token
        choose_rows(
            scores_ptr,
            maxima_ptr,
            groups_ptr,
            page_table_ptr + token.to(tl.int64) * table_stride,
            None if entries_ptr is None else entries_ptr + token.to(tl.int64) * entries_stride,
            rows_ptr,
            counts_ptr,
            packed_ptr,
            positions,
            first_token,
            token,
            is_token,
            tl.load(seq_lens_ptr + token, is_token, 0),
            TOP_K,
            TOKENS_PER_BLOCK,
            BLOCK_T,
            BLOCK_N,
            BLOCK_K,
        )
