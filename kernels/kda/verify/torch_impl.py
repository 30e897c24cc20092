"""The torch version of KDA verification takes a run as one small chunk, so a longer run needs no more operations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.common.runs import Records, VerifyMetadata
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights, delta_rule_inputs, gated_norm


def _padding(runs: VerifyMetadata) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the rows that pad all runs to the longest, each real row's place among those, and the rows of no run.

    A run repeats its own last token: a neighbour's might be NaN, which a weight of 0 would not remove.
    """
    _, starts, lengths = runs.table.long()
    ends, rows = starts + lengths, torch.arange(max(runs.tokens, runs.longest), device=starts.device)
    padded = (starts[:, None] + rows[: runs.longest]).minimum(ends[:, None] - 1).clamp_(min=0).flatten()
    rows = rows[: runs.tokens]
    run = (rows[:, None] >= ends[:-1]).sum(dim=1)
    return padded, run * runs.longest + (rows - starts[run]).clamp_(max=runs.longest - 1), (rows >= ends[-1])[:, None]


def kda_verify(
    inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor, runs: VerifyMetadata, records: Records
) -> Tensor:
    count, longest, slots = runs.table.shape[1], runs.longest, runs.table[0]
    padding = None if runs.even else _padding(runs)
    even = KdaInputs(*(x.index_select(0, padding[0]) for x in inputs)) if padding else inputs

    raw = records.qkv[slots, :longest] = even.qkv.unflatten(0, (count, longest))
    recent = torch.cat([window.index_select(0, slots), raw], dim=1).unfold(1, longest, 1)  # [runs, taps, channels, run]
    convolved = F.silu((recent.mT * weights.taps[:, None]).sum(dim=1)).flatten(0, 1)
    qk, value, log_decay, beta = delta_rule_inputs(even._replace(qkv=convolved), weights)
    qk, value, log_decay, beta = (  # each [runs, heads, run, ...]
        x.unflatten(0, (count, longest)).transpose(1, 2) for x in (qk.transpose(1, 2), value, log_decay, beta)
    )
    key = qk[:, :, :, 1]

    # In FP64, or one shut gate would drown its neighbours in the sum.
    since_start = log_decay.cumsum(dim=2, dtype=torch.float64)
    between = (since_start[:, :, :, None] - since_start[:, :, None]).float().clamp_(max=0.0).exp_()
    attend, overlap = (qk @ between.mul_(key[:, :, None]).mT).unbind(3)  # with each earlier key, decayed over the gap
    decayed = (qk * since_start.float().exp_()[:, :, :, None]).flatten(2, 3)
    read, recalled = (decayed @ state.index_select(0, slots)).unflatten(2, (longest, 2)).unbind(3)
    written = torch.linalg.solve_triangular(overlap * beta, (value - recalled) * beta, upper=False, unitriangular=True)

    records.steps[slots, :longest] = torch.stack([key, log_decay, written], dim=1).permute(0, 3, 1, 2, 4)
    # A draft's NaN would survive its weight of 0 in earlier tokens, so it goes only to its own.
    finite = written.nan_to_num(0.0, 0.0, 0.0)
    readout = (attend.tril() @ finite).add_(read).add_(written - finite).transpose(1, 2).flatten(0, 1)
    if padding is None:
        return gated_norm(readout.contiguous(), inputs.gate, weights)
    _, real, spare = padding
    return gated_norm(readout.index_select(0, real), inputs.gate, weights).masked_fill_(spare, 0.0)
