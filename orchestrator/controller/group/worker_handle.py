"""This module has the controller's view of one rank, and finds which ranks are holding up the rest."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kimi_launch.orchestrator.cluster.placement import ActorLocation
from kimi_launch.orchestrator.node.activity import Signs
from kimi_launch.workers.spec.status import RankStatus

Call = asyncio.Future[Any]

_INDEPENDENT_PHASES = ("checking", "loading")  # the phases in which a rank waits for no other's GPU


@dataclass
class WorkerHandle:
    """This is the controller's handle on one rank's actor, with the latest that is known of that rank."""

    index: int  # in the whole deployment
    actor: Any
    stage: int | None = None  # its pipeline stage, if there are several
    booked_on: str | None = None  # its node's address, which is known before its process is
    location: ActorLocation | None = None
    status: RankStatus | None = None  # the latest that it gave
    signs: Signs | None = None  # the latest signs of activity that it gave
    status_call: Call | None = None  # at most one is outstanding, so that they do not pile up on a hung rank

    def __str__(self) -> str:
        name = f"rank {self.index}" + ("" if self.stage is None else f" of stage {self.stage}")
        if self.location:
            return f"{name} (pid {self.location.pid} on {self.location.address})"
        return name + (f" (on {self.booked_on})" if self.booked_on else "")

    @property
    def cause_of_death(self) -> str:
        """Returns Ray's explanation for a rank that never ran, and so has no log."""
        error = error_of(self.status_call) if self.status_call and not self.location else None
        return f": {str(error).strip().splitlines()[-1][:300]}" if error and str(error).strip() else ""

    @property
    def last_phase(self) -> str:
        return self.status.phase if self.status else "starting"

    @property
    def answering(self) -> bool:
        return self.status_call is None or self.status_call.done()

    @property
    def dead(self) -> bool:
        return self.status_call is not None and error_of(self.status_call) is not None

    @property
    def phase(self) -> str:
        if self.dead:
            return "dead"
        return self.last_phase if self.answering else "unresponsive"

    @property
    def startup_progress(self) -> object:
        """Returns a value that keeps changing for as long as the rank's start-up gets further."""
        return self.signs, self.status and (self.status.phase, self.status.loaded_bytes, self.status.collectives)

    def poll_status(self) -> Call:
        if self.status_call is None or (self.answering and not self.dead):
            self.status_call = call(self.actor.status)
            self.status_call.add_done_callback(self._record_status)
        return self.status_call

    def _record_status(self, status_call: Call) -> None:
        if status_call.exception() is None:
            self.status, self.signs = status_call.result()


def describe_stragglers(workers: Sequence[WorkerHandle], candidates: Sequence[WorkerHandle]) -> str:
    """Names the ranks that do not answer, or else those that are behind in the stage that holds up the others."""
    if silent := [worker for worker in workers if not worker.answering]:
        return join_findings([f"{worker} does not answer, last seen {worker.last_phase}" for worker in silent])

    last = _stuck(workers, candidates)
    verb = "is behind, in phase" if len(last) < len(workers) else "is in phase"
    finding = join_findings([f"{worker} {verb} {worker.last_phase}" for worker in last])
    # A GPU's collective returns before it has run. So the rank that stands still is the one that next reads a result,
    # which in overlapped steps is always the leader.
    if len(workers) > 1 and any(
        each.status and each.status.gpu and each.last_phase not in _INDEPENDENT_PHASES for each in last
    ):
        return f"{finding}; the cause may be any rank's GPU or link, so look for Xid errors in each node's dmesg"
    return finding


def _stuck(workers: Sequence[WorkerHandle], candidates: Sequence[WorkerHandle]) -> list[WorkerHandle]:
    """Returns the ranks that hold up the others. A stage whose ranks all wait may only be waiting for another."""
    stages: dict[int, list[WorkerHandle]] = {}
    for worker in candidates:
        stages.setdefault(worker.stage or 0, []).append(worker)
    awaited = {each.status.awaited_stage for each in workers if each.status and each.status.awaited_stage in stages}
    busy = [stage for stage, ranks in stages.items() if not all(_progress(rank)[1] for rank in ranks)]
    # On GPUs a later stage's host also stands still, outside any collective, while its GPU waits for an earlier stage.
    if any(each.status and each.status.gpu for each in workers) or not busy:
        busy = sorted(stage for stage in awaited if stage is not None)[:1] or busy[:1] or [min(stages)]
    return [worker for stage in busy for worker in _behind(stages[stage])]


def _behind(stage: Sequence[WorkerHandle]) -> list[WorkerHandle]:
    """Returns the ranks of a stage that have entered the fewest collectives, and of those, the ones in none."""
    least = min(map(_progress, stage))
    return [worker for worker in stage if _progress(worker) == least]


def _progress(worker: WorkerHandle) -> tuple[int, bool]:
    return (worker.status.collectives, worker.status.waiting) if worker.status else (0, False)


def call(method: Any, *arguments: object) -> Call:
    """Calls an actor's method or a remote function, and returns an asyncio future of its result."""
    future = asyncio.wrap_future(method.remote(*arguments).future())
    future.add_done_callback(error_of)  # counts as retrieved: of many ranks' errors, we report only one
    return future


def error_of(future: Call) -> BaseException | None:
    return future.exception() if future.done() else None


def join_findings(findings: Sequence[str], limit: int = 3) -> str:
    more = f"; likewise {len(findings) - limit} more" if len(findings) > limit else ""
    return "; ".join(findings[:limit]) + more
