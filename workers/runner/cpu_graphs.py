"""A CPU with compiled kernels replays its small steps from tapes, which take Python out of them as CUDA graphs do."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from kimi_launch.kernels.common.cpu.tape import Pool, Tape, Work, on_host
from kimi_launch.kernels.suite import CpuKernels
from kimi_launch.workers.model.context import ModelContext

MAX_BATCH_SIZE = 32  # Beyond it, Python is a small part of a step.


def replays_steps(ctx: ModelContext) -> bool:
    return ctx.settings.cpu_graphs and isinstance(ctx.kernels, CpuKernels)


def with_graphs(ctx: ModelContext, backends: Mapping[str, str]) -> ModelContext:
    """Returns a context whose steps a tape can record. Padding costs a CPU dearly, so each batch size has a graph."""
    settings = ctx.settings
    if not settings.cuda_graph_batch_sizes:
        sizes = range(1, 1 + min(MAX_BATCH_SIZE, settings.max_batch_size, settings.max_num_tokens))
        settings = replace(settings, cuda_graph_batch_sizes=tuple(sizes), cuda_graph_enable_padding=False)
    # Only Numba's kernels leave all values unread on the host.
    others: dict[str, Any] = {
        operator: partial(on_host, getattr(ctx.kernels, operator))
        for operator, backend in backends.items()
        if backend != "numba"
    }
    return replace(ctx, settings=settings, kernels=replace(ctx.kernels, **others))


class TapeCapturer:
    """This capturer records a graph in its first run, so a start does not wait for sizes that may never come."""

    def __init__(self) -> None:
        self._pool = Pool()

    def __call__(self, work: Work) -> Work:
        return Tape(self._pool, work)
