"""Sampling noise that is a pure function of seed, choice, position and token id.

An answer then does not depend on what else is in the batch, on the layout, or on being recomputed.
The mixing function is SplitMix64 (Steele, Lea and Flood, 2014).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from kimi_launch.kernels.upload import upload


def to_int64(value: int) -> int:
    """The signed integer with the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


_STEP = to_int64(0x9E3779B97F4A7C15)
_ROUNDS = ((30, to_int64(0xBF58476D1CE4E5B9)), (27, to_int64(0x94D049BB133111EB)))


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Without the sign extension that torch's signed integers bring."""
    return (x >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def _absorb(state: Tensor, value: Tensor) -> Tensor:
    x = state + (value + 1) * _STEP
    for bits, multiplier in _ROUNDS:
        x.bitwise_xor_(_shift_right(x, bits)).mul_(multiplier)
    return x.bitwise_xor_(_shift_right(x, 31))


def gumbel_noise(keys: Sequence[tuple[int, int, int]], vocab: int, device: torch.device) -> Tensor:
    """FP32 [len(keys), vocab], always finite, for keys of (seed, choice, position)."""
    state = torch.zeros(len(keys), dtype=torch.int64)
    for column in torch.tensor([(to_int64(seed), choice, position) for seed, choice, position in keys]).T:
        state = _absorb(state, column)
    bits = _absorb(upload(state.tolist(), torch.int64, device)[:, None], torch.arange(vocab, device=device))
    # FP32 is finest near 0, so that end of the uniform is the one that becomes the long tail.
    uniform = _shift_right(bits, 24).float().add_(0.5).mul_(2.0**-40).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()
