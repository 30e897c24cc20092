"""A rank times each operator's kernels on the same calls, which it takes from a dummy rank's steps."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch

from kimi_launch.kernels.registry.dispatch import CallClass
from kimi_launch.kernels.registry.support import FLASHINFER_KERNELS
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.runner.cuda_graphs import CaptureError
from kimi_launch.workers.spec.errors import error_summary
from kimi_launch.workers.startup.measuring.steps import TimedSteps
from kimi_launch.workers.startup.rivals import Rivals, in_own_layout
from kimi_launch.workers.startup.stopwatch import Stopwatch

logger = logging.getLogger(__name__)

Times = dict[CallClass, dict[str, float]]  # seconds a call, by backend; infinite if a graph cannot hold it


def time_kernels(ctx: ModelContext, rivals: Rivals) -> Times:
    """Returns the geometric mean of each class's calls, in which every size counts alike. It enters no collective.

    The steps go on with the results of `ctx.kernels`, which read the checkpoint's layout.
    """
    timer = _Timer(ctx, rivals)
    timer.run()
    return {
        calls: {backend: math.inf if math.inf in each else geometric_mean(each) for backend, each in seconds.items()}
        for calls, seconds in sorted(timer.seconds.items())
    }


class _Timer:
    def __init__(self, ctx: ModelContext, rivals: Rivals) -> None:
        self._ctx, self._rivals = ctx, rivals
        self._stopwatch = Stopwatch(ctx.parallel_state.device)
        self._in_graph = False
        self._timed: set[CallClass] = set()  # in the current step
        self.seconds: dict[CallClass, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def run(self) -> None:
        listening: dict[str, Any] = {operator: partial(self._call, operator) for operator in self._rivals}
        steps = TimedSteps(replace(self._ctx, kernels=replace(self._ctx.kernels, **listening)))
        for number, plan in enumerate(steps.plans, 1):
            logger.info("timing kernels: step %d of %d, with %d tokens", number, len(steps.plans), plan.tokens)
            self._in_graph = bool(self._ctx.settings.cuda_graph_batch_sizes) and not plan.eager
            self._timed.clear()
            steps.run(plan)

    def _call(self, operator: str, /, *args: Any, **kwargs: Any) -> Any:
        if (calls := CallClass.of(operator, args, kwargs)) not in self._timed:
            self._timed.add(calls)
            timed = _evenly_routed(args, kwargs) if operator == "experts" else args
            for backend, kernel in self._rivals[operator].items():
                own = in_own_layout(operator, backend, timed)
                self.seconds[calls][backend].append(self._seconds(operator, backend, partial(kernel, *own, **kwargs)))
        return getattr(self._ctx.kernels, operator)(*args, **kwargs)

    def _seconds(self, operator: str, backend: str, work: Callable[[], object]) -> float:
        """This is a kernel's first capture, which a library may refuse with an error of any kind."""
        try:
            return self._stopwatch.device_seconds(work) if self._in_graph else self._stopwatch.queued_seconds(work)
        except Exception as error:
            if not isinstance(error, CaptureError) and backend not in FLASHINFER_KERNELS.get(operator, ()):
                raise
            logger.warning(
                "%s's %s cannot be timed as a step would run it: %s", backend, operator, error_summary(error)
            )
            return math.inf


def _evenly_routed(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """The absent peers would all send this rank's own tokens, which meet too few experts. Sorted pairs are its own."""
    x, ids, *rest = args
    if kwargs.get("order") is not None:
        return args
    generator = torch.Generator(ids.device).manual_seed(kwargs["first"])
    scores = torch.rand(len(ids), kwargs["num_experts"], generator=generator, device=ids.device)
    return x, scores.topk(ids.shape[1]).indices.int(), *rest
