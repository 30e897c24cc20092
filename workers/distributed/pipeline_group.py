"""A pipeline group joins the ranks that have the same place in each stage. They talk in pairs, never all at once."""

import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from kimi_launch.workers.distributed.frames import from_frames, to_frames

logger = logging.getLogger(__name__)

_TENSORS, _PLANS, _REPORTS = range(3)  # These are tags, since on CPUs one process group carries all three.


class PipelineGroup:
    """This group passes a step's tensors from stage to stage. Its first rank also sends plans, and gets reports.

    No send makes its rank wait, or a stage could not start a step while the next stage runs the one before it.
    """

    def __init__(self, handle: dist.ProcessGroup | None = None, cpu_handle: dist.ProcessGroup | None = None) -> None:
        self._handle, self._cpu_handle = handle, cpu_handle
        self.size = handle.size() if handle else 1
        self.rank = handle.rank() if handle else 0
        self.waiting = False  # for another stage's plan or tensors, or for it to take ours
        self._sends: deque[tuple[dist.Work, Tensor]] = deque()
        self._plan_sender = ThreadPoolExecutor(1, "plans")

    def send_tensor(self, x: Tensor, max_pending: int) -> None:
        """Queues a send to the next stage. `x` is contiguous, and nothing may write to it again."""
        self.wait_for_sends(max_pending - 1)
        work = dist.isend(x, group=self._handle, group_dst=self.rank + 1, tag=_TENSORS)
        assert work is not None
        self._sends.append((work, x))

    def wait_for_sends(self, max_pending: int = 0) -> None:
        with self._waiting():
            while len(self._sends) > max_pending:
                self._sends.popleft()[0].wait()

    def receive_tensor(self, out: Tensor) -> None:
        """Fills `out` from the stage before. On a GPU the stream waits for that, and the host does not."""
        with self._waiting():
            dist.recv(out, group=self._handle, group_src=self.rank - 1, tag=_TENSORS)

    def send_plan(self, plan: object) -> None:
        """Queues a value for `receive_plan` in every later stage."""
        frames = to_frames(plan)
        for stage in range(1, self.size):
            self._plan_sender.submit(self._send_frames, frames, stage, _PLANS)

    def receive_plan(self) -> Any:
        with self._waiting():
            return from_frames(partial(self._receive_frame, 0, _PLANS))

    def send_report(self, report: object) -> None:
        """Returns once the first stage has taken the report. Call it, and `receive_report`, from a thread."""
        self._send_frames(to_frames(report), 0, _REPORTS)

    def receive_report(self, stage: int) -> Any:
        return from_frames(partial(self._receive_frame, stage, _REPORTS))

    def close(self) -> None:
        """Waits until all that was sent has been taken."""
        self.wait_for_sends()
        self._plan_sender.shutdown()

    def _send_frames(self, frames: list[Tensor], stage: int, tag: int) -> None:
        try:
            for frame in frames:
                dist.send(frame, group=self._cpu_handle, group_dst=stage, tag=tag)
        except RuntimeError:
            # Nobody waits for this thread. The receiver fails too, or else the watchdog ends the wait.
            logger.exception("a message to stage %d could not be sent", stage)

    def _receive_frame(self, stage: int, tag: int, frame: Tensor) -> Tensor:
        dist.recv(frame, group=self._cpu_handle, group_src=stage, tag=tag)
        return frame

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self.waiting = True
        yield
        self.waiting = False
