"""This is the torch version of rotary position embeddings (RoPE), which only a drafter has."""

import torch
from torch import Tensor


def rotate(x: Tensor, rotations: Tensor) -> Tensor:
    """Turns adjacent pairs of the last axis, in FP32. `rotations` has each pair's cosine and sine in their places."""
    pairs = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True).unflatten(-1, (-1, 2))
    turned = torch.view_as_complex(pairs) * torch.view_as_complex(rotations.unflatten(-1, (-1, 2)))
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)
