"""These rules cut sparse attention's calls into launches, and bound their workspaces.

They need no torch, so preflight and the cost model read them. A workspace does not include a call's results.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

MAX_INDEX_SCORES = 2**26  # FP32 scores of a token for a position that exist at a time
MAX_SPARSE_QUERIES = 2**15  # a prefill's tokens times their heads, that are in the latent space at a time

SCORE_GROUP = 16  # neighbouring positions, whose best score is kept beside their own
MIN_PART_ROWS = 128  # chosen rows; a shorter part would cost more to merge than it saves
MAX_PARTS = 32
PROGRAMS_PER_SM = 2  # of attention
MOST_MULTIPROCESSORS = 192  # of any GPU

TORCH_SLICE_PRODUCTS = 2**22  # of a head's query with a key, that torch's indexer holds at a time
TORCH_GATHERED_VALUES = 2**23  # of chosen rows, that torch's attention holds at a time
_TORCH_RANKING_BYTES = 64  # for each score: its copies, its position, and the int64 steps that pack and rank it


class ScoreSlice(NamedTuple):
    """A slice is some consecutive tokens of a call, whose scores exist together."""

    first: int
    tokens: int
    positions: int  # that each has room for; a multiple of `SCORE_GROUP`


def score_slices(spans: Iterable[tuple[int, int]]) -> Iterator[ScoreSlice]:
    """Cuts spans, each of some tokens after a prefix, into slices of `MAX_INDEX_SCORES` scores or of one token."""
    first = tokens = positions = 0
    for left, prefix_len in spans:
        own = _in_whole_groups(prefix_len + left)
        while left:
            room = max(MAX_INDEX_SCORES // max(positions, own), 1) - tokens
            if room > 0:
                tokens, positions, left = tokens + min(room, left), max(positions, own), max(left - room, 0)
            if left:
                yield ScoreSlice(first, tokens, positions)
                first, tokens, positions = first + tokens, 0, 0
    if tokens:
        yield ScoreSlice(first, tokens, positions)


def decode_slices(tokens: int, positions: int) -> list[ScoreSlice]:
    """Cuts tokens whose block table has room for so many positions."""
    return list(score_slices([(tokens, positions - tokens)]))


def attention_head_tile(heads: int, value_bytes: int, cached_value_bytes: int) -> int:
    """Against FP8 rows the queries are held in registers, where 32 heads of them do not fit."""
    return 32 if heads > 16 and value_bytes == cached_value_bytes == 2 else 16


def attention_parts(programs: int, top_k: int, multiprocessors: int) -> int:
    """Returns the parts into which each token's rows are split, given the programs that one part takes."""
    return max(1, min(PROGRAMS_PER_SM * multiprocessors // programs, top_k // MIN_PART_ROWS, MAX_PARTS))


def triton_indexer_bytes(tokens: int, positions: int, top_k: int) -> int:
    """Bounds `indexer_prefill` and `indexer_decode`, for contexts or a block table of up to so many positions."""
    positions = _in_whole_groups(positions)
    scores = min(tokens * positions, max(MAX_INDEX_SCORES, positions))
    groups, tile_table = scores // SCORE_GROUP, 4 * tokens
    return 4 * (scores + groups + min(tokens * top_k, groups) + tile_table)


def triton_attention_bytes(tokens: int, heads: int, latent: int, top_k: int) -> int:
    """Bounds `sparse_mla`, for up to so many tokens. The other two operators have no workspace in Triton."""
    most_parts = attention_parts(1, top_k, MOST_MULTIPROCESSORS)
    queries = min(tokens * heads * most_parts, PROGRAMS_PER_SM * MOST_MULTIPROCESSORS * min(heads, 32))
    return 4 * queries * (latent + 1) if most_parts > 1 else 0


def torch_indexer_bytes(tokens: int, positions: int, top_k: int, heads: int, dim: int) -> int:
    """Bounds what `triton_indexer_bytes` does. A key is gathered and then widened, and decode joins its results."""
    scores = min(tokens * positions, max(TORCH_SLICE_PRODUCTS // heads, positions))
    keys = min(tokens * positions, max(TORCH_SLICE_PRODUCTS // max(heads, dim), positions))
    return scores * (4 * heads + _TORCH_RANKING_BYTES) + keys * 6 * (dim + 1) + tokens * (48 * top_k + 4 * heads * dim)


def torch_merge_bytes(tokens: int, owners: int, top_k: int) -> int:
    return tokens * top_k * (8 * owners + 40)


def torch_attention_bytes(tokens: int, heads: int, row_width: int, top_k: int) -> int:
    """Two slices' rows exist while the second is gathered and widened."""
    tokens = min(tokens, max(TORCH_GATHERED_VALUES // (top_k * row_width), 1))
    return tokens * (top_k * (10 * row_width + 16 * heads + 8) + 16 * heads * row_width)


def _in_whole_groups(positions: int) -> int:
    return -(-positions // SCORE_GROUP) * SCORE_GROUP
