"""The drafter has rotary position embeddings (RoPE), stretched by YaRN (Peng et al., 2023). The target has none."""

import math

import torch
from torch import Tensor

from kimi_launch.workers.spec.drafter_config import DrafterConfig, Yarn


class Rope:
    """This object computes the rotations of the drafter's positions, and YaRN's factor for the attention scores."""

    def __init__(self, config: DrafterConfig, device: torch.device) -> None:
        yarn, width = config.rope, config.mla.qk_rope_head_dim
        pairs = torch.arange(width // 2, dtype=torch.float64)
        # Pairs that turn often within the trained length keep their speed, and slow ones are stretched in full.
        first = max(math.floor(_pair_that_turns(yarn.beta_fast, yarn, width)), 0)
        last = min(math.ceil(_pair_that_turns(yarn.beta_slow, yarn, width)), width - 1)
        stretch = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
        frequencies = yarn.rope_theta ** (-2 * pairs / width) * (1 - stretch + stretch / yarn.factor)
        self.score_factor = _growth(yarn, yarn.mscale_all_dim) ** 2
        self._frequencies = frequencies.float().to(device)
        magnitude = yarn.attn_factor * _growth(yarn, yarn.mscale) / _growth(yarn, yarn.mscale_all_dim)
        self._magnitude = torch.full((), magnitude, device=device)
        self._last_position = config.max_position_embeddings - 1

    def rotations(self, positions: Tensor) -> Tensor:
        """Returns each position's `freqs_cis` as FP32 [tokens, rope]: each pair's cosine and sine."""
        angles = positions.clamp(max=self._last_position)[:, None] * self._frequencies
        return torch.view_as_real(torch.polar(self._magnitude, angles)).flatten(1)


def _pair_that_turns(times: float, yarn: Yarn, width: int) -> float:
    return (
        width
        * math.log(yarn.original_max_position_embeddings / (2 * math.pi * times))
        / (2 * math.log(yarn.rope_theta))
    )


def _growth(yarn: Yarn, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(yarn.factor) if yarn.factor > 1 else 1.0
