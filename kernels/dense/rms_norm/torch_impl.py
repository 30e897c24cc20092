"""This is the torch version of RMSNorm."""

from torch import Tensor

from kimi_launch.kernels.common.cpu.rms import rms_norm


def row_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(x, weight, eps)
