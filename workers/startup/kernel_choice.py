"""Each operator gets the fastest of its candidates that import, compile and agree with torch on every rank."""

import gc
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from kimi_launch.kernels.registry.flashinfer_install import HOW_TO_INSTALL, missing_for
from kimi_launch.kernels.registry.numba_install import numba_absence
from kimi_launch.kernels.registry.operators import DENSE_LINEAR
from kimi_launch.kernels.registry.support import FLASHINFER_KERNELS, weight_layout
from kimi_launch.kernels.registry.tuning import override_tuning, use_tuning
from kimi_launch.kernels.registry.tuning_file import TuningError
from kimi_launch.kernels.suite import load_kernel, load_kernels
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.runner.cpu_graphs import replays_steps, with_graphs
from kimi_launch.workers.spec.errors import LaunchError, error_summary
from kimi_launch.workers.spec.kernel_candidates import candidates, flashinfer_misfits, operators_of
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.status import KernelChoice, SelfCheck
from kimi_launch.workers.startup.fallbacks import Fallbacks
from kimi_launch.workers.startup.measuring.agreement import agreed_times
from kimi_launch.workers.startup.measuring.choice import choice_table
from kimi_launch.workers.startup.measuring.dispatching import dispatching, meet_every_variant
from kimi_launch.workers.startup.measuring.record import TimesRecord
from kimi_launch.workers.startup.measuring.times import time_kernels
from kimi_launch.workers.startup.rivals import load_rivals, plain_backends
from kimi_launch.workers.startup.self_check.check import Finding, examine_kernels
from kimi_launch.workers.startup.self_check.passes import PassRecord, conditions_of
from kimi_launch.workers.startup.self_check.tilings import Retiling, distinct_changes, size_classes_text, tiling_text

logger = logging.getLogger(__name__)

MAX_RETILING_ROUNDS = 4  # after which a kernel counts as broken in every tiling

_MISSING = "is missing, as"
_SAME_WORK = "The replacement does the same work, and which of the two is faster has not been measured."
_REPORT_ADVICE = "`kimi-launch doctor RECIPE` writes a report to attach to a bug"


def import_fault(settings: EngineSettings, operator: str, backend: str, device: torch.device) -> str | None:
    """Returns what keeps this node from loading a kernel, if anything does."""
    if kernel := FLASHINFER_KERNELS[operator].get(backend):
        assert settings.kernels.capability, "the table offers FlashInfer only on a GPU"
        if missing := missing_for(kernel, settings.kernels.capability):
            return f"{_MISSING} {missing}; on every node, run: {HOW_TO_INSTALL}"
    if backend == "numba" and (absence := numba_absence()):
        return f"{_MISSING} {absence}"
    try:
        load_kernel(operator, backend, device)
        if backend == "numba":
            from kimi_launch.kernels.common.jit.launch import try_compiler  # late: Numba is optional

            try_compiler()
    except Exception as error:  # a broken install fails in many ways
        return f"cannot be imported ({error_summary(error)})"
    return None


class _Candidate(NamedTuple):
    operator: str
    backend: str


class _Failure(NamedTuple):
    """A failure is one kernel's fault, as all ranks know it."""

    finding: Finding  # the gravest of the ranks' findings
    ranks: str  # such as " on ranks [3]", or empty if all ranks met it

    @classmethod
    def of(cls, by_rank: Mapping[int, Finding], world_size: int) -> "_Failure":
        findings = sorted(by_rank.values(), key=lambda finding: (not finding.fatal, not finding.fault))
        ranks = "" if len(by_rank) == world_size else f" on ranks {list(by_rank)}"
        return cls(replace(findings[0], fault=findings[0].any_fault), ranks)

    @property
    def reason(self) -> str:
        return f"the {self.finding.backend} kernel{self.ranks} {self.finding.fault}"

    def complaint(self) -> str:
        finding = self.finding
        lines = [f"the {finding.backend} kernel {finding.operator}{self.ranks} {finding.fault}"]
        if finding.shapes:
            lines.append(f"  with {finding.shapes}")
        return "\n".join([*lines, f"  avoid it with --set {finding.way_out}"])


class KernelSelector:
    """The selector works in rounds, on all ranks at once. They share each round's findings, and so change alike."""

    def __init__(
        self, settings: EngineSettings, parallel_state: ParallelState, fallbacks: Fallbacks, cache_dir: Path | None
    ) -> None:
        self._settings = settings
        self._parallel_state = parallel_state
        self._device = parallel_state.device
        self._fallbacks = fallbacks
        self._cache_dir = cache_dir
        self._candidates = {operator: candidates(settings, operator) for operator in operators_of(settings)}
        self._failures: dict[str, list[_Failure]] = defaultdict(list)  # of the candidates that were given up
        self._retilings: dict[_Candidate, list[Retiling]] = defaultdict(list)
        self._retiling_rounds = Counter[_Candidate]()
        self.self_check: SelfCheck = "skipped"
        self._skipped_first_round = False
        self.choices: tuple[KernelChoice, ...] = ()

    @property
    def backends(self) -> dict[str, str]:
        """Returns each operator's backend. Where it has one for each size class, this is the smallest's."""
        preferred = {operator: backends[0] for operator, backends in self._candidates.items()}
        if "numba" not in preferred.values():
            preferred.pop(DENSE_LINEAR, None)
        return preferred | {choice.operator: choice.backend for choice in reversed(self.choices)}

    def select(self) -> ModelContext:
        """Returns what to build the model with. Raises `LaunchError`, on every rank, where nothing may stand in."""
        _warn_of_misfits(self._settings)
        self._import()
        try:
            use_tuning(self._device, self._settings.tuning)
        except TuningError as error:  # preflight has read it, but on the launcher's node
            raise LaunchError(f"every node needs kernels.tuning at the same path: {error}") from None
        if self._settings.self_check:
            self._check()
            self._measure()
        self._report()
        ctx = self._context(self.backends)
        ctx = replace(ctx, kernels=dispatching(ctx.kernels, self.choices, self._device))
        return with_graphs(ctx, self.backends) if replays_steps(ctx) else ctx

    def _rivals(self, operators: Collection[str] | None = None) -> dict[str, list[str]]:
        """Returns each operator's remaining candidates. torch's is among them only when it is the last."""
        return {
            operator: [backend for backend in self._candidates[operator] if backend != "torch"] or ["torch"]
            for operator in self._candidates
            if operators is None or operator in operators
        }

    def _context(self, backends: Mapping[str, str]) -> ModelContext:
        """The settings list what now runs in torch, since that takes more memory in a step."""
        policy = self._settings.kernels
        fallen_back = [operator for operator in self._failures if backends.get(operator, "torch") == "torch"]
        policy = replace(
            policy,
            torch_operators=(*policy.torch_operators, *fallen_back),
            experts_layout=weight_layout("experts", backends["experts"]),
        )
        kernels = load_kernels(backends, self._device)
        return ModelContext(replace(self._settings, kernels=policy), self._parallel_state, kernels)

    def _trial_context(self) -> ModelContext:
        """Returns a context for dummy ranks, whose weights stay in the checkpoint's layout."""
        return self._context(plain_backends(self._candidates))

    def _import(self) -> None:
        findings = [
            Finding(operator, backend, fault=import_fault(self._settings, operator, backend, self._device))
            for operator, backends in self._rivals().items()
            for backend in backends
        ]
        faulty = self._gather_faulty(findings)
        for candidate in self._optional(faulty):
            failure = _Failure.of(faulty.pop(candidate), self._parallel_state.cpu_group.size)
            logger.info("%s has one kernel fewer to choose from: %s", candidate.operator, failure.reason)
            self._candidates[candidate.operator].remove(candidate.backend)
        self._do_without_numba(faulty)
        self._change(faulty)

    def _do_without_numba(self, faulty: dict[_Candidate, dict[int, Finding]]) -> None:
        """Numba is optional too, so unless the recipe names it, a node that lacks it takes no fallback."""
        ours = {each: by_rank for each, by_rank in faulty.items() if each.backend == "numba"}
        findings = [finding for by_rank in ours.values() for finding in by_rank.values()]
        if not findings or not all(str(finding.fault).startswith(_MISSING) for finding in findings):
            return
        failure = _Failure.of(next(iter(ours.values())), self._parallel_state.cpu_group.size)
        absence = f"{failure.ranks}: {str(failure.finding.fault).removeprefix(_MISSING).strip()}"
        if self._settings.kernels.backend == "numba":
            raise LaunchError(f"kernels.backend=numba cannot run{absence}\n  or use --set kernels.backend=auto")
        logger.info("all kernels are torch's%s", absence)
        for candidate in ours:
            del faulty[candidate]
            self._candidates[candidate.operator].remove("numba")

    def _optional(self, absent: Collection[_Candidate]) -> list[_Candidate]:
        """FlashInfer is optional, and its absence is a fallback only for the MLA decode that preflight names."""
        settings = self._settings
        is_named = settings.kernels.names("mla_decode") or not settings.skips("mla_decode", with_drafter=False)
        in_order = (_Candidate("mla_decode", backend) for backend in self._candidates["mla_decode"] if is_named)
        expected = takewhile(lambda candidate: candidate in absent, in_order)
        optional = [each for each in absent if each.backend in FLASHINFER_KERNELS[each.operator]]
        return sorted(set(optional).difference(expected))

    def _check(self) -> None:
        if set(self.backends.values()) == {"torch"}:
            return
        changed = self._first_round()
        while changed:
            changed = self._change(self._gather_faulty(self._examine(changed)))

    def _first_round(self) -> set[str]:
        """Checks every kernel, unless this node remembers a pass. A fault on any rank is a failure on all."""
        tried = (FLASHINFER_KERNELS.get(name, {}).get(each) for name, own in self._rivals().items() for each in own)
        if self._cache_dir is None or any(kernel and kernel.autotunes for kernel in tried):
            return self._change(self._gather_faulty(self._examine(self._candidates)))
        record = PassRecord(self._cache_dir, self._conditions(), self._parallel_state.rank)
        if record.has_passed():
            logger.info("self-check: these kernels passed on this node at an earlier start")
            self.self_check, self._skipped_first_round, findings = "remembered", True, []
        else:
            findings = self._examine(self._candidates)
        faulty = self._gather_faulty(findings)
        if faulty:
            record.note_failure()
        elif findings:
            record.note_pass()
        return self._change(faulty)

    def _conditions(self) -> dict[str, Any]:
        is_compiled = "numba" in self.backends.values()
        return conditions_of(self._settings, _cpu_model() if is_compiled else _gpu_model(self._device), self._rivals())

    def _examine(self, operators: Collection[str]) -> list[Finding]:
        self.self_check = "passed"
        rejected = [retiling for retilings in self._retilings.values() for retiling in retilings]
        rivals = load_rivals(self._rivals(operators), self._device)
        return examine_kernels(self._trial_context(), rivals, rejected=rejected)

    def _measure(self) -> None:
        contested = {operator: backends for operator, backends in self._rivals().items() if len(backends) > 1}
        if not contested:
            return
        ctx = self._trial_context()
        record = TimesRecord(self._cache_dir, self._conditions()) if self._cache_dir else None
        measure = partial(time_kernels, ctx, load_rivals(contested, self._device))
        self.choices = choice_table(agreed_times(self._parallel_state.cpu_group, record, measure))
        for choice in self.choices:
            logger.info("%s", choice)
        if self._skipped_first_round:  # or else the check has just done so
            meet_every_variant(ctx, self.choices)
        gc.collect()  # The dummy ranks hold gigabytes, which the weights and the caches need.
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _gather_faulty(self, own_findings: list[Finding]) -> dict[_Candidate, dict[int, Finding]]:
        """Returns every rank's findings that show a fault, by kernel and by rank."""
        faulty: dict[_Candidate, dict[int, Finding]] = defaultdict(dict)
        for rank, findings in enumerate(self._parallel_state.cpu_group.gather_objects(own_findings)):
            for finding in findings:
                if finding.fault or finding.retilings:
                    faulty[_Candidate(finding.operator, finding.backend)][rank] = finding
        return faulty

    def _change(self, faulty: Mapping[_Candidate, Mapping[int, Finding]]) -> set[str]:
        """Gives each faulty kernel another tiling or gives it up, and returns the operators to check again."""
        failures = []
        for candidate, by_rank in faulty.items():
            if self._may_retile(candidate, by_rank.values()):
                self._retile(candidate, by_rank.values())
                continue
            failures.append(failure := _Failure.of(by_rank, self._parallel_state.cpu_group.size))
            self._failures[candidate.operator].append(failure)
            self._candidates[candidate.operator].remove(candidate.backend)
            self._retilings.pop(candidate, None)
        self._stop_unless_replaceable(failures)
        return {candidate.operator for candidate in faulty if candidate in self._retilings}

    def _may_retile(self, candidate: _Candidate, findings: Iterable[Finding]) -> bool:
        """A kernel that the recipe names may do so too: in another tiling it is still that kernel."""
        return (
            self._settings.kernels.on_mismatch == "fallback"
            and self._retiling_rounds[candidate] < MAX_RETILING_ROUNDS
            and not any(finding.fault for finding in findings)
        )

    def _retile(self, candidate: _Candidate, findings: Iterable[Finding]) -> None:
        """Where the ranks have found different replacements, the last one's is tried by all."""
        retilings = [retiling for finding in findings for retiling in finding.retilings]
        override_tuning({retiling.key: retiling.replacement for retiling in retilings})
        self._retilings[candidate] += retilings
        self._retiling_rounds[candidate] += 1

    def _stop_unless_replaceable(self, failures: list[_Failure]) -> None:
        strict = self._settings.kernels.on_mismatch == "stop"
        lines = [
            failure.complaint()
            for failure in failures
            if strict or failure.finding.fatal or not self._candidates[failure.finding.operator]
        ]
        if not lines:
            return
        if strict:
            lines.append("nothing may stand in for a kernel while kernels.on_mismatch is stop; its default is fallback")
        elif any(failure.finding.fatal for failure in failures):
            lines.append("the fault left this process unable to use its device, so nothing can stand in")
        else:
            lines.append("no other kernel may stand in for one that the recipe names")
        heading = "self-check: " if self._settings.self_check else ""
        raise LaunchError(heading + "\n".join([*lines, _REPORT_ADVICE]))

    def _report(self) -> None:
        for operator, failures in self._failures.items():
            failed, replacement = failures[0].finding.backend, self.backends.get(operator, "torch")
            reason = "; ".join(failure.reason for failure in failures)
            cost = "" if replacement == "torch" else _SAME_WORK
            self._fallbacks.take(operator, failed, replacement, reason, failures[-1].finding.way_out, cost)
        for (operator, backend), retilings in self._retilings.items():
            for retiling, size_classes in distinct_changes(retilings):
                sizes = size_classes_text(size_classes)
                self._fallbacks.take(
                    operator,
                    failed=f"{backend} ({tiling_text(retiling.failed)})",
                    replacement=f"{backend} ({tiling_text(retiling.replacement)})",
                    reason=f"in that tiling {retiling.key.kernel} {retiling.fault}",
                    way_out=Finding(operator, backend).way_out,
                    cost=f"Its calls of {sizes} tokens do the same work in an untuned tiling, which may be slower.",
                )


def _warn_of_misfits(settings: EngineSettings) -> None:
    """The other operators' kernels are never named by a recipe, which thus loses nothing that it asked for."""
    preferred = settings.choose_mla_decode()
    misfits = flashinfer_misfits(settings, "mla_decode")
    if preferred in misfits and all(misfits.values()):
        logger.warning("MLA decode runs on Triton: %s", misfits[preferred])


def _cpu_model() -> str:
    from kimi_launch.kernels.common.jit.target import DESCRIPTION  # late: Numba is optional

    return DESCRIPTION


def _gpu_model(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"
