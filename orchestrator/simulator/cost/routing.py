"""The experts' load is that of the busiest rank, since all ranks wait for it. Tokens are taken to route at random."""

import math
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

from kimi_launch.workers.spec.model_config import MoeConfig


class ExpertLoad(NamedTuple):
    """A load is the share of a call's routing that falls on one rank."""

    experts: int  # that some token chose
    pairs: int  # of a token and an expert
    tokens: int  # that chose any of them


def busiest_load(moe: MoeConfig, groups: int, tokens: int, distinct: int) -> ExpertLoad:
    """Returns the load on the busiest of `groups` equal shares of the experts.

    Only `distinct` of the tokens choose for themselves: rows of padding all choose alike.
    """
    held, top_k = moe.num_experts // groups, moe.num_experts_per_token
    chosen = 1 - (1 - top_k / moe.num_experts) ** distinct  # the chance that an expert has work
    pairs = _largest(tokens * top_k, 1 / groups, groups)
    experts = min(_largest(held, chosen, groups), pairs)
    here = min(_largest(tokens, 1 - (1 - 1 / groups) ** top_k, groups), pairs)
    return ExpertLoad(experts, pairs, here)


def _largest(trials: int, chance: float, samples: int) -> int:
    """Estimates the largest of so many binomial samples, by the normal distribution with a term for the skew."""
    spread, z = math.sqrt(trials * chance * (1 - chance)), _largest_normal(samples)
    skew = (1 - 2 * chance) * (z * z - 1) / 6 if samples > 1 and spread > 0.5 else 0.0
    return min(max(round(trials * chance + z * spread + skew), 1), trials)


@cache
def _largest_normal(samples: int) -> float:
    """Returns the expected largest of so many standard normal samples, by Blom's formula."""
    return NormalDist().inv_cdf((samples - 0.375) / (samples + 0.25))
