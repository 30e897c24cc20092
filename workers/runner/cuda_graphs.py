"""CUDA graphs: a function of static buffers is recorded once, and then costs the host one launch."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import Staged
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.spec.errors import LaunchError, error_summary
from kimi_launch.workers.spec.settings import EngineSettings

Work = Callable[[], Tensor]
Capturer = Callable[[Work], Work]  # gives what does the same device work again, with none of the Python


class GraphError(LaunchError):
    """A graph could not be recorded, or replays wrongly. It is raised on all ranks or on none."""


class CaptureError(Exception):
    """CUDA refused a capture. Nothing runs during one, so no peer is left waiting for this rank in a collective."""


def raise_any_fault(host: Group, fault: str | None) -> None:
    """Raises `GraphError` if any rank has a fault: NCCL needs the ranks to replay only what all of them recorded."""
    faults = host.gather_objects(fault)
    if ranks := [rank for rank, each in enumerate(faults) if each]:
        where = "" if len(ranks) == host.size else f" (on ranks {ranks})"
        raise GraphError(f"{faults[ranks[0]]}{where}")


class Graph:
    """`function` may depend on its inputs' shapes, but must read their values only on the device."""

    def __init__(
        self, function: Callable[[list[Tensor]], Tensor], arrays: Sequence[np.ndarray], device: torch.device
    ) -> None:
        self.inputs = Staged(arrays, device)
        self._function = function
        self._replay: Work | None = None

    def capture(self, recorder: Capturer) -> None:
        self._replay = recorder(self.run_eagerly)

    @property
    def captured(self) -> bool:
        return self._replay is not None

    def discard(self) -> None:
        """From now on it runs eagerly, on the same padded inputs."""
        self._replay = None

    def run(self) -> Tensor:
        """Graphs share their memory, so the result holds only until the next one runs."""
        return self._replay() if self._replay else self.run_eagerly()

    def run_eagerly(self) -> Tensor:
        return self._function(self.inputs.tensors)


class CudaGraphCapturer:
    """Record the largest first, so that the smaller ones fit in the memory that it has used."""

    def __init__(self, device: torch.device) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def __call__(self, work: Work) -> Work:
        # What is done only once, such as making cuBLAS's workspace for this stream, must not be recorded.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):  # around the capture too, which leaves its stream current if it fails
            work()
            graph = torch.cuda.CUDAGraph()
            try:
                # NCCL's watchdog polls events from another thread, which the default mode would take for an error.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    result = work()
            except RuntimeError as error:
                raise CaptureError(error_summary(error)) from error

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def capturer_for(device: torch.device) -> Capturer | None:
    return CudaGraphCapturer(device) if device.type == "cuda" else None


def padded_size(settings: EngineSettings, sizes: Sequence[int], size: int) -> int | None:
    """The first of the ascending `sizes` that takes `size`."""
    index = bisect_left(sizes, size)
    return sizes[index] if index < len(sizes) and (settings.cuda_graph_enable_padding or sizes[index] == size) else None
