"""This module divides an MLA prefill into groups of spans, rounds of cached rows and parts of those rounds.

It needs no torch, so the cost model counts the plan that the kernels follow.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS

# For each head, a cached row costs 2,176 FLOPs a token in the latent space, and 262,144 to expand. The FLOPs break even
# at 170 tokens, but the expansion is a library's GEMM, and runs several times as fast as our latent kernel can.
MAX_LATENT_TOKENS = 32
# From here on, a span's own four launches are no more than those of its rounds.
MIN_LATENT_PREFIX = MLA_PREFILL_ROWS

QUERY_TILE = 128  # queries that one program takes, unless a tuning file says otherwise
UNSPLIT_ROWS = 2048  # up to here, the launch that merges would cost more than the split saves
MIN_PART_ROWS = 512  # a program reads five times as many bytes of these as it writes of its result
MAX_PARTS = 32  # of one tile
PARTS_PER_SM = 4  # to even out their lengths

Spans = Sequence[tuple[int, int]]  # each span's tokens and its prefix's length


class Piece(NamedTuple):
    """A piece is a run of consecutive rows of one sequence."""

    span: int
    position: int  # of its first row, in the sequence
    offset: int  # of its first row, in the round
    rows: int


def groups(spans: Spans) -> Iterator[tuple[slice, bool]]:
    """Yields ranges of the spans, and whether each attends in the latent space.

    A span does so, alone, if it has so few tokens, after so many, that expanding its context would not pay.
    """
    return set_apart(tokens <= MAX_LATENT_TOKENS and prefix_len >= MIN_LATENT_PREFIX for tokens, prefix_len in spans)


def set_apart(chosen: Iterable[bool]) -> Iterator[tuple[slice, bool]]:
    """Yields each chosen span alone, with True, and each range of the others between them, with False."""
    first = 0
    for is_chosen, alike in groupby(chosen):
        end = first + len(list(alike))
        if is_chosen:
            yield from ((slice(span, span + 1), True) for span in range(first, end))
        else:
            yield slice(first, end), False
        first = end


def rounds(spans: Spans, capacity: int) -> Iterator[list[Piece]]:
    """Packs the spans' rows, cached and new, into rounds of at most `capacity`."""
    pieces: list[Piece] = []
    offset = 0
    for span, (length, prefix_len) in enumerate(spans):
        position = 0
        while position < prefix_len + length:
            if offset == capacity:
                yield pieces
                pieces, offset = [], 0
            rows = min(prefix_len + length - position, capacity - offset)
            pieces.append(Piece(span, position, offset, rows))
            position += rows
            offset += rows
    yield pieces


def tiles(spans: Spans, pieces: Sequence[Piece], block: int) -> Iterator[tuple[Piece, int, int]]:
    """Yields each piece with each tile of its span's queries that sees it: the first query, and the rows seen."""
    for piece in pieces:
        length, prefix_len = spans[piece.span]
        for first in range(0, length, block):
            rows = min(piece.rows, prefix_len + min(first + block, length) - piece.position)
            if rows > 0:
                yield piece, first, rows


def parts(tile_rows: Sequence[int], heads: int, multiprocessors: int) -> list[int]:
    """Returns among how many programs of each head each tile's rows are shared out.

    Nothing is split unless one program would have more than a multiprocessor's even share of the round.
    """
    even_share = heads * sum(tile_rows) / multiprocessors
    if max(tile_rows) <= max(even_share, UNSPLIT_ROWS):
        return [1] * len(tile_rows)
    part_rows = max(even_share / PARTS_PER_SM, MIN_PART_ROWS)
    return [min(max(int(rows / part_rows), 1), MAX_PARTS) for rows in tile_rows]
