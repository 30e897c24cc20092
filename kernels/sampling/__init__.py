"""The `draw` operator is Gumbel-max sampling, with top-k, top-p, the noise and the argmax in one pass.

Its result is a *packed argmax*: one integer that holds the best score and its token id, and is greater for a better
token. Ranks that split the vocabulary then need only compare their integers.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kimi_launch.kernels.common.cpu.tape import on_host, recording

FAILED_ARGMAX = 2**63 - 1
MIN_TEMPERATURE = 1e-6  # where scores are divided by it
_LOW_HALF = 2**32 - 1
NO_ARGMAX = -(2**63) + _LOW_HALF  # below every packed argmax
_MINUS_INFINITY = -0x7F800001  # as the high half of a packed argmax


class Noise(NamedTuple):
    """The noise of a step gives each row its temperature, and the key from which its Gumbel noise is made."""

    temperature: Tensor  # FP32 [rows]; at 0 the noise vanishes
    keys: Tensor  # int64 [rows], for `noise.gumbel_noise`


class TopKTopP(NamedTuple):
    """These limits keep each row's top-k tokens, and then the top-p among those, at the row's temperature.

    Tokens that tie with the last are all kept.
    """

    top_k: Tensor  # int32 [rows], from 1; the width or more for no limit
    top_p: Tensor  # FP32 [rows]; 1 for no limit


class Draw(Protocol):
    """This operator samples each row's token from some columns of its scores."""

    def __call__(
        self, scores: Tensor, first_id: int, noise: Noise | None = None, limits: TopKTopP | None = None
    ) -> Tensor:
        """Returns each row's packed argmax of `score + temperature * gumbel noise`, int64 [rows].

        scores: FP32 [rows, width], for the ids from `first_id` on; -inf forbids one. Rows may be strided
        limits: only with `noise`, and for scores of the whole vocabulary

        A row with NaN or +inf anywhere gives FAILED_ARGMAX.
        """


def packed_argmax(values: Tensor, token_ids: Tensor) -> Tensor:
    """Packs each value with its token id.

    The high half is the FP32 value, in an order that integers share. The low half prefers the lower id.
    """
    bits = (values + 0.0).view(torch.int32).long()  # the sum turns -0 into 0
    packed = (bits ^ (bits >> 31 & 0x7FFFFFFF)) << 32 | (_LOW_HALF - token_ids)
    return packed.where(values < torch.inf, FAILED_ARGMAX)


def unpack_argmax(packed: Tensor, failed: int) -> Tensor:
    """Returns the token ids of the best of [ranks, rows], or `failed` where one failed or no token was allowed."""
    if recording():  # Only a CPU has tapes.
        return on_host(_unpack_on_cpu, packed, failed)
    best = packed[0] if len(packed) == 1 else packed.amax(dim=0)
    return (~best & _LOW_HALF).where((best != FAILED_ARGMAX) & (best >> 32 != _MINUS_INFINITY), failed)


def _unpack_on_cpu(packed: Tensor, failed: int) -> Tensor:
    """Python's integers are quicker than seven of torch's calls."""
    bests = map(max, zip(*packed.tolist(), strict=True))
    ids = [failed if best == FAILED_ARGMAX or best >> 32 == _MINUS_INFINITY else ~best & _LOW_HALF for best in bests]
    return torch.tensor(ids, dtype=torch.int64)
