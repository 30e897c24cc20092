"""The sparse attention operators share these arguments and results.

A token's score for a position is `sum over heads of weight * relu(query . key)`. The model's formula has two more
constant factors, which change no order and are left out. A token chooses the `top_k` positions of greatest score, up to
its own. The lower position wins a tie, 0 ties with -0, and NaN counts as the greatest.
"""

from typing import NamedTuple

from torch import Tensor

NO_CANDIDATE = -(2**63)  # below every packed score


class IndexKeys(NamedTuple):
    """These arrays cache the indexer's keys, in pages with the same numbers as the MLA rows'.

    Keys past a sequence's end may hold anything, NaN too.
    """

    pages: Tensor  # [pages, page size, dim], in the model's dtype or in e4m3
    scales: Tensor | None = None  # with e4m3: FP32 [pages, page size, 1], by which a key's finished score is multiplied


class IndexQueries(NamedTuple):
    """These are the indexer's projections of some tokens, in the model's dtype."""

    query: Tensor  # [tokens, heads, dim], contiguous
    weights: Tensor  # [tokens, heads], signed; rows may be strided


class Selection(NamedTuple):
    """A selection lists the cached rows that each token attends to, in the order of their positions."""

    rows: Tensor  # int32 [tokens, top_k], each `page * page size + offset`; 0 past a token's count
    counts: Tensor  # int32 [tokens]
