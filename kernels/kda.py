"""The arguments that KDA's prefill and decode operators share."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

QK_NORM_EPS = 1e-6


@dataclass(frozen=True)
class KdaWeights:
    """A layer's small FP32 parameters, for this rank's `heads` of width `dim`."""

    conv: Tensor  # [3 * heads * dim, taps]; the last tap meets the current token
    a_log: Tensor  # [heads]
    dt_bias: Tensor  # [heads * dim]
    norm: Tensor  # [dim]
    eps: float  # of the output norm
    gate_lower_bound: float | None  # None: the log-decay is an unbounded softplus


class KdaInputs(NamedTuple):
    """A layer's projections, before any activation. Rows may be strided; columns are contiguous."""

    qkv: Tensor  # [tokens, 3 * heads * dim]: all queries, then all keys, then all values
    decay: Tensor  # [tokens, heads * dim], without `dt_bias`
    beta: Tensor  # [tokens, heads]
    gate: Tensor  # [tokens, heads * dim]

    def rows(self, rows: slice) -> "KdaInputs":
        return KdaInputs(*(tensor[rows] for tensor in self))
