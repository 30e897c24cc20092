"""A CPU with compiled kernels replays its small steps from tapes, which take Python out of them as CUDA graphs do."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kimi_launch.kernels.common.cpu.tape import Pool, Tape, Work, on_host
from kimi_launch.kernels.suite import CpuKernels
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.spec.graph_sizes import with_tapes


def replays_steps(ctx: ModelContext) -> bool:
    return ctx.settings.cpu_graphs and isinstance(ctx.kernels, CpuKernels)


def with_graphs(ctx: ModelContext, backends: Mapping[str, str]) -> ModelContext:
    """Returns a context whose steps a tape can record."""
    # Only Numba's kernels leave all values unread on the host.
    others: dict[str, Any] = {
        operator: partial(on_host, getattr(ctx.kernels, operator))
        for operator, backend in backends.items()
        if backend != "numba"
    }
    return replace(ctx, settings=with_tapes(ctx.settings), kernels=replace(ctx.kernels, **others))


class TapeCapturer:
    """This capturer records a graph in its first run, so a start does not wait for sizes that may never come."""

    def __init__(self) -> None:
        self._pool = Pool()

    def __call__(self, work: Work) -> Work:
        return Tape(self._pool, work)
