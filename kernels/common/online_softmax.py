"""The online softmax lets torch attend to a context in pieces, and merge their results by log-sum-exp."""

from typing import NamedTuple

import torch
from torch import Tensor


class Attended(NamedTuple):
    """This is attention's result over one piece, in FP32. A query that saw nothing has zeros and -inf."""

    out: Tensor  # [..., queries, value]
    lse: Tensor  # [..., queries, 1]

    def merge(self, other: "Attended") -> "Attended":
        lse = torch.logaddexp(self.lse, other.lse)
        finite = _floored(lse)
        return Attended(self.out * (self.lse - finite).exp() + other.out * (other.lse - finite).exp(), lse)


def attend(scores: Tensor, values: Tensor) -> Attended:
    """Weighs `values` by the softmax of `scores`, which are scaled, masked with -inf, and overwritten."""
    top = _floored(scores.amax(dim=-1, keepdim=True))
    shares = scores.sub_(top).exp_()
    total = shares.sum(dim=-1, keepdim=True)  # at least 1, unless every score was masked
    return Attended((shares @ values).div_(total.clamp(min=1.0)), total.log().add_(top))


def _floored(x: Tensor) -> Tensor:
    """Makes `x` finite from below, so that subtracting it from -inf gives -inf, not NaN."""
    return x.clamp(min=torch.finfo(x.dtype).min)
