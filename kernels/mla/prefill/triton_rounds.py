"""This module lays out the tables from which the programs of each round take their work."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.common.upload import upload_together
from kimi_launch.kernels.mla.prefill.grouping import sizes_of
from kimi_launch.kernels.registry import mla_prefill_plan
from kimi_launch.kernels.registry.mla_prefill_plan import Piece

NOWHERE = -1
PART_ALIGNMENT = 128  # rows, so that only a tile's last part ends within a block of them


class QueryTile(NamedTuple):
    """A query tile pairs consecutive queries of one span with rows of that span's piece of the round.

    Unfinished results wait in FP32, in the partial results' buffer. Its first rows are the step's tokens' own, and
    carry their results from one round to the next. The parts of a round's split tiles follow.
    """

    start: int  # in the flat batch
    queries: int
    diagonal: int  # the first query's own row, counted from the first of these rows; may lie outside them
    offset: int  # of the first of these rows, in the round
    rows: int  # that the last query sees
    source: int  # the first row of the partial result that it continues, or NOWHERE
    target: int  # the first row of the partial result that it leaves, or NOWHERE if it finishes its queries


class Merge(NamedTuple):
    """A merge joins the parts of a split tile."""

    start: int  # in the flat batch
    queries: int
    source: int  # the first part's first row; the other parts follow it
    parts: int
    target: int  # as that of the whole tile


class Round(NamedTuple):
    """A round holds the tables of its launches, over as many rows as the workspace takes."""

    rows: int
    partial_rows: int  # that the partial results' buffer must have
    pieces: Tensor  # int32 [programs, 4]: `Piece`s of at most `block` rows
    tiles: Tensor  # int32 [programs, 7]: `QueryTile`s of at most `block` queries
    merges: Tensor  # int32 [split tiles, 5]


@lru_cache(maxsize=64)  # a step may take its spans in several groups
def plan_rounds(spans: PrefillMetadata, capacity: int, block: int, heads: int, multiprocessors: int) -> list[Round]:
    packed = list(mla_prefill_plan.rounds(sizes_of(spans), capacity))
    rounds = []
    for pieces in packed:
        whole = list(_query_tiles(spans, pieces, block))
        counts = mla_prefill_plan.parts([tile.rows for tile in whole], heads, multiprocessors)
        tiles, merges = list[QueryTile](), list[Merge]()
        partial_rows = sum(spans.lengths) if len(packed) > 1 else 1
        for tile, parts in zip(whole, counts, strict=True):
            if parts == 1:
                tiles.append(tile)
            else:
                tiles += _split(tile, parts, partial_rows)
                merges.append(Merge(tile.start, tile.queries, partial_rows, parts, tile.target))
                partial_rows += parts * tile.queries
        tiles.sort(key=lambda tile: -tile.rows)  # the longest first, so that none is left to run alone
        tables = [np.array(table, np.int32) for table in (list(cut(pieces, block)), tiles, merges)]
        rounds.append(Round(sum(piece.rows for piece in pieces), partial_rows, *upload_together(tables, spans.device)))
    return rounds


def cut(pieces: list[Piece], block: int) -> Iterator[Piece]:
    for piece in pieces:
        for first in range(0, piece.rows, block):
            yield Piece(piece.span, piece.position + first, piece.offset + first, min(block, piece.rows - first))


def _query_tiles(spans: PrefillMetadata, pieces: list[Piece], block: int) -> Iterator[QueryTile]:
    for piece, first, rows in mla_prefill_plan.tiles(sizes_of(spans), pieces, block):
        start, queries = spans.starts[piece.span] + first, min(block, spans.lengths[piece.span] - first)
        diagonal = spans.prefix_lens[piece.span] + first - piece.position
        source = start if piece.position else NOWHERE
        target = NOWHERE if rows == diagonal + queries else start  # has the last query seen its own row?
        yield QueryTile(start, queries, diagonal, piece.offset, rows, source, target)


def _split(tile: QueryTile, parts: int, target: int) -> Iterator[QueryTile]:
    """A part has more rows than a tile has queries, so every query sees some of each part."""
    firsts = [tile.rows * part // parts // PART_ALIGNMENT * PART_ALIGNMENT for part in range(parts)]
    for part, (first, end) in enumerate(pairwise([*firsts, tile.rows])):
        yield tile._replace(
            diagonal=tile.diagonal - first,
            offset=tile.offset + first,
            rows=end - first,
            source=NOWHERE if part else tile.source,
            target=target + part * tile.queries,
        )
