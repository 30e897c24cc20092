"""A node's stream passes through a ring of shared memory, one window at a time.

A window has one block for each rank. While all ranks copy from one window, each is reading its block of all the others.
"""

import mmap
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor

from kimi_launch.workers.model.loader.node import LocalRanks
from kimi_launch.workers.model.loader.plan import ReadPlan, whole_pages
from kimi_launch.workers.model.loader.shard import ShardFile
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.sizing import LOAD_WINDOWS


class Ring:
    """A ring is one rank's view of the node's staging memory, with the threads that read its blocks."""

    def __init__(self, node: LocalRanks, plan: ReadPlan) -> None:
        self._group, self._plan = node.group, plan
        self.window_bytes = node.group.size * plan.block_bytes
        self.windows = -(-plan.stream_bytes // self.window_bytes)
        size = min(LOAD_WINDOWS * self.window_bytes, max(plan.stream_bytes, mmap.PAGESIZE))
        os.ftruncate(node.memory, size)
        self.memory = memoryview(mmap.mmap(node.memory, size))  # it is unmapped when the last view goes
        self._readers = ThreadPoolExecutor(LOAD_WINDOWS, "shard-reader")
        self._shards: dict[Path, ShardFile] = {}
        self._in_flight: dict[int, list[Future[None]]] = {}  # by window

    def start_reading(self, window: int) -> None:
        """Starts this rank's reads for a window. No rank may still use the window that had its place in the ring."""
        self._in_flight[window] = []
        for read in self._plan.reads(window * self._group.size + self._group.rank):
            if read.path not in self._shards:
                self._shards[read.path] = ShardFile(read.path)
            start = read.position % len(self.memory)
            pages = self.memory[start : start + whole_pages(read.size)]
            future = self._readers.submit(self._shards[read.path].read_into, pages, read.offset, read.size)
            self._in_flight[window].append(future)

    def finish_reading(self, window: int) -> None:
        for future in self._in_flight.pop(window):
            future.result()

    def contents(self, window: int) -> memoryview:
        start = window % LOAD_WINDOWS * self.window_bytes
        return self.memory[start : start + self.window_bytes]

    def close(self) -> None:
        # After a failure another read may be stuck, and waiting for it would hide the error.
        self._readers.shutdown(wait=False, cancel_futures=True)
        for shard in self._shards.values():
            shard.close()


def stream(node: LocalRanks, plan: ReadPlan, device: torch.device, consume: Callable[[int, memoryview], None]) -> None:
    """Calls `consume` with each window's position in the stream, and its bytes. It may leave copies to `device` queued.

    All of the node's ranks call this at once.
    """
    with ExitStack() as stack:
        with node.step():
            ring = Ring(node, plan)
            stack.callback(ring.close)
            if device.type == "cuda":
                stack.enter_context(_pinned(torch.frombuffer(ring.memory, dtype=torch.uint8), device))
            for window in range(LOAD_WINDOWS - 1):
                ring.start_reading(window)
            ring.finish_reading(0)
        for window in range(ring.windows):
            with node.step():
                ring.start_reading(window + LOAD_WINDOWS - 1)  # in the place of the window before this one
                consume(window * ring.window_bytes, ring.contents(window))
                _finish_copies(device)
                ring.finish_reading(window + 1)


def _finish_copies(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream(device).record_event().synchronize()


@contextmanager
def _pinned(buffer: Tensor, device: torch.device) -> Iterator[None]:
    runtime = torch.cuda.cudart()
    if error := int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
        raise LaunchError(
            f"{buffer.nbytes:,} bytes of host memory cannot be pinned for the load (CUDA error {error}); "
            "give the job more memory, and lift its limit on locked memory"
        )
    try:
        yield
    finally:
        _finish_copies(device)  # a step that failed may have left some queued
        runtime.cudaHostUnregister(buffer.data_ptr())
