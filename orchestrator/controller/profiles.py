"""This module takes a profile of a few steps on the ranks of some instances, and says where the traces are."""

import asyncio
import logging
import secrets
import time
from collections.abc import Sequence
from pathlib import Path

from kimi_launch.orchestrator.backend import ProfileResult, Refused, Unavailable
from kimi_launch.orchestrator.controller.group.worker_handle import WorkerHandle, call, error_of
from kimi_launch.orchestrator.controller.instance import Instance
from kimi_launch.orchestrator.utils.clock import loop_time
from kimi_launch.workers.messages import EngineCoreInput
from kimi_launch.workers.spec.status import ProfileStatus

logger = logging.getLogger("supervisor")

RECORDING_TIMEOUT_S = 600.0  # for the steps to come
SAVING_TIMEOUT_S = 300.0  # Stopping the profiler and exporting its trace hold up a rank's steps.

_POLL_S = 0.25
_ANSWER_TIMEOUT_S = 10.0


class Profiles:
    """This object runs one profile at a time, and remembers how the latest ended."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._starting = asyncio.Lock()
        self._latest: _Profile | None = None

    async def start(self, instances: Sequence[Instance], num_steps: int) -> list[Path]:
        """Returns the files that the ranks will write, once all are ready to record their next steps."""
        async with self._starting:
            if self._latest and not self._latest.task.done():
                raise Refused("a profile is under way; POST /stop_profile ends it", status=409)
            folder = await asyncio.to_thread(self._new_folder)
            self._latest = profile = _Profile(instances, num_steps, folder)
        await asyncio.wait(profile.starts.values(), timeout=_ANSWER_TIMEOUT_S)
        return list(profile.paths.values())

    async def stop(self) -> ProfileResult:
        async with self._starting:
            profile = self._latest
        if profile is None:
            return ProfileResult([], [])
        profile.stop_at = min(profile.stop_at, loop_time())
        return await asyncio.shield(profile.task)

    def _new_folder(self) -> Path:
        folder = self._folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        try:
            folder.mkdir(parents=True)
        except OSError as error:
            raise Unavailable(f"cannot write {self._folder}: {error.strerror}; mend that and ask again") from None
        return folder


class _Profile:
    """A profile follows its ranks until each has saved its trace, or has failed to."""

    def __init__(self, instances: Sequence[Instance], num_steps: int, folder: Path) -> None:
        self._num_steps = num_steps
        ranks = [(instance, worker) for instance in instances for worker in instance.group.workers]
        self.paths = {worker.index: folder / f"rank-{worker.index}.pt.trace.json.gz" for _, worker in ranks}
        self.starts = {
            worker.index: call(worker.actor.start_profile, num_steps, self.paths[worker.index]) for _, worker in ranks
        }
        self.stop_at = loop_time() + RECORDING_TIMEOUT_S
        self.task = asyncio.create_task(self._follow(ranks))

    async def _follow(self, ranks: Sequence[tuple[Instance, WorkerHandle]]) -> ProfileResult:
        statuses = await asyncio.gather(*(self._follow_rank(*rank) for rank in ranks))
        result = ProfileResult([], [])
        for (_, worker), status in zip(ranks, statuses, strict=True):
            if status.failure:
                result.failures.append(f"{worker}: {status.failure}")
            elif status.steps:
                result.files.append(self.paths[worker.index])
        logger.info("a profile has ended with %d traces%s", len(result.files), "\n  ".join(["", *result.failures]))
        return result

    async def _follow_rank(self, instance: Instance, worker: WorkerHandle) -> ProfileStatus:
        asked = self.starts[worker.index]
        while loop_time() < self.stop_at + SAVING_TIMEOUT_S:
            instance.allow_pause(SAVING_TIMEOUT_S)
            await asyncio.sleep(_POLL_S)
            if not asked.done():
                continue
            if error_of(asked):
                return ProfileStatus(ended=True, failure="it ended or was restarted during the profile")
            status: ProfileStatus = asked.result()
            if status.ended:
                return status
            stop = loop_time() >= self.stop_at
            if (stop or status.steps >= self._num_steps) and instance.state in ("serving", "draining"):
                instance.link.broadcast(EngineCoreInput(wake_ranks=True))  # An idle rank would never get to stop.
            asked = call(worker.actor.poll_profile, stop)
        return ProfileStatus(ended=True, failure=f"it has not saved its trace in {SAVING_TIMEOUT_S:g} s")
