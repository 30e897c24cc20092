"""This module adds up where a simulated deployment's time goes, and what its requests wait for."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping, Sequence

from kimi_launch.orchestrator.simulator.cost.step_cost import Cost
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import SchedulerOutput

PART = "part: "  # This begins the key of the devices' seconds in each part of a step.


class Usage:
    """The usage holds totals since the start. The queue's seconds are summed over its requests."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._num_replicas = settings.parallel_config.dp_size
        self._time = asyncio.get_running_loop().time
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._parts: defaultdict[str, float] = defaultdict(float)
        self._num_asleep, self._asleep_since_s = 0, 0.0

    def totals(self) -> dict[str, float]:
        self.note_sleeping(0)
        return {"elapsed_s": self._time(), **self._totals, **{PART + name: s for name, s in self._parts.items()}}

    def add_step(self, plans: Sequence[SchedulerOutput], cost: Cost, seconds: float) -> None:
        totals = self._totals
        self.add_parts(cost.parts)
        totals["steps"] += 1
        if any(plan.prefills for plan in plans):
            tokens = [plan.tokens for plan in plans]
            totals["prefill_s"] += seconds
            totals["prefill_step_tokens"] += sum(tokens) / len(tokens)
            totals["prefill_step_most_tokens"] += max(tokens)

    def add_parts(self, parts: Mapping[str, float]) -> None:
        for name, seconds in parts.items():
            self._parts[name] += seconds

    def add_transfer_wait(self, seconds: float) -> None:
        self._parts["waiting for the host tier"] += seconds / self._num_replicas

    def add_queue(self, scheduler: Scheduler, plan: SchedulerOutput, seconds: float) -> None:
        """Books one replica's requests for the length of a step, and the waiting ones under what they lack."""
        self._totals["running_s"] += len(scheduler.running) * seconds
        if scheduler.waiting:
            if not scheduler.kv_cache_manager.num_free_slots:
                lack = "slots"
            else:
                lack = "tokens" if plan.tokens == self._settings.max_num_tokens else "pages"
            self._totals[f"waiting_for_{lack}_s"] += len(scheduler.waiting) * seconds

    def note_sleeping(self, change: int) -> None:
        now_s = self._time()
        self._totals["idle_s"] += (now_s - self._asleep_since_s) * self._num_asleep / self._num_replicas
        self._num_asleep, self._asleep_since_s = self._num_asleep + change, now_s
