"""The Numba version of MLA decode splits each context among the threads. Torch's takes an FP8 cache."""

import math

import torch
from torch import Tensor

from kimi_launch.kernels.common.cpu.tape import on_host
from kimi_launch.kernels.common.jit.language import (
    Pointer,
    cdiv,
    copy,
    full,
    load,
    row,
    scratch,
    scratch_like,
    store,
    with_stride,
)
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.common.jit.matmul import DOT_COLUMNS, copy_operands, dot_products, operand_scratch
from kimi_launch.kernels.common.jit.target import LANES
from kimi_launch.kernels.common.runs import VerifyMetadata
from kimi_launch.kernels.mla.decode import torch_impl
from kimi_launch.kernels.mla.numba_softmax import TOP, WEIGHT_SUM, add_block, start_tallies, statistics, tally_width

_KEYS = 64  # in a block
_TASKS_A_THREAD = 4  # so that contexts of unequal lengths even out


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
    if pages.dtype != query.dtype or row_scale is not None:
        return on_host(torch_impl.mla_decode, query, pages, page_table, seq_lens, latent, scale, row_scale, runs)
    sequences, heads, width = query.shape
    splits = cdiv(_TASKS_A_THREAD * torch.get_num_threads(), max(sequences, 1))
    tallies = query.new_empty(sequences * splits * heads, tally_width(latent), dtype=torch.float32)
    out, lse = query.new_empty(sequences, heads, latent), tallies.new_empty(sequences, heads)
    sizes = query.stride(1), splits, heads, pages.shape[1], latent, width
    _mla_decode(sequences * splits, query, pages, page_table, seq_lens, tallies, *sizes, float(scale))
    _merge_splits(sequences, tallies, out, lse, splits, heads, latent)
    return out, lse


@Kernel
def _mla_decode(
    task: int,
    query: Pointer,
    pages: Pointer,
    page_table: Pointer,
    seq_lens: Pointer,
    all_tallies: Pointer,
    head_stride: int,
    splits: int,
    heads: int,
    page_size: int,
    latent: int,
    width: int,
    scale: float,
) -> None:
    sequence, tallies = task // splits, row(all_tallies, task * heads)
    length = row(seq_lens, sequence)[0]
    share = cdiv(length, splits * _KEYS) * _KEYS
    position, end = task % splits * share, min(length, (task % splits + 1) * share)
    start_tallies(tallies, heads, latent)
    queries, scores = operand_scratch(query, heads, width), scratch(heads, _KEYS + DOT_COLUMNS)
    rows = scratch_like(pages, _KEYS, width)
    for head in range(heads if position < end else 0):
        copy_operands(row(query, sequence) + head * head_stride, row(queries, head), width)
    for first in range(position, end, _KEYS):
        keys = min(_KEYS, end - first)
        for key in range(keys):
            page, offset = row(page_table, sequence)[(first + key) // page_size], (first + key) % page_size
            copy(row(pages, page) + offset * width, row(rows, key), width)
        dot_products(queries, heads, rows, rows, keys, width, scores)
        add_block(tallies, heads, scores, scale, rows, keys, latent, keys)


@Kernel
def _merge_splits(
    sequence: int, tallies: Pointer, out: Pointer, lse: Pointer, splits: int, heads: int, latent: int
) -> None:
    shares = scratch(1, splits)
    for head in range(heads):
        own = with_stride(row(tallies, sequence * splits * heads + head), heads * tally_width(latent))
        numbers, top, weight_sum = statistics(own, latent), -math.inf, 0.0
        for split in range(splits):
            top = max(top, row(numbers, split)[TOP])
        for split in range(splits):
            shares[split] = math.exp(row(numbers, split)[TOP] - top)
            weight_sum += shares[split] * row(numbers, split)[WEIGHT_SUM]
        row(lse, sequence)[head] = top + math.log(weight_sum)
        for at in range(0, latent, LANES):
            sums = full(0.0)
            for split in range(splits):
                sums = sums + load(row(own, split) + at, LANES) * shares[split]
            store(row(out, sequence) + head * latent + at, sums / (weight_sum if weight_sum else 1.0), latent - at)
