"""A launch before FlashInfer's kernel and one after it hold that kernel to our contract.

It loads whole tiles of rows, and gives those past a sequence's end a weight of 0, which a stale NaN survives. Nor
does it define the result for a length of 0.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.triton_common import await_inputs, cdiv, only_if, padded
from kimi_launch.kernels.mla.cache_rows import FP8

WIDTH_MULTIPLE = 64  # makes whole tiles of any page size, and few distinct widths: FlashInfer keeps a record for each
PART_ROWS = 8  # of a page, for one program
BLOCK_E = tl.constexpr(512)  # entries of a table

# A value is not finite if it has all these bits.
NOT_FINITE = {torch.bfloat16: (torch.int16, 0x7F80), FP8: (torch.uint8, 0x7F)}


def hide_stale_rows(pages: Tensor, page_table: Tensor, seq_lens: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a table whose entries past a sequence's end repeat its last page, and `seq_lens` of at least 1.

    The rest of that page is made finite. It cannot simply be zeroed, for it may hold the later tokens of a draft.
    """
    sequences, width = page_table.shape
    _, tokens_per_block, row_width = pages.shape
    safe_table = page_table.new_empty(sequences, cdiv(width, WIDTH_MULTIPLE) * WIDTH_MULTIPLE)
    safe_seq_lens = seq_lens.new_empty(sequences)
    integer, not_finite = NOT_FINITE[pages.dtype]
    _hide_stale_rows_kernel[sequences, tokens_per_block // PART_ROWS](
        pages.view(integer),
        page_table,
        seq_lens,
        safe_table,
        safe_seq_lens,
        *pages.stride()[:2],
        page_table.stride(0),
        safe_table.shape[1],
        TOKENS_PER_BLOCK=tokens_per_block,
        ROW_WIDTH=row_width,
        NOT_FINITE=not_finite,
        BLOCK_N=PART_ROWS,
        BLOCK_W=padded(row_width),
        launch_pdl=True,
    )
    return safe_table, safe_seq_lens


def clear_empty_sequences(out: Tensor, lse: Tensor, seq_lens: Tensor) -> None:
    sequences, heads, latent = out.shape
    _clear_empty_sequences_kernel[(sequences,)](out, lse, seq_lens, HEADS=heads, LATENT=latent, launch_pdl=True)


@triton.jit(do_not_specialize=["page_table_ptr", "seq_lens_ptr", "table_stride", "safe_width"])
def _hide_stale_rows_kernel(
    bits_ptr: tl.tensor,
    page_table_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    safe_table_ptr: tl.tensor,
    safe_seq_lens_ptr: tl.tensor,
    page_stride: int,
    row_stride: int,
    table_stride: int,
    safe_width: int,
    TOKENS_PER_BLOCK: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    NOT_FINITE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    await_inputs()
    sequence = tl.program_id(0).to(tl.int64)
    guard_sequence(
        bits_ptr,
        page_table_ptr + sequence * table_stride,
        tl.load(seq_lens_ptr + sequence),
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


@triton.jit
def guard_sequence(
    bits_ptr: tl.tensor,
    entries_ptr: tl.tensor,
    length: tl.tensor,
    safe_table_ptr: tl.tensor,
    safe_seq_lens_ptr: tl.tensor,
    page_stride: int,
    row_stride: int,
    safe_width: int,
    TOKENS_PER_BLOCK: tl.constexpr,
    ROW_WIDTH: tl.constexpr,
    NOT_FINITE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    """Does one program's part of `hide_stale_rows`. The grid's axes are the sequences and the parts of a page."""
    sequence, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    safe_length = tl.maximum(length, 1)
    tl.store(safe_seq_lens_ptr + sequence, safe_length, part == 0)

    last_entry = (safe_length - 1) // TOKENS_PER_BLOCK
    for first in range(part * BLOCK_E, safe_width, TOKENS_PER_BLOCK // BLOCK_N * BLOCK_E):
        entry = first + tl.arange(0, BLOCK_E)
        page = tl.load(entries_ptr + tl.minimum(entry, last_entry))
        tl.store(safe_table_ptr + sequence * safe_width + entry, page, entry < safe_width)

    row, column = part * BLOCK_N + tl.arange(0, BLOCK_N)[:, None], tl.arange(0, BLOCK_W)[None, :]
    past_end = (last_entry * TOKENS_PER_BLOCK + row >= length) & (column < ROW_WIDTH)
    past_end = only_if(length > 0, past_end)  # an empty sequence's page may be another's
    bits_ptrs = bits_ptr + tl.load(entries_ptr + last_entry).to(tl.int64) * page_stride + row * row_stride + column
    bits = tl.load(bits_ptrs, past_end, 0)
    tl.store(bits_ptrs, 0, past_end & ((bits & NOT_FINITE) == NOT_FINITE))


@triton.jit(do_not_specialize=["seq_lens_ptr"])
def _clear_empty_sequences_kernel(
    out_ptr: tl.tensor, lse_ptr: tl.tensor, seq_lens_ptr: tl.tensor, HEADS: tl.constexpr, LATENT: tl.constexpr
) -> None:
    await_inputs()
    sequence = tl.program_id(0).to(tl.int64)
    if tl.load(seq_lens_ptr + sequence) == 0:
        for head in range(HEADS):
            row = sequence * HEADS + head
            tl.store(out_ptr + row * LATENT + tl.arange(0, LATENT), tl.full((LATENT,), 0.0, tl.float32))
            tl.store(lse_ptr + row, float("-inf"))
