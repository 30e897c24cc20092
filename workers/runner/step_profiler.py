"""This module records a few of a rank's steps with torch.profiler, on request.

The profiler sees only the thread that starts it, so that thread starts and stops it, between two steps. By then all of
the last step has been queued and its peers have its plan, so waiting for the device cannot deadlock. No collective is
added: each rank records, and may fail to, on its own.
"""

import gzip
import logging
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from kimi_launch.workers.spec.status import ProfileStatus

logger = logging.getLogger(__name__)


class StepProfiler:
    """A step profiler makes one trace. Only the runner's thread calls `before_step`; any thread may call the rest."""

    def __init__(self, num_steps: int, path: Path, device: torch.device) -> None:
        self._num_steps, self._path = num_steps, path
        self._activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if device.type == "cuda" else [])]
        self._profile: profile | None = None
        self._steps = 0
        self._asked_to_stop = self._ended = False
        self._failure: str | None = None

    def stop_soon(self) -> None:
        self._asked_to_stop = True

    def status(self) -> ProfileStatus:
        return ProfileStatus(ended=self._ended, steps=self._steps, failure=self._failure)

    def before_step(self, *, runs_model: bool) -> bool:
        """Returns whether it needs to hear of the next step too. It never raises."""
        try:
            if self._asked_to_stop or self._steps >= self._num_steps:
                self._stop()
                return False
            if runs_model and self._profile is None:
                self._profile = profile(activities=self._activities)
                self._profile.start()
        except Exception as error:
            self._fail(error)
            return False
        self._steps += runs_model
        return True

    def _stop(self) -> None:
        recorded, self._profile = self._profile, None
        if recorded is None:
            self._ended = True
            return
        recorded.stop()
        threading.Thread(target=self._save, args=(recorded,), name="trace", daemon=True).start()

    def _save(self, recorded: profile) -> None:
        """Runs in a thread, since the run folder may be on a slow disk. The trace appears whole or not at all."""
        partial = self._path.with_name(f"{self._path.name}.tmp")
        try:
            with tempfile.TemporaryDirectory() as folder:
                recorded.export_chrome_trace(plain := f"{folder}/trace.json")
                with open(plain, "rb") as source, gzip.open(partial, "wb", compresslevel=1) as target:
                    shutil.copyfileobj(source, target)
            partial.replace(self._path)
            self._ended = True
        except Exception as error:
            with suppress(OSError):
                partial.unlink()
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        logger.warning("the profile failed", exc_info=error)
        self._profile, self._failure, self._ended = None, f"{type(error).__name__}: {error}", True
