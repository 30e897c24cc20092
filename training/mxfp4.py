"""In MXFP4, runs of 32 inputs share a power of two, and each keeps a sign and one of eight magnitudes."""

import torch
from torch import Tensor

from kimi_launch.kernels.registry.support import MXFP4_GROUP

_MAGNITUDES = torch.tensor([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0])
_MIDPOINTS = (_MAGNITUDES[:-1] + _MAGNITUDES[1:]) / 2
_SCALE_BIAS = 127


def _quantise(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the runs `[..., runs, 32]`, their indices into the magnitudes, and their exponents `[..., runs, 1]`."""
    runs = weight.detach().contiguous().unflatten(-1, (-1, MXFP4_GROUP))
    # The least power of two that clips nothing.
    exponents = (runs.abs().amax(-1, keepdim=True) / _MAGNITUDES[-1]).log2().ceil().clamp(min=-100)
    return runs, torch.bucketize(runs.abs() / exponents.exp2(), _MIDPOINTS), exponents


def rounded(weight: Tensor) -> Tensor:
    """Returns the values that `pack` stores. The gradient passes straight through."""
    runs, indices, exponents = _quantise(weight)
    return (_MAGNITUDES[indices].copysign(runs) * exponents.exp2()).flatten(-2) + (weight - weight.detach())


def pack(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a checkpoint's `weight_packed` and `weight_scale`."""
    runs, indices, exponents = _quantise(weight)
    nibbles = (indices + 8 * (runs < 0)).flatten(-2).to(torch.uint8)
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, (exponents.squeeze(-1) + _SCALE_BIAS).to(torch.uint8)


def unpack(packed: Tensor, scales: Tensor) -> Tensor:
    nibbles = torch.stack([packed & 15, packed >> 4], -1).flatten(-2).long()
    runs = torch.cat([_MAGNITUDES, -_MAGNITUDES])[nibbles].view(*scales.shape, MXFP4_GROUP)
    return (runs * (scales.float() - _SCALE_BIAS).exp2()[..., None]).flatten(-2)
