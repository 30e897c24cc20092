"""This is the torch version of KDA decode."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.common.cpu.panels import summed_products
from kimi_launch.kernels.common.cpu.rms import padded_length
from kimi_launch.kernels.dense.linear import linear
from kimi_launch.kernels.kda.types import QK_NORM_EPS, KdaInputs, KdaWeights, gated_norm, log_decays

MAX_SPARSENESS = 2  # slots passed over for each one in use, up to which that is cheaper than copying
LARGE_STATE = 2**16  # values of a slot, from which it pays to finish one while it is in a CPU's cache


def kda_decode(
    inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor, slots: Tensor, decay_up: Tensor | None = None
) -> Tensor:
    if decay_up is not None:
        inputs = inputs._replace(decay=linear(inputs.decay, decay_up))
    # Copying the states out and back would double the traffic. Only a CPU knows their slots for free.
    used = slots.tolist() if slots.is_cpu else []
    if len(used) == 1:
        return _lone_token(inputs, weights, window[used[0]], state[used[0]])
    (rows, heads), slots = inputs.beta.shape, slots.long()
    recent = torch.cat([window.index_select(0, slots), inputs.qkv.unsqueeze(1)], 1)
    window.index_copy_(0, slots, recent[:, 1:])
    qkv = F.silu(recent.float().mul_(weights.taps).sum(1)).view(rows, 3, heads, -1).transpose(1, 2)
    qk, value = qkv.split_with_sizes((2, 1), 2)
    decay = log_decays(inputs.decay, weights).exp_().view(rows, heads, -1, 1)
    step = qk / padded_length(qk, QK_NORM_EPS), value, decay, inputs.beta.float().sigmoid().view(rows, heads, 1, 1)

    if used and state.numel() >= LARGE_STATE * state.shape[0]:
        readout = _advance_each([state[slot] for slot in used], *step)
    elif used and max(used) - min(used) < MAX_SPARSENESS * len(used):
        readout = _advance(state[min(used) : max(used) + 1], slots - min(used), *step)
    else:
        copies = state.index_select(0, slots)
        readout = _advance(copies, torch.arange(rows, device=slots.device), *step)
        state.index_copy_(0, slots, copies)
    return gated_norm(readout.contiguous().view(rows, heads, -1), inputs.gate, weights)


def _lone_token(inputs: KdaInputs, weights: KdaWeights, window: Tensor, state: Tensor) -> Tensor:
    """Decodes one sequence in the fewest torch calls, which are all that it costs."""
    heads = state.shape[0]
    recent = torch.cat([window, inputs.qkv])
    window.copy_(recent[1:])
    qkv = F.silu(recent.float().mul_(weights.taps).sum(0)).view(3, heads, 1, -1)
    query, key, _ = qkv.div(padded_length(qkv, QK_NORM_EPS)).unbind()
    state.mul_(log_decays(inputs.decay, weights).exp_().view(heads, -1, 1))
    written = qkv[2].sub_(torch.bmm(key, state)).mul_(inputs.beta.float().sigmoid().view(heads, 1, 1))
    state.addcmul_(key.view(heads, -1, 1), written)
    return gated_norm(torch.bmm(query, state), inputs.gate, weights)


def _advance_each(states: list[Tensor], qk: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    query, key = qk.split_with_sizes((1, 1), 2)
    written, reads = value.contiguous(), []
    rows = (x.unbind() for x in (qk.contiguous(), (key * beta).mT, decay, written))
    for state, both, weighted_key, factors, news in zip(states, *rows, strict=True):
        read, recalled = summed_products(both, state.mul_(factors)).split_with_sizes((1, 1), 1)
        state.addcmul_(weighted_key, news.sub_(recalled))
        reads.append(read)
    return torch.stack(reads).addcmul_((query * key).sum(-1, keepdim=True).mul_(beta), written)


def _advance(states: Tensor, places: Tensor, qk: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Applies the delta rule in place to the states at `places`; the others decay by 1 and are written 0."""

    def spread(x: Tensor, elsewhere: float) -> Tensor:
        if states.shape[0] == 1:
            return x[:1]
        return x.new_full((states.shape[0], *x.shape[1:]), elsewhere).index_copy_(0, places, x)

    spread_qk = spread(qk, 0.0)  # [states, heads, 2, dim]
    read, recalled = (spread_qk @ states.mul_(spread(decay, 1.0))).index_select(0, places).split_with_sizes((1, 1), 2)
    written = (value - recalled).mul_(beta)
    states.addcmul_(spread_qk[:, :, 1, :, None], spread(written, 0.0))
    # The query was applied before the write, which saves a pass over the states; add what it missed.
    return torch.addcmul(read, qk.prod(dim=2, keepdim=True).sum(dim=-1, keepdim=True), written)
