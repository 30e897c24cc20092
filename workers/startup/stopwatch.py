"""The stopwatch times work that finds nothing in L2, as a layer does once the other layers have had their turn."""

import statistics
import time
from collections.abc import Callable
from functools import cached_property

import torch

from kimi_launch.workers.runner.cuda_graphs import capturer_for

Work = Callable[[], object]
REPEATS = 10  # in one graph
LONG_S = 1e-3  # work that takes longer is not repeated
HEAD_START_CYCLES = 4_000_000  # about 2 ms, in which the host queues any operator's launches
SHORTEST_S = 1e-7  # a difference of two times may come out at nothing


class Stopwatch:
    """A stopwatch times work on one device. On a CPU all its times are the host's."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._on_gpu = device.type == "cuda"
        self._rounds = 7 if self._on_gpu else 1
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size if self._on_gpu else 1024
        self._filler = torch.zeros(2 * l2_bytes // 4, device=device)

    @cached_property
    def _eviction_s(self) -> float:
        """It is timed in a graph, and so only if needed: a recipe may have turned graphs off because they fail."""
        return self._repeated(self._evict, REPEATS)

    def device_seconds(self, work: Work) -> float:
        """Returns its time in a graph in which it alternates with an eviction, less the evictions' own time.

        That leaves out the host and the events, and counts the writes that the work leaves in L2.
        """
        seconds = self._repeated(lambda: (work(), self._evict()), 1)
        if self._on_gpu and seconds < LONG_S:
            seconds = self._repeated(lambda: (work(), self._evict()), REPEATS)
        return max(seconds - self._eviction_s, SHORTEST_S)

    def queued_seconds(self, work: Work) -> float:
        """Returns the device's time for work that no graph holds. It is queued while the device is kept waiting."""
        work()
        seconds = (self._between_events(work, HEAD_START_CYCLES) for _ in range(self._rounds))
        return max(statistics.median(seconds), SHORTEST_S)

    def wall_seconds(self, work: Work) -> float:
        """Returns its time with the host's share, from an idle device until it is idle again."""
        times = []
        for _ in range(3 * self._rounds):
            self._evict()
            self._wait()
            began = time.perf_counter()
            work()
            self._wait()
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    def _evict(self) -> torch.Tensor:
        return self._filler.sum()  # by reading: lines that had been written would be flushed during the next work

    def _wait(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self.device)

    def _repeated(self, work: Work, repeats: int) -> float:
        def several() -> torch.Tensor:
            for _ in range(repeats):
                work()
            return self._filler  # a capturer wants some tensor

        recorder = capturer_for(self.device)
        replay = recorder(several) if recorder else several
        return statistics.median(self._between_events(replay) for _ in range(self._rounds)) / repeats

    def _between_events(self, work: Work, head_start: int = 0) -> float:
        if not self._on_gpu:
            began = time.perf_counter()
            work()
            return time.perf_counter() - began
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        if head_start:
            torch.cuda._sleep(head_start)
        self._evict()  # also keeps the device busy while the host queues the rest
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3
