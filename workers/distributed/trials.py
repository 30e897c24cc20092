"""All ranks of a group try a collective at once. They agree after each stage, so that none is left waiting."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch

from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.spec.errors import LaunchError

TIMED_CALLS = 20  # in one graph
TIMED_REPLAYS = 5

T = TypeVar("T")


class CollectiveUnavailable(Exception):
    """This error says why a collective cannot be used. It leaves a trial on all ranks of the group or on none."""


class CollectiveUnsupported(CollectiveUnavailable):
    """The recipe or the hardware rules the collective out, so nothing has failed."""


class Timing(NamedTuple):
    """A timing gives what each method of a collective takes in one size class. It is the same on all ranks."""

    collective: str
    rows: int  # on each rank
    seconds: dict[str, float]

    @property
    def fastest(self) -> str:
        return min(self.seconds, key=self.seconds.__getitem__)

    def __str__(self) -> str:
        times = ", ".join(f"{method} {seconds * 1e6:.1f} µs" for method, seconds in self.seconds.items())
        return f"{self.collective} of {self.rows} rows: {times}"


def together(cpu_group: Group, step: Callable[[], T], error: type[CollectiveUnavailable] = CollectiveUnavailable) -> T:
    """Returns this rank's result of `step`, or raises `error` on all ranks if it fails on any."""
    results, failures = _attempt(cpu_group, step)
    if failures:
        raise error(describe(failures))
    return results[0]


def launch_together(cpu_group: Group, launch: Callable[[], T], way_out: str) -> T:
    """Does the same for kernels that spin until their peers arrive. `launch` must not wait for the device.

    If only some ranks launch, their GPUs are lost, and all raise a `LaunchError` that names the setting `way_out`.
    """
    results, failures = _attempt(cpu_group, launch)
    if len(failures) == cpu_group.size:
        raise CollectiveUnavailable(describe(failures))
    if failures:
        raise LaunchError(
            f"a trial collective failed on {len(failures)} of {cpu_group.size} ranks, and the others cannot stop"
            f" waiting: {describe(failures)}; avoid it with --set {way_out}"
        )
    return results[0]


def time_together(cpu_group: Group, calls: Mapping[str, Callable[[], object]], way_out: str) -> dict[str, float]:
    """Returns the seconds that each call takes in a CUDA graph on the slowest rank, and so the same numbers on all."""
    seconds = {}
    for method, call in calls.items():
        launch_together(cpu_group, call, way_out)  # A first call may load or allocate, which no graph can record.
        graph = together(cpu_group, partial(_capture, call))
        events = launch_together(cpu_group, partial(_replay, graph), way_out)
        own = together(cpu_group, partial(_shortest_gap, events)) / TIMED_CALLS
        seconds[method] = max(cpu_group.gather_objects(own))
    return seconds


def summarize(error: Exception) -> str:
    return str(error).partition("\n")[0] or repr(error)


def describe(failures: dict[int, str]) -> str:
    """Names every cause, since the first rank's may only be that it waited for another."""
    causes = {cause: [rank for rank in failures if failures[rank] == cause] for cause in failures.values()}
    return "; ".join(f"{cause} (on ranks {ranks})" for cause, ranks in causes.items())


def _attempt(cpu_group: Group, step: Callable[[], T]) -> tuple[list[T], dict[int, str]]:
    """Runs `step`, and returns this rank's result, if it has one, and all ranks' failures by rank."""
    results, failure = [], None
    try:
        results.append(step())
    except Exception as error:  # of whatever kind, or the other ranks would be left waiting
        failure = summarize(error)
    return results, {rank: each for rank, each in enumerate(cpu_group.gather_objects(failure)) if each}


def _capture(collective: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog thread goes on polling
        for _ in range(TIMED_CALLS):
            collective()
    return graph


def _replay(graph: torch.cuda.CUDAGraph) -> list[torch.cuda.Event]:
    """Returns an event after each replay. The first replay only brings the ranks into step."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + TIMED_REPLAYS)]
    for event in events:
        graph.replay()
        event.record()
    return events


def _shortest_gap(events: list[torch.cuda.Event]) -> float:
    events[-1].synchronize()
    return min(float(first.elapsed_time(second)) for first, second in pairwise(events)) / 1000
