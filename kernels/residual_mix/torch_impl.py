"""The residual add, mix and norm in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.residual_mix import Mix


def residual_mix(running: Tensor, update: Tensor | None, mix: Mix | None, norm: Tensor, eps: float) -> Tensor:
    if update is not None:
        running += update
    if mix is None:
        return F.rms_norm(running, norm.shape, norm, eps)
    return F.rms_norm(mixture(running, mix, eps), norm.shape, norm.float(), eps).to(running.dtype)


def mixture(running: Tensor, mix: Mix, eps: float) -> Tensor:
    """In FP32, before the block's norm."""
    candidates = torch.cat([mix.snapshots, running[None]]).float()  # [rows + 1, tokens, hidden]
    mean_square = torch.linalg.vector_norm(candidates, dim=-1).square_().div_(running.shape[1])
    scores = (candidates @ (mix.norm.float() * mix.proj)).mul_(mean_square.add_(eps).rsqrt_())
    return candidates.mul_(scores.softmax(dim=0)[..., None]).sum(dim=0)
