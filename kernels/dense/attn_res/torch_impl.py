"""This is the torch version of the residual add, mix and norm."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.cpu.rms import padded_length, rms_norm
from kimi_launch.kernels.dense.attn_res import Mix


def residual_mix(running: Tensor, update: Tensor | None, mix: Mix | None, norm: Tensor, eps: float) -> Tensor:
    if update is not None:
        running.add_(update)
    if mix is None:
        return rms_norm(running, norm, eps)
    return rms_norm(mixture(running, mix, eps), norm.float(), eps).to(running.dtype)


def mixture(running: Tensor, mix: Mix, eps: float) -> Tensor:
    """Returns the mix in FP32, before the block's norm."""
    candidates = torch.cat([mix.block_residuals, running.unsqueeze(0)]).float()  # [rows + 1, tokens, hidden]
    hidden = running.shape[1]
    scores = candidates.matmul(mix.norm.float().mul(mix.proj).mul_(hidden**0.5).unsqueeze(1))
    return candidates.mul_(scores.div_(padded_length(candidates, eps * hidden)).softmax(0)).sum(0)
