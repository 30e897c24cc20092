"""A launch may go on without something that has failed, if the recipe allows that and the cost is bearable."""

import logging
from collections.abc import Collection
from functools import cached_property

from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.status import KernelFallback
from kimi_launch.workers.startup.step_time import StepCount, count_steps

logger = logging.getLogger(__name__)

MAX_SLOWDOWN = 3.0  # of any step, by all fallbacks together
GRAPHS, ALL_REDUCE = "cuda_graphs", "all_reduce"  # what can fall back besides the operators


class Fallbacks:
    """These are the fallbacks that a rank has taken. Every rank is told of the same failures, and so decides alike."""

    def __init__(self, settings: EngineSettings, parallel_state: ParallelState) -> None:
        self.taken: list[KernelFallback] = []
        self._settings = settings
        self._symmetric = bool(parallel_state.symmetric_fault or parallel_state.attn_tp_group.symmetric)
        self._lost: set[str] = set()  # operators that now run in torch, GRAPHS and ALL_REDUCE

    def take(self, operator: str, failed: str, replacement: str, reason: str, way_out: str, cost: str = "") -> None:
        """Records a fallback, or raises `LaunchError` if the recipe or the cost forbids it.

        way_out: the setting with which a recipe asks for the replacement outright
        cost:    given for a replacement that does the same work, and otherwise estimated
        """
        if self._settings.kernels.on_mismatch == "stop":
            raise LaunchError(
                f"{operator} cannot run on {failed}: {reason}\n"
                f"  either  --set kernels.on_mismatch=fallback\n"
                f"  or      --set {way_out}"
            )
        if not cost:
            self._lost.add(operator)
            cost = self._slowdown_text({operator})
            if self._slowdown(self._lost)[0] > MAX_SLOWDOWN:
                together = "".join(f" and {name}" for name in sorted(self._lost - {operator}))
                raise LaunchError(
                    f"{operator} cannot run on {failed}: {reason}\n"
                    f"  Falling back for {operator}{together} would be too slow, since the limit is {MAX_SLOWDOWN:g} "
                    f"times. {self._slowdown_text(self._lost)}\n"
                    "  either  install the supported stack on every node: pip install 'kimi-launch[gpu]'\n"
                    f"  or      serve slowly all the same, with --set {way_out}"
                )
        fallback = KernelFallback(operator=operator, failed=failed, replacement=replacement, reason=reason, cost=cost)
        logger.warning("%s", fallback)
        self.taken.append(fallback)

    def _slowdown_text(self, lost: Collection[str]) -> str:
        if self._settings.kernels.capability is None:
            return "Its cost is estimated only for GPUs."
        ratio, step = self._slowdown(lost)
        return f"By a count of its work, {step} takes about {ratio:.2f} times as long."

    def _slowdown(self, lost: Collection[str]) -> tuple[float, str]:
        """Returns the ratio for the step that suffers most, and that step's name."""
        if self._settings.kernels.capability is None:
            return 1.0, "any step"
        return max((self._seconds(step, lost) / self._seconds(step, ()), step.name) for step in self._steps)

    def _seconds(self, step: StepCount, lost: Collection[str]) -> float:
        in_torch = {name for name, backend in self._settings.kernels.backends().items() if backend == "torch"}
        symmetric = self._symmetric and ALL_REDUCE not in lost
        return step.seconds(in_torch.union(lost), graphs=GRAPHS not in lost, symmetric=symmetric)

    @cached_property
    def _steps(self) -> list[StepCount]:
        logger.info("estimating what a fallback costs")
        return count_steps(self._settings)
