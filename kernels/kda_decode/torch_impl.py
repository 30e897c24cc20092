"""KDA decode in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.kda import KdaInputs, KdaWeights, delta_rule_inputs, gated_norm

MAX_SPARSENESS = 2  # slots passed over for each one in use, up to which that is cheaper than copying


def kda_decode(inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor, slots: Tensor) -> Tensor:
    slots = slots.long()
    recent = torch.cat([window.index_select(0, slots), inputs.qkv[:, None]], dim=1)
    window.index_copy_(0, slots, recent[:, 1:])
    convolved = F.silu((recent * weights.conv.T.contiguous()).sum(dim=1))
    qk, value, log_decay, beta = delta_rule_inputs(inputs._replace(qkv=convolved), weights)
    step = qk.transpose(1, 2), value, log_decay.exp_(), beta

    # Copying the states out and back would double the traffic. Only a CPU knows their slots for free.
    used = slots.tolist() if slots.is_cpu else None
    if used and max(used) - min(used) < MAX_SPARSENESS * len(used):
        readout = _advance(state[min(used) : max(used) + 1], slots - min(used), *step)
    else:
        copies = state.index_select(0, slots)
        readout = _advance(copies, torch.arange(len(slots), device=slots.device), *step)
        state.index_copy_(0, slots, copies)
    return gated_norm(readout, inputs.gate, weights)


def _advance(states: Tensor, places: Tensor, qk: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Apply the delta rule in place to the states at `places`; the others decay by 1 and are written 0."""

    def spread(x: Tensor, elsewhere: float) -> Tensor:
        if states.shape[0] == 1:
            return x[:1]
        return x.new_full((states.shape[0], *x.shape[1:]), elsewhere).index_copy_(0, places, x)

    spread_qk = spread(qk, 0.0)  # [states, heads, 2, dim]
    read, recalled = (spread_qk @ states.mul_(spread(decay, 1.0)[..., None])).index_select(0, places).unbind(2)
    written = (value - recalled).mul_(beta)
    states.addcmul_(spread_qk[:, :, 1, :, None], spread(written, 0.0).unsqueeze(2))
    # The query was applied before the write, which saves a pass over the states; add what it missed.
    return torch.addcmul(read, qk.prod(dim=2).sum(dim=-1, keepdim=True), written)
