"""Where the indexer's kernel and its torch version choose differently, the scores say whether both may be right."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.dsa.torch_scores import index_scores
from kimi_launch.kernels.dsa.types import IndexQueries
from kimi_launch.kernels.sampling import packed_argmax


class OtherChoice(NamedTuple):
    """This is the verdict on a token's rows, which are not those that torch chose."""

    loss: float  # the best score left out less the worst taken, over the largest; infinite if no rounding explains it
    packed: Tensor | None = None  # what torch would pack for these rows


def judge_choice(given: dict[str, Any], token: int, rows: Tensor) -> OtherChoice:
    """`given` has the arguments of `indexer_prefill` or `indexer_decode`, and `rows` the token's whole selection."""
    (table, length), page_size = _context_of(given, token), given["keys"].pages.shape[1]
    pages, count = table[: -(-length // page_size)], min(length, len(rows))
    is_in_page = rows[:count, None] // page_size == pages
    if rows[count:].any() or not count or not is_in_page.any(dim=1).all():
        return OtherChoice(math.inf)
    entries, offsets = is_in_page.byte().argmax(dim=1), rows[:count] % page_size
    positions = entries * page_size + offsets
    if (positions.diff() <= 0).any() or positions[-1] >= length:
        return OtherChoice(math.inf)

    queries = IndexQueries(*(each[token : token + 1] for each in given["queries"]))
    scores = index_scores(queries, given["keys"], pages[None]).flatten()[:length]
    is_taken = torch.zeros_like(scores, dtype=torch.bool).index_fill_(0, positions, True)
    taken, left = scores[positions], scores.masked_fill(is_taken, -math.inf)
    # Other scores may tie by rounding, in only one of the versions.
    zeros_taken = is_taken[scores == 0].int()
    if (zeros_taken.diff() > 0).any():
        return OtherChoice(math.inf)
    loss = (left.max() - taken.min()).clamp(min=0) / scores.abs().max()
    places = entries if given.get("entries") is None else given["entries"][token, entries].long()
    return OtherChoice(float(loss.nan_to_num(math.inf)), packed_argmax(taken, places * page_size + offsets))


def _context_of(given: dict[str, Any], token: int) -> tuple[Tensor, int]:
    """Returns a token's block table, and the number of positions that it sees."""
    if (spans := given.get("spans")) is None:
        return given["page_table"][token], int(given["seq_lens"][token])
    span = max(span for span, start in enumerate(spans.starts) if start <= token)
    return given["page_table"][span], spans.prefix_lens[span] + token - spans.starts[span] + 1
