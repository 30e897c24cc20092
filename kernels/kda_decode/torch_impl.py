"""KDA decode in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.kda import KdaInputs, KdaWeights, delta_rule_inputs, gated_norm


def kda_decode(inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    slots = slots.long()
    recent = torch.cat([window.index_select(0, slots), inputs.qkv[:, None]], dim=1)
    window.index_copy_(0, slots, recent[:, 1:])
    convolved = F.silu((recent * weights.conv.T).sum(dim=1))
    qk, value, decay, beta = delta_rule_inputs(inputs._replace(qkv=convolved), weights)

    memory = state.index_select(0, slots).mul_(decay[..., None])
    qk = qk.transpose(1, 2)  # [sequences, heads, 2, dim]
    query, key = qk.unbind(2)
    read, recalled = (qk @ memory).unbind(2)
    written = (value - recalled).mul_(beta)
    state.index_copy_(0, slots, memory.addcmul_(key[..., None], written[..., None, :]))
    # The query was applied before the write, which saves a pass over the state; add what it missed.
    readout = torch.addcmul(read, (query * key).sum(dim=-1, keepdim=True), written)
    return gated_norm(readout, inputs.gate, weights)
