"""Picking each row's token from some columns of its scores: top-k, top-p, the noise and the argmax in one pass.

The result is a *bid*: an integer that is greater for a better token. Ranks that split the vocabulary then need
only compare their bids.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

FAILED_ARGMAX = 2**63 - 1
MIN_TEMPERATURE = 1e-6  # where scores are divided by it
_LOW_HALF = 2**32 - 1
_MINUS_INFINITY = -0x7F800001  # as the high half of a bid


class Noise(NamedTuple):
    temperature: Tensor  # FP32 [rows]; at 0 the noise vanishes
    keys: Tensor  # int64 [rows], for `noise.gumbel_noise`


class TopKTopP(NamedTuple):
    """Top-k first, then top-p among those, at the row's temperature. Tokens that tie with the last are all kept."""

    top_k: Tensor  # int32 [rows], from 1; the width or more for no limit
    top_p: Tensor  # FP32 [rows]; 1 for no limit


class Draw(Protocol):
    def __call__(
        self, scores: Tensor, first_id: int, noise: Noise | None = None, limits: TopKTopP | None = None
    ) -> Tensor:
        """Each row's bid for the greatest `score + temperature * gumbel noise`, int64 [rows].

        scores: FP32 [rows, width], for the ids from `first_id` on; -inf forbids one. Rows may be strided
        limits: only with `noise`, and for scores of the whole vocabulary

        A row with NaN or +inf anywhere bids FAILED_BID.
        """


def packed_argmax(values: Tensor, token_ids: Tensor) -> Tensor:
    """The high half is the FP32 value, in an order that integers share. The low half prefers the lower id."""
    bits = (values + 0.0).view(torch.int32).long()  # the sum turns -0 into 0
    bids = (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | (_LOW_HALF - token_ids)
    return bids.where(values < torch.inf, FAILED_ARGMAX)


def unpack_argmax(bids: Tensor, failed: int) -> Tensor:
    """The token ids of the best of [bidders, rows], or `failed` where one has failed or all tokens were forbidden."""
    best = bids[0] if len(bids) == 1 else bids.amax(dim=0)
    return (~best & _LOW_HALF).where((best != FAILED_ARGMAX) & (best >> 32 != _MINUS_INFINITY), failed)
