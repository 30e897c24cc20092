"""Once the ranks have connected, their groups take those of FlashInfer's collectives that are right and faster."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from kimi_launch.kernels.registry.flashinfer_install import HOW_TO_INSTALL, missing_for
from kimi_launch.workers.distributed.flashinfer.all_reduce import FastestAllReduce, open_all_reduce
from kimi_launch.workers.distributed.flashinfer.dispatch import OneSidedDispatch, open_dispatch
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.nvlink import require_one_domain
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.distributed.trials import CollectiveUnavailable, CollectiveUnsupported, Timing, together
from kimi_launch.workers.spec.collectives import ONE_SHOT_ALL_REDUCE, ROUTED_DISPATCH, FlashInferCollective
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.settings import EngineSettings

logger = logging.getLogger(__name__)

T = TypeVar("T")


class CollectiveFault(NamedTuple):
    """A fault keeps a collective from hardware that should run it. Its fields are the arguments of `Fallbacks.take`."""

    operator: str
    failed: str
    replacement: str
    reason: str
    way_out: str
    cost: str = "The replacement gives the same sums, and which of the two is faster here has not been measured."


def choose_collectives(
    settings: EngineSettings, state: ParallelState, report: Callable[[Timing], None] = logger.info
) -> list[CollectiveFault]:
    """Changes the state's groups. All ranks call this at once, and get the same faults or the same `LaunchError`."""
    chooser = _Chooser(settings, state, report)
    if all_reduce := chooser.attempt(ONE_SHOT_ALL_REDUCE, chooser.all_reduce, state.attn_tp_group.all_reduce_backend):
        state.attn_tp_group.symmetric = all_reduce
    if dispatch := chooser.attempt(ROUTED_DISPATCH, chooser.dispatch, state.tp_group.dispatch_backend):
        state.tp_group.routed_dispatch = dispatch
    return chooser.faults


class _Chooser:
    """Each group holds its own trial. A fault in any of them is then everyone's."""

    def __init__(self, settings: EngineSettings, state: ParallelState, report: Callable[[Timing], None]) -> None:
        self._settings, self._state, self._report = settings, state, report
        self.faults: list[CollectiveFault] = []

    def attempt(self, collective: FlashInferCollective, trial: Callable[[], T | None], replacement: str) -> T | None:
        if not collective.is_tried(self._settings):
            return None
        opened, fault, is_named = None, None, collective.is_named(self._settings)
        try:
            opened = trial()
        except CollectiveUnavailable as reason:
            logger.info("%s does not use FlashInfer: %s", collective.key, reason)
            if is_named or not isinstance(reason, CollectiveUnsupported):
                fault = str(reason)
        fault = next(filter(None, self._state.cpu_group.gather_objects(fault)), None)
        if fault is None:
            return opened
        if is_named:
            raise LaunchError(
                f"kernels.{collective.key} names {collective.name}, which cannot run: {fault}\n"
                f"  avoid it with --set kernels.{collective.key}=auto"
            )
        self.faults.append(CollectiveFault(collective.key, collective.name, replacement, fault, collective.way_out))
        return None

    def all_reduce(self) -> FastestAllReduce | None:
        group, cpu_group = self._state.attn_tp_group, self._state.attn_tp_cpu_group
        if group.symmetric is None:  # Torch's trial has proved the NVLink multicast that both need.
            require_one_domain(cpu_group, self._state.device)
            raise CollectiveUnsupported(self._state.symmetric_fault or "the GPUs have no NVLink multicast")
        self._require_installed(ONE_SHOT_ALL_REDUCE, cpu_group)
        return open_all_reduce(self._settings, group, cpu_group, self._report)

    def dispatch(self) -> OneSidedDispatch | None:
        state = self._state
        require_one_domain(state.tp_cpu_group, state.device)
        self._require_installed(ROUTED_DISPATCH, state.tp_cpu_group)
        return open_dispatch(self._settings, state.tp_group, state.tp_cpu_group, state.device, self._report)

    def _require_installed(self, collective: FlashInferCollective, cpu_group: Group) -> None:
        together(cpu_group, partial(self._require_installed_here, collective))

    def _require_installed_here(self, collective: FlashInferCollective) -> None:
        assert self._settings.kernels.capability, "only a GPU tries FlashInfer"
        if missing := missing_for(collective, self._settings.kernels.capability):
            raise CollectiveUnavailable(f"{missing}; on every node, run: {HOW_TO_INSTALL}")
