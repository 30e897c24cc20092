"""YaRN stretches the drafter's rotary positions."""

import math

import torch
from torch import Tensor

from training.dspark.shape import YARN_BETA_FAST, YARN_BETA_SLOW, YARN_FACTOR, YARN_ORIGINAL_POSITIONS


def frequencies(width: int, theta: float) -> Tensor:
    """Returns [width / 2] radians a position. Fast pairs keep their rate, and slow ones are divided by the factor."""

    def pair_that_turns(times: int) -> float:
        return width * math.log(YARN_ORIGINAL_POSITIONS / (2 * math.pi * times)) / (2 * math.log(theta))

    low = max(math.floor(pair_that_turns(YARN_BETA_FAST)), 0)
    high = min(math.ceil(pair_that_turns(YARN_BETA_SLOW)), width - 1)
    pairs = torch.arange(width // 2)
    slowed = ((pairs - low) / (high - low)).clamp(0, 1)
    return torch.pow(theta, -2 * pairs / width) * (1 - slowed + slowed / YARN_FACTOR)


def softmax_scale(key_width: int) -> float:
    return (1 + 0.1 * math.log(YARN_FACTOR)) ** 2 / math.sqrt(key_width)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Turns the adjacent pairs of `x`, in FP32."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
    return torch.view_as_real(pairs * torch.complex(angles.cos(), angles.sin())).flatten(-2)
