"""Decode context parallelism (DCP) attends over MLA pages that neighbouring ranks share out between them.

A decode's queries are small and go to the pages. A prefill's are not, so there the pages come to the queries.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.workers.distributed.group import Group

# It maps queries [rows, heads, width] to their outputs and FP32 log-sum-exps, over the pages that this rank holds.
LocalAttention = Callable[[Tensor], tuple[Tensor, Tensor]]


class PageShares(NamedTuple):
    """Page shares say which pages each owner brings when a prefill gathers them."""

    counts: list[int]  # the number of pages from each owner
    own: Tensor  # int32: this rank's pages, by their numbers in its pool


def attend_at_owners(group: Group, attend: LocalAttention, query: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the attention of this rank's heads over all the ranks' pages, by an all-gather and an all-to-all.

    It also returns the owners' log-sum-exps, [owners, rows, heads].
    """
    if group.size == 1:
        out, lse = attend(query)
        return out, lse[None]
    out, lse = attend(group.all_gather(query).transpose(0, 1).flatten(1, 2))
    by_rank = [part.view(torch.uint8).unflatten(1, (group.size, -1)).transpose(0, 1) for part in (out, lse[..., None])]
    each = [1] * group.size
    arrived = group.all_to_all(torch.cat(by_rank, dim=3).contiguous(), each, each)  # [owners, rows, heads, bytes]
    outs = arrived[..., : -lse.itemsize].contiguous().view(out.dtype)
    lses = arrived[..., -lse.itemsize :].contiguous().view(lse.dtype)
    # An owner with no rows sent -inf and zeros. They never all do, for every query sees some row.
    return (outs * lses.softmax(dim=0)).sum(dim=0).to(out.dtype), lses[..., 0]


def gather_pages(group: Group, pages: Tensor, shares: PageShares) -> Tensor:
    """Returns a temporary pool of every owner's share, in rank order.

    Each owner broadcasts in place. An all-gather would pad the shares to the largest, which may be all the pages.
    """
    pool = pages.new_empty(sum(shares.counts), *pages.shape[1:])
    parts = pool.view(torch.uint8).split(shares.counts)  # gloo knows no FP8
    torch.index_select(pages.view(torch.uint8), 0, shares.own, out=parts[group.rank])
    for owner, part in enumerate(parts):
        if len(part):
            group.broadcast(part, owner)
    return pool
