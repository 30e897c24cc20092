"""This module divides a step's cached rows into rounds that fit the workspace, and each round's work into programs."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.common.upload import upload


class Piece(NamedTuple):
    """A piece is a run of consecutive rows of one sequence."""

    span: int
    position: int  # of its first row, in the sequence
    offset: int  # of its first row, in the round
    rows: int


class QueryTile(NamedTuple):
    """A query tile pairs consecutive queries of one span with that span's piece of the round."""

    start: int  # in the flat batch
    queries: int
    diagonal: int  # the first query's own row, counted from the piece's first; may lie outside it
    offset: int  # of the piece, in the round
    rows: int  # of the piece, that the last query sees
    resumes: bool  # an earlier round held the rows before this piece


class Round(NamedTuple):
    """A round holds the tables of one gather and one attention launch, over as many rows as the workspace takes."""

    rows: int
    pieces: Tensor  # int32 [programs, 4]: `Piece`s of at most `block` rows
    tiles: Tensor  # int32 [programs, 6]: `QueryTile`s of at most `block` queries


@lru_cache(maxsize=64)  # under DCP a step takes its spans in several groups
def plan_rounds(spans: PrefillMetadata, capacity: int, block: int) -> list[Round]:
    rounds = []
    for pieces in _pack(spans, capacity):
        blocks = [part for piece in pieces for part in _cut(piece, block)]
        tiles = [tile for piece in pieces for tile in _query_tiles(spans, piece, block)]
        tiles.sort(key=lambda tile: -tile.rows)  # the longest first, so that none is left to run alone
        tables = (upload(table, torch.int32, spans.device) for table in (blocks, tiles))
        rounds.append(Round(sum(piece.rows for piece in pieces), *tables))
    return rounds


def _pack(spans: PrefillMetadata, capacity: int) -> Iterator[list[Piece]]:
    pieces: list[Piece] = []
    offset = 0
    for span, (length, prefix_len) in enumerate(zip(spans.lengths, spans.prefix_lens, strict=True)):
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


def _cut(piece: Piece, block: int) -> Iterator[Piece]:
    for first in range(0, piece.rows, block):
        yield Piece(piece.span, piece.position + first, piece.offset + first, min(block, piece.rows - first))


def _query_tiles(spans: PrefillMetadata, piece: Piece, block: int) -> Iterator[QueryTile]:
    start, length, prefix_len = spans.starts[piece.span], spans.lengths[piece.span], spans.prefix_lens[piece.span]
    for first in range(0, length, block):
        queries = min(block, length - first)
        diagonal = prefix_len + first - piece.position
        rows = min(piece.rows, diagonal + queries)
        if rows > 0:
            yield QueryTile(start + first, queries, diagonal, piece.offset, rows, piece.position > 0)
