"""The sampling noise is a pure function of seed, choice, position and token id.

An answer then does not depend on what else is in the batch, on the layout, or on being recomputed.
The mixing function is SplitMix64 (Steele, Lea and Flood, 2014).
"""

import numpy as np
import torch
from torch import Tensor


def to_int64(value: int) -> int:
    """Returns the signed integer with the same low 64 bits."""
    return (value + 2**63) % 2**64 - 2**63


STEP = to_int64(0x9E3779B97F4A7C15)
ROUNDS = ((30, to_int64(0xBF58476D1CE4E5B9)), (27, to_int64(0x94D049BB133111EB)))


def stream_of(seed: int, choice: int) -> int:
    """Returns the part of the keys that all of a sequence's positions have in common."""
    state = _absorb(torch.tensor(0), torch.tensor(to_int64(seed)))
    return int(_absorb(state, torch.tensor(choice)))


def noise_keys(streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Returns int64 keys, on the host. The two arguments broadcast."""
    return _absorb(torch.from_numpy(streams), torch.from_numpy(positions.astype(np.int64))).numpy()


def gumbel_noise(keys: Tensor, token_ids: range) -> Tensor:
    """Returns FP32 [keys, token ids], which is always finite."""
    bits = _absorb(keys[:, None], torch.arange(token_ids.start, token_ids.stop, device=keys.device))
    # FP32 is finest near 0, so that end of the uniform is the one that becomes the long tail.
    uniform = _shift_right(bits, 24).float().add_(0.5).mul_(2.0**-40).clamp_(max=1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _shift_right(x: Tensor, bits: int) -> Tensor:
    """Shifts without the sign extension that torch's signed integers bring."""
    return (x >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def _absorb(state: Tensor, value: Tensor) -> Tensor:
    x = state + (value + 1) * STEP
    for bits, multiplier in ROUNDS:
        x.bitwise_xor_(_shift_right(x, bits)).mul_(multiplier)
    return x.bitwise_xor_(_shift_right(x, 31))
