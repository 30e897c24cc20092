"""A goal is what the user asks of a plan: a workload, its limits, and perhaps a number of GPUs."""

import math
from dataclasses import dataclass

from kimi_launch.orchestrator.simulator.cost.profile import Profile
from kimi_launch.orchestrator.workloads.agents import Agents
from kimi_launch.orchestrator.workloads.trace import TraceReplay

# A part of a deployment, simulated briefly, must be better than the limits by these factors.
FIRST_TOKEN_MARGIN, SPEED_MARGIN = 1.25, 1.1


@dataclass(frozen=True)
class Limits:
    """Nine requests in ten must keep each of these that is given."""

    first_token_s: float | None = None
    tokens_per_s: float | None = None

    def with_margin(self) -> "Limits":
        return Limits(
            self.first_token_s and self.first_token_s / FIRST_TOKEN_MARGIN,
            self.tokens_per_s and self.tokens_per_s * SPEED_MARGIN,
        )

    def headrooms(self, first_token_s: float, tokens_per_s: float | None) -> tuple[float, float]:
        """Returns the factor by which each figure is better than its limit. Answers of one token have no speed."""
        return (
            self.first_token_s / first_token_s if self.first_token_s else math.inf,
            tokens_per_s / self.tokens_per_s if self.tokens_per_s and tokens_per_s is not None else math.inf,
        )


@dataclass(frozen=True, kw_only=True)
class Goal:
    """A goal has a workload and its limits. Without `gpus`, it asks for the fewest that meet them."""

    workload: Agents | TraceReplay
    limits: Limits = Limits()
    gpus: int | None = None
    effort: int = 1  # It scales how much is simulated.
    acceptance: float | None = None
    profile: Profile | None = None
