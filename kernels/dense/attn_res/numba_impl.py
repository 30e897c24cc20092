"""This is the Numba version of the residual add, mix and norm."""

import math

from torch import Tensor

from kimi_launch.kernels.common.jit.language import (
    Pointer,
    clear,
    full,
    given,
    load,
    row,
    scratch,
    store,
    total,
)
from kimi_launch.kernels.common.jit.launch import Kernel, optional
from kimi_launch.kernels.common.jit.target import LANES
from kimi_launch.kernels.dense.attn_res import Mix
from kimi_launch.kernels.dense.rms_norm.numba_impl import inverse_rms, normalise


def residual_mix(running: Tensor, update: Tensor | None, mix: Mix | None, norm: Tensor, eps: float) -> Tensor:
    (tokens, hidden), out = running.shape, running.new_empty(running.shape)
    blocks, mix_norm, proj = mix or (running, norm, norm)
    count, token_stride = (blocks.shape[0], blocks.stride(1)) if mix else (0, 0)
    update = optional(update, running.dtype)
    _residual_mix(tokens, running, update, blocks, mix_norm, proj, norm, out, count, token_stride, hidden, float(eps))
    return out


@Kernel
def _residual_mix(
    token: int,
    running: Pointer,
    update: Pointer,
    blocks: Pointer,
    mix_norm: Pointer,
    proj: Pointer,
    norm: Pointer,
    out: Pointer,
    count: int,
    token_stride: int,
    hidden: int,
    eps: float,
) -> None:
    own = row(running, token)
    if given(update):
        for at in range(0, hidden, LANES):
            store(own + at, load(own + at, hidden - at) + load(row(update, token) + at, hidden - at), hidden - at)
    if count == 0:
        normalise(own, norm, row(out, token), hidden, eps)
        return
    mixed, top, weight_sum = scratch(1, hidden), -math.inf, 0.0
    clear(mixed, hidden)
    for index in range(count + 1):  # an online softmax
        candidate, sums = own if index == count else row(blocks, index) + token * token_stride, full(0.0)
        for at in range(0, hidden, LANES):
            scoring = load(mix_norm + at, hidden - at) * load(proj + at, hidden - at)
            sums = sums + load(candidate + at, hidden - at) * scoring
        score = total(sums) * inverse_rms(candidate, hidden, eps)
        kept, weight = math.exp(top - max(top, score)), math.exp(score - max(top, score))
        top, weight_sum = max(top, score), weight_sum * kept + weight
        for at in range(0, hidden, LANES):
            store(mixed + at, load(mixed + at, LANES) * kept + load(candidate + at, hidden - at) * weight, LANES)
    # Dividing the mix by the weights' sum before an RMSNorm is the same as multiplying eps by that sum's square.
    normalise(mixed, norm, row(out, token), hidden, eps * weight_sum * weight_sum)
