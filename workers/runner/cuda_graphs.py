"""A CUDA graph captures a function of static buffers once, and its replay then costs the host one launch.

A function may leave some of its work out with `graph_break`. It is then captured in pieces, as in SGLang's breakable
graphs, and that work runs eagerly between their replays.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import Staged
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.spec.errors import LaunchError, error_summary

Result = TypeVar("Result")
Work = Callable[[], Any]
Capturer = Callable[[Work], Work]  # its result replays the same device work, with none of the Python

_break_capture: ContextVar[Callable[[Work], None] | None] = ContextVar("break_capture", default=None)


class GraphError(LaunchError):
    """A graph could not be captured, or replays wrongly. It is raised on all ranks or on none."""


class CaptureError(Exception):
    """CUDA refused a capture. Nothing runs during one, so no peer is left waiting for this rank in a collective."""


def raise_any_fault(cpu_group: Group, fault: str | None) -> None:
    """Raises `GraphError` if any rank has a fault: NCCL needs the ranks to replay only what all of them captured."""
    faults = cpu_group.gather_objects(fault)
    if ranks := [rank for rank, each in enumerate(faults) if each]:
        where = "" if len(ranks) == cpu_group.size else f" (on ranks {ranks})"
        raise GraphError(f"{faults[ranks[0]]}{where}")


def graph_break(work: Work) -> None:
    """Runs `work`. During a capture it does not, and has every replay run it at this point."""
    if break_capture := _break_capture.get():
        break_capture(work)
    else:
        work()


def capture_in_pieces(work: Work, capture_piece: Callable[[], AbstractContextManager[Work]]) -> Work:
    """Returns the replay of `work`. `capture_piece` captures what runs within it, and yields the replay of that."""
    with ExitStack() as piece:
        replays = [piece.enter_context(capture_piece())]

        def break_capture(eager_work: Work) -> None:
            piece.close()
            replays.extend([eager_work, piece.enter_context(capture_piece())])

        token = _break_capture.set(break_capture)
        try:
            result = work()
        finally:
            _break_capture.reset(token)

    def replay() -> Any:
        for each in replays:
            each()
        return result

    return replay


class Graph(Generic[Result]):
    """A graph is a function with static input buffers, which runs eagerly until it is captured.

    `function` may depend on its inputs' shapes, but must read their values only on the device.
    """

    def __init__(
        self, function: Callable[[list[Tensor]], Result], arrays: Sequence[np.ndarray], device: torch.device
    ) -> None:
        self.inputs = Staged(arrays, device)
        self._function = function
        self._replay: Callable[[], Result] | None = None

    def capture(self, capturer: Capturer) -> None:
        self._replay = capturer(self.run_eagerly)

    @property
    def captured(self) -> bool:
        return self._replay is not None

    def discard(self) -> None:
        """Drops the capture. From now on the function runs eagerly, on the same padded inputs."""
        self._replay = None

    def run(self) -> Result:
        """Returns the function's result. Graphs share their memory, so it holds only until the next one runs."""
        return self._replay() if self._replay else self.run_eagerly()

    def run_eagerly(self) -> Result:
        return self._function(self.inputs.tensors)


class CudaGraphCapturer:
    """This object captures CUDA graphs into one memory pool.

    Capture the largest first, so that the smaller ones fit in the memory that it has used.
    """

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, work: Work) -> Work:
        # What is done only once, such as making cuBLAS's workspace for this stream, must not be captured.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # around the capture too, which leaves its stream current if it fails
            work()
            try:
                return capture_in_pieces(work, self._capture_piece)
            except RuntimeError as error:
                raise CaptureError(error_summary(error)) from error

    @contextmanager
    def _capture_piece(self) -> Iterator[Work]:
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog polls events from another thread, which the default mode would take for an error.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            yield graph.replay


def capturer_for(device: torch.device) -> Capturer | None:
    return CudaGraphCapturer(device) if device.type == "cuda" else None
