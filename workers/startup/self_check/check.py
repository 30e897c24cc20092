"""The self-check compares each of a rank's kernels with its torch version, before the weights are loaded."""

import gc
import inspect
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from kimi_launch.kernels.registry.support import FLASHINFER_KERNELS
from kimi_launch.kernels.registry.tuning import trying
from kimi_launch.kernels.registry.tuning_file import Config, TuningKey
from kimi_launch.kernels.suite import Kernels, load_kernels
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.weights import torch_dtype
from kimi_launch.workers.spec.errors import LaunchError, error_summary
from kimi_launch.workers.startup.rivals import Rivals
from kimi_launch.workers.startup.self_check.arguments import named_tensors
from kimi_launch.workers.startup.self_check.comparison import Comparison, Outcome
from kimi_launch.workers.startup.self_check.probe_steps import ProbeSteps
from kimi_launch.workers.startup.self_check.tilings import Retiling, alternatives, tiling_text
from kimi_launch.workers.startup.self_check.tolerances import Difference

logger = logging.getLogger(__name__)

_NO_ROWS = -1e4  # as a log-sum-exp
_RECURRENCES, _MOST_LUCKY_PASSES, _PASSES_FOR_EACH_LUCKY_ONE = 2, 64, 16  # see `_passes_needed`


@dataclass
class Finding:
    """A finding is the self-check's result for one kernel. The shapes are those of its failed or its worst call."""

    operator: str
    backend: str
    calls: int = 0  # 0: the recipe has no use for it
    shapes: str = ""
    worst: Difference | None = None
    fault: str | None = None  # one that no other tiling mends
    fatal: bool = False  # the check could not go on after the fault, as after an illegal memory access
    retilings: list[Retiling] = field(default_factory=list)

    @property
    def any_fault(self) -> str | None:
        """Returns its fault, or else that of the first tiling which failed."""
        if self.fault or not self.retilings:
            return self.fault
        return f"with {tiling_text(self.retilings[0].failed)} {self.retilings[0].fault}"

    @property
    def way_out(self) -> str:
        """Returns the setting with which a recipe avoids this kernel."""
        if self.operator == "mla_decode":
            return f"kernels.mla_decode={'torch' if self.backend in ('triton', 'numba') else 'triton'}"
        if self.backend in FLASHINFER_KERNELS[self.operator]:
            return "kernels.backend=triton"
        return f"kernels.torch_operators=[{self.operator}]"


def examine_kernels(
    ctx: ModelContext,
    rivals: Rivals | None = None,
    running: Callable[[Finding | None], None] = lambda _: None,
    rejected: Sequence[Retiling] = (),
) -> list[Finding]:
    """Returns a finding for each kernel that is not torch's. It enters no collective.

    rivals:   the kernels to check, in place of the context's
    running:  hears as a kernel starts, and None when it has ended
    rejected: tilings that have already failed, here or on another rank
    """
    checker = _Checker(ctx, _kernels_of(ctx) if rivals is None else rivals, running, rejected)
    if not checker.findings:
        return []
    try:
        checker.run()
    except LaunchError:
        raise
    except Exception as error:
        if not any(finding.fault for finding in checker.findings):
            raise LaunchError(
                f"the kernels' self-check could not run: {error_summary(error)}\n"
                "  see whether another process holds this device's memory, or skip the check with "
                "--set kernels.self_check=false"
            ) from error
        return [replace(finding, fatal=bool(finding.fault)) for finding in checker.findings]
    gc.collect()
    if ctx.parallel_state.device.type == "cuda":
        torch.cuda.empty_cache()
    return checker.findings


class _Checker:
    """The checker calls every version of each operator. The step goes on with torch's result, so no fault spreads."""

    def __init__(
        self,
        ctx: ModelContext,
        rivals: Rivals,
        running: Callable[[Finding | None], None],
        rejected: Sequence[Retiling],
    ) -> None:
        self._ctx, self._rivals, self._running, self._rejected = ctx, rivals, running, rejected
        self._torch = load_kernels(dict.fromkeys({*vars(ctx.kernels), *rivals}, "torch"), ctx.parallel_state.device)
        self._compared: Collection[str] = ()  # the operators of the current step
        self._agreed: dict[TuningKey, Config] = {}
        self.findings = [
            Finding(operator, backend)
            for operator, kernels in rivals.items()
            for backend, kernel in kernels.items()
            if kernel is not getattr(self._torch, operator)
        ]

    def run(self) -> None:
        only_numba = all(finding.backend == "numba" for finding in self.findings)
        probes = ProbeSteps(replace(self._ctx, kernels=self._checked_kernels()), only_numba=only_numba)
        for number, step in enumerate(probes.steps, 1):
            self._compared = step.operators
            if any(finding.operator in self._compared and not finding.fault for finding in self.findings):
                logger.info("self-check: step %d of %d, with %d tokens", number, len(probes.steps), step.plan.tokens)
                probes.run(step)

    def _checked_kernels(self) -> Kernels:
        checked: dict[str, Any] = {each.operator: partial(self._call, each.operator) for each in self.findings}
        checked |= {operator: partial(self._call, operator) for operator in ("mla_decode", "sparse_mla")}  # `_finite`
        return replace(self._torch, **checked)

    def _call(self, operator: str, /, *args: Any, **kwargs: Any) -> Any:
        torch_version = getattr(self._torch, operator)
        findings = [finding for finding in self.findings if finding.operator == operator and not finding.fault]
        if not findings or operator not in self._compared:
            return _finite(torch_version(*args, **kwargs))
        arguments = inspect.signature(torch_version).bind(*args, **kwargs)
        arguments.apply_defaults()
        dtype = torch_dtype(self._ctx.settings.dtype)
        comparison = Comparison(operator, torch_version, arguments, dtype, self._ctx.parallel_state.device)
        for finding in findings:
            finding.calls += 1
            self._running(replace(finding, shapes=comparison.shapes))
            self._judge(finding, comparison)
            self._running(None)
            if finding.fault:
                comparison.wait()  # raises if the device is lost, for which the next kernel would get the blame
        return _finite(comparison.result)

    def _judge(self, finding: Finding, comparison: Comparison) -> None:
        (fault, worst), tilings = self._attempt(finding, comparison, {})
        if fault is None:
            if worst and (finding.worst is None or worst.severity > finding.worst.severity):
                finding.worst, finding.shapes = worst, comparison.shapes
        elif retiling := self._retile(finding, comparison, tilings, fault):
            finding.retilings.append(retiling)
        else:
            finding.fault, finding.worst, finding.shapes = fault, worst, comparison.shapes

    def _retile(
        self, finding: Finding, comparison: Comparison, tilings: Mapping[TuningKey, Config], fault: str
    ) -> Retiling | None:
        """An operator may launch several kernels, and any of their `tilings` may be the one at fault."""
        passes_needed = self._passes_needed(finding, comparison) if tilings else None
        if passes_needed is None:
            return None
        for key, failed in tilings.items():
            for config in alternatives(key, failed, self._agreed):
                logger.info("self-check: %s %s; trying %s", key.kernel, fault, config)
                for _ in range(passes_needed):
                    outcome, used = self._attempt(finding, comparison, {key: config})
                    if outcome.fault or used[key] == failed:  # the table of compiler faults may undo a change
                        break
                else:
                    return Retiling(key, failed, used[key], fault)
        return None

    def _passes_needed(self, finding: Finding, comparison: Comparison) -> int | None:
        """Repeats a failed call to see how often it fails, since a race can pass by luck in any tiling.

        Returns how many times in a row another tiling must pass, or None if the fault is too rare to tell.
        """
        passes = failures = 0
        while failures < _RECURRENCES:
            if passes == _MOST_LUCKY_PASSES:
                return None
            if self._attempt(finding, comparison, {})[0].fault:
                failures += 1
            else:
                passes += 1
        return 1 + _PASSES_FOR_EACH_LUCKY_ONE * passes

    def _attempt(
        self, finding: Finding, comparison: Comparison, configs: Mapping[TuningKey, Config]
    ) -> tuple[Outcome, dict[TuningKey, Config]]:
        """Returns how the kernel did with `configs` in force, and the tilings that it used."""
        mended = {retiling.key: retiling.replacement for retiling in finding.retilings}
        with trying({**mended, **configs}) as used:
            outcome = comparison.try_kernel(self._rivals[finding.operator][finding.backend], finding.backend)
        for retiling in (*self._rejected, *finding.retilings):
            if any(retiling.rejects(key, config) for key, config in used.items()):
                return Outcome(retiling.fault), used
        if outcome.fault is None:
            self._agreed |= used
        return outcome, used


def _kernels_of(ctx: ModelContext) -> Rivals:
    backends = ctx.settings.kernels.backends()
    return {name: {_backend_of(kernel) or backends[name]: kernel} for name, kernel in vars(ctx.kernels).items()}


def _backend_of(kernel: Callable[..., Any]) -> str | None:
    """Reads the backend from the module's name, since the machine has a say in the choice as well as the recipe."""
    module = kernel.__module__.rpartition(".")[2]
    return module.removesuffix("_impl").replace("_", "-") if module.endswith("_impl") else None


def _finite(result: Any) -> Any:
    """Under DCP one sequence lies wholly at a peer, and no peer is here to outweigh its log-sum-exp of -inf."""
    for _, tensor in named_tensors(result):
        if tensor.dtype == torch.float32:
            tensor.masked_fill_(tensor == -torch.inf, _NO_ROWS)
    return result
