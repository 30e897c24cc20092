"""The arguments that KDA's prefill and decode share, and the steps around the recurrence in torch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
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


def delta_rule_inputs(inputs: KdaInputs, weights: KdaWeights) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """From convolved inputs, in FP32: unit queries and keys [tokens, 2, heads, dim], values and
    log-decays [tokens, heads, dim], and write strengths [tokens, heads, 1]. Queries lack their `dim^-0.5`.
    """
    tokens, heads = inputs.beta.shape
    qkv = inputs.qkv.float().view(tokens, 3, heads, -1)
    qk = qkv[:, :2]
    qk = qk * torch.linalg.vector_norm(qk, dim=-1, keepdim=True).square_().add_(QK_NORM_EPS).rsqrt_()
    z = (inputs.decay + weights.dt_bias).view(tokens, heads, -1)
    rate = weights.a_log.exp()[:, None]
    if weights.gate_lower_bound is None:
        log_decay = F.softplus(z).mul_(-rate)
    else:
        log_decay = z.mul_(rate).sigmoid_().mul_(weights.gate_lower_bound)
    return qk, qkv[:, 2], log_decay, inputs.beta.float().sigmoid()[..., None]


def gated_norm(readout: Tensor, gate: Tensor, weights: KdaWeights) -> Tensor:
    """FP32 [tokens, heads, dim], read out by unit queries, to [tokens, heads * dim] in the gate's dtype."""
    dim = readout.shape[-1]
    # Scaling the queries by dim^-0.5 before an RMSNorm is the same as scaling its eps by dim.
    normed = F.rms_norm(readout, (dim,), weights.norm, weights.eps * dim)
    return normed.view(gate.shape).mul_(gate.float().sigmoid()).to(gate.dtype)
