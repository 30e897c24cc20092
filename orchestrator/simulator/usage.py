"""This module adds up where a simulated deployment's time goes, and what its requests wait for."""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

from kimi_launch.orchestrator.simulator.cost.step_cost import Cost
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import SchedulerOutput

PART = "part: "  # This begins the key of a mean device's seconds in each part of a step.
STAGE = "stage: "  # This begins the key of the seconds in which each stage's devices worked.
PREFILL_SIDE = "prefill side: "  # With `disaggregation`, this begins that side's keys.
LACKS = ("slots", "pages", "tokens")  # what a queue may wait for


class Usage:
    """The usage holds one role's totals since the start.

    The devices' seconds are those of a mean instance, and the queue's are summed over all requests.
    """

    def __init__(self, settings: EngineSettings, num_instances: int = 1) -> None:
        self._settings, self._num_instances = settings, num_instances
        self._num_replicas = num_instances * settings.parallel_config.dp_size
        self._time = asyncio.get_running_loop().time
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._parts: defaultdict[str, float] = defaultdict(float)
        self._num_asleep, self._asleep_since_s = 0, 0.0

    def totals(self) -> dict[str, float]:
        self.note_sleeping(0)
        return {"elapsed_s": self._time(), **self._totals, **{PART + name: s for name, s in self._parts.items()}}

    def add_step(self, plans: Sequence[SchedulerOutput], seconds: float) -> None:
        totals = self._totals
        totals["steps"] += 1
        if any(plan.prefills for plan in plans):
            tokens = [plan.tokens for plan in plans]
            totals["prefill_s"] += seconds / self._num_instances
            totals["prefill_step_tokens"] += sum(tokens) / len(tokens)
            totals["prefill_step_most_tokens"] += max(tokens)

    def add_stage(self, index: int, costs: Sequence[Cost], seconds: float) -> None:
        """Books a stage's part of a step. For what its devices did not use of `seconds`, they waited for a host."""
        share = 1 / (self._settings.parallel_config.pp_size * self._num_instances)
        for cost in costs:
            self._totals[f"{STAGE}{index}"] += cost.device_s / self._num_instances
            seconds -= cost.device_s
            for name, part_s in cost.parts.items():
                self._parts[name] += part_s * share
        self._parts["host"] += max(seconds, 0.0) * share

    def add_transfer_wait(self, seconds: float) -> None:
        awaited = "the host tier" if self._settings.role == "both" else "transfers"
        self._parts[f"waiting for {awaited}"] += seconds / self._num_replicas

    def add_queue(self, scheduler: Scheduler, seconds: float) -> None:
        """Books one replica's requests for the length of a step, and the waiting ones under what they lack."""
        self._totals["running_s"] += len(scheduler.running) * seconds
        if scheduler.waiting:
            self._totals[f"waiting_for_{self._lack(scheduler)}_s"] += len(scheduler.waiting) * seconds

    def note_sleeping(self, change: int) -> None:
        now_s = self._time()
        self._totals["idle_s"] += (now_s - self._asleep_since_s) * self._num_asleep / self._num_replicas
        self._num_asleep, self._asleep_since_s = self._num_asleep + change, now_s

    def _lack(self, scheduler: Scheduler) -> str:
        """Returns the one of `LACKS` that holds the queue up. With slots and pages, it waits for other prefills."""
        cache = scheduler.kv_cache_manager
        if not cache.num_free_slots:
            return "slots"
        # The cache also turns a prompt away while another computes its prefix, so a refusal alone proves nothing.
        refused = (len(state.token_ids) for state in scheduler.waiting.values() if state.refused_at is not None)
        wanted = self._settings.pages_for(max(refused, default=0))
        return "pages" if wanted > cache.num_pages - cache.usage().used_pages else "tokens"
