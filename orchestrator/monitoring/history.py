"""This module keeps the last few minutes as rates and means, for plots."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from kimi_launch.orchestrator.monitoring.metrics import share
from kimi_launch.orchestrator.monitoring.traffic import Traffic

SPAN_S = 300

Point = dict[str, float | None]  # A value is None if there was nothing to take a mean of.


@dataclass(frozen=True, slots=True)
class _Totals:
    uptime_s: float
    generated_tokens: int
    prompt_tokens: int
    first_tokens: int
    first_token_s: float
    later_tokens: int
    later_tokens_s: float
    device_hits: int
    host_hits: int


class History:
    """The history turns each sample's running totals into a point, and forgets points after `SPAN_S`."""

    def __init__(self) -> None:
        self._points: deque[tuple[float, Point]] = deque()
        self._totals: _Totals | None = None

    def points(self) -> list[Point]:
        """Returns the points, oldest first. Each covers the time since the one before."""
        return [{"uptime_s": round(uptime_s, 3)} | point for uptime_s, point in self._points]

    def add(self, uptime_s: float, traffic: Traffic, status: dict[str, Any]) -> None:
        device, host = status["cache"]["device"], status["cache"]["host"]
        now = _Totals(
            uptime_s=uptime_s,
            generated_tokens=traffic.generated_tokens,
            prompt_tokens=traffic.prompt_tokens,
            first_tokens=sum(traffic.first_token.counts),
            first_token_s=traffic.first_token.sum_s,
            later_tokens=traffic.later_tokens,
            later_tokens_s=traffic.between_outputs.sum_s,
            device_hits=device["hit_tokens"],
            host_hits=host["hit_tokens"],
        )
        then, self._totals = self._totals, now
        if then is None:
            return
        seconds = now.uptime_s - then.uptime_s
        point = {
            "generated_per_s": _mean(now.generated_tokens - then.generated_tokens, seconds),
            "prompt_per_s": _mean(now.prompt_tokens - then.prompt_tokens, seconds),
            "device_hits_per_s": _mean(now.device_hits - then.device_hits, seconds),
            "host_hits_per_s": _mean(now.host_hits - then.host_hits, seconds),
            "first_token_s": _mean(now.first_token_s - then.first_token_s, now.first_tokens - then.first_tokens),
            "per_token_s": _mean(now.later_tokens_s - then.later_tokens_s, now.later_tokens - then.later_tokens),
            "running": sum(replica["running"] for replica in status["replicas"]),
            "waiting": sum(replica["waiting"] for replica in status["replicas"]),
            "device_use": round(share(device["used_bytes"], device["capacity_bytes"]), 6),
            "host_use": round(share(host["used_bytes"], host["capacity_bytes"]), 6),
        }
        self._points.append((uptime_s, point))
        while self._points[0][0] < uptime_s - SPAN_S:
            self._points.popleft()


def _mean(total: float, count: float) -> float | None:
    return round(total / count, 6) if count else None
