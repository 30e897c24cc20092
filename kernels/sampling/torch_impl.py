"""This is the torch version of the draw."""

import torch
from torch import Tensor

from kimi_launch.kernels.sampling import MIN_TEMPERATURE, Noise, TopKTopP, packed_argmax
from kimi_launch.kernels.sampling.noise import gumbel_noise


def draw(scores: Tensor, first_id: int, noise: Noise | None = None, limits: TopKTopP | None = None) -> Tensor:
    if noise is not None:
        temperature, token_ids = noise.temperature[:, None], range(first_id, first_id + scores.shape[1])
        noisy = gumbel_noise(noise.keys, token_ids).mul_(temperature).add_(scores)
        if limits is not None:
            noisy.masked_fill_(scores < _lowest_kept(scores, temperature, limits), -torch.inf)
        scores = noisy
    values, columns = scores.max(dim=1)  # NaN wins
    return packed_argmax(values, columns + first_id)


def _lowest_kept(scores: Tensor, temperature: Tensor, limits: TopKTopP) -> Tensor:
    width = scores.shape[1]
    top_k, top_p = limits.top_k[:, None].clamp(max=width), limits.top_p[:, None]
    ranked = scores.sort(dim=1, descending=True).values
    beyond = torch.arange(width, device=scores.device) >= top_k
    scaled = (ranked - ranked[:, :1]).div_(temperature.clamp(min=MIN_TEMPERATURE))
    mass = scaled.masked_fill_(beyond, -torch.inf).softmax(dim=1).cumsum_(dim=1)
    # Rounding can take the sum to 1 early, so a top_p of 1 must not be compared with it.
    kept = (mass < top_p.where(top_p < 1.0, torch.inf)).sum(dim=1, keepdim=True)
    return ranked.gather(1, kept.minimum(top_k - 1))
