"""KDA's operators share these arguments, and these torch versions of the steps around the recurrence."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.common.cpu.rms import padded_length

QK_NORM_EPS = 1e-6


@dataclass(frozen=True)
class KdaWeights:
    """These are a KDA layer's small FP32 parameters, for this rank's `heads` of width `dim`."""

    conv: Tensor  # [3 * heads * dim, taps]; the last tap meets the current token
    a_log: Tensor  # [heads]
    dt_bias: Tensor  # [heads * dim]
    norm: Tensor  # [dim]
    eps: float  # of the output norm
    gate_lower_bound: float | None  # None: the log-decay is an unbounded softplus

    @cached_property
    def taps(self) -> Tensor:
        """Returns the convolution's weights as [taps, 3 * heads * dim]."""
        return self.conv.T.contiguous()

    @cached_property
    def rates(self) -> Tensor:
        """Returns the decay rates, [heads * dim]. They are negated where they multiply the softplus."""
        rates = self.a_log.exp()[:, None].repeat(1, len(self.norm)).flatten()
        return -rates if self.gate_lower_bound is None else rates

    @cached_property
    def unit_norm(self) -> Tensor:
        """Returns `norm`, scaled for a readout that is divided by its length, not by its root mean square."""
        return self.norm.mul(len(self.norm) ** 0.5)


class KdaInputs(NamedTuple):
    """These are a KDA layer's projections, before any activation. Rows may be strided; columns are contiguous."""

    qkv: Tensor  # [tokens, 3 * heads * dim]: all queries, then all keys, then all values
    decay: Tensor  # [tokens, heads * dim], without `dt_bias`
    beta: Tensor  # [tokens, heads]
    gate: Tensor  # [tokens, heads * dim]

    def rows(self, rows: slice) -> "KdaInputs":
        if rows.indices(tokens := self.qkv.shape[0]) == (0, tokens, 1):
            return self
        return KdaInputs(*(tensor[rows] for tensor in self))


def delta_rule_inputs(inputs: KdaInputs, weights: KdaWeights) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns what the delta rule takes, in FP32, from convolved inputs.

    That is unit queries and keys [tokens, 2, heads, dim], values and log-decays [tokens, heads, dim], and write
    strengths [tokens, heads, 1]. The queries lack their `dim^-0.5`.
    """
    tokens, heads = inputs.beta.shape
    qkv = inputs.qkv.float().view(tokens, 3, heads, -1)
    qk = qkv[:, :2]
    decays = log_decays(inputs.decay, weights).view(tokens, heads, -1)
    return qk / padded_length(qk, QK_NORM_EPS), qkv[:, 2], decays, inputs.beta.float().sigmoid()[..., None]


def log_decays(decay: Tensor, weights: KdaWeights) -> Tensor:
    """Returns the logarithms of the decay gates, FP32 [tokens, heads * dim]."""
    z = decay.to(torch.float32, copy=True).add_(weights.dt_bias)
    if weights.gate_lower_bound is None:
        return F.softplus(z).mul_(weights.rates)
    return z.mul_(weights.rates).sigmoid_().mul_(weights.gate_lower_bound)


def gated_norm(readout: Tensor, gate: Tensor, weights: KdaWeights) -> Tensor:
    """Applies the gated RMSNorm, and returns [tokens, heads * dim] in the gate's dtype.

    `readout` is FP32 [tokens, heads, dim], read out by unit queries. It is overwritten.
    """
    dim = readout.shape[-1]
    # Scaling the queries by dim^-0.5 before an RMSNorm is the same as scaling its eps by dim.
    normed = readout.div_(padded_length(readout, weights.eps * dim * dim)).mul_(weights.unit_norm)
    return normed.view(gate.shape).mul_(gate.float().sigmoid()).to(gate.dtype)
