"""These are the jobs of the doctor's child processes. Each imports torch only once it runs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from kimi_launch.kernels.registry.support import FLASHINFER_KERNELS, NoKernelError
from kimi_launch.orchestrator.doctor.child import Send
from kimi_launch.orchestrator.doctor.report import Check
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.kernel_candidates import candidates, operators_of
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.startup.self_check.tilings import tiling_text

if TYPE_CHECKING:
    import torch

    from kimi_launch.workers.model.context import ModelContext
    from kimi_launch.workers.startup.self_check.check import Finding

_GRAPH_CHECK_TOKENS = 2048


class Survey(NamedTuple):
    """This message gives the library versions and the GPUs that torch sees."""

    versions: dict[str, str | None]
    gpus: list[dict[str, Any]]


class CheckInProgress(NamedTuple):
    """This message names the check that has failed if the process dies now."""

    suspect: Check | None


def survey(send: Send) -> None:
    import torch

    nccl = torch.cuda.nccl.version() if torch.version.cuda and torch.distributed.is_nccl_available() else None
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = [
        {"index": index, "name": gpu.name, "capability": (gpu.major, gpu.minor), "memory_bytes": gpu.total_memory}
        for index, gpu in enumerate(map(torch.cuda.get_device_properties, range(count)))
    ]
    send(Survey({"cuda": torch.version.cuda, "nccl": nccl and ".".join(map(str, nccl))}, gpus))


def check_kernels(settings: EngineSettings, rank: int, device_name: str, skipped: Collection[str], send: Send) -> None:
    """`skipped` holds the `kernel_name` of each kernel that has already failed."""
    from kimi_launch.workers.startup.rivals import load_rivals
    from kimi_launch.workers.startup.self_check.check import examine_kernels

    def running(finding: "Finding | None") -> None:
        send(CheckInProgress(_as_check(replace(finding, fault="did not return")) if finding else None))

    device = _select(device_name)
    try:
        backends, findings = _importable_backends(settings, device)
        ctx = _trial_context(settings, rank, device, backends)
        remaining = {
            operator: [backend for backend in own if kernel_name(operator, backend) not in skipped]
            for operator, own in backends.items()
        }
        findings += examine_kernels(ctx, load_rivals(remaining, device), running)
        checks = [_as_check(finding) for finding in findings]
    except (LaunchError, NoKernelError) as error:
        checks = [Check(name="self-check", status="failed", detail=str(error))]
    for check in checks:
        send(check)


def kernel_name(operator: str, backend: str) -> str:
    """Our own kernel goes by its operator's name."""
    return f"{backend} {operator}" if backend in FLASHINFER_KERNELS.get(operator, ()) else operator


def choose_kernels(
    settings: EngineSettings, rank: int, device_name: str, contested: Mapping[str, Sequence[str]], send: Send
) -> None:
    """Times the kernels as a launch would, and sends what this GPU alone would choose."""
    from kimi_launch.workers.startup.measuring.choice import choice_table
    from kimi_launch.workers.startup.measuring.times import time_kernels
    from kimi_launch.workers.startup.rivals import load_rivals

    send(CheckInProgress(Check(name="timing", status="failed", way_out="kernels.backend=triton")))
    device = _select(device_name)
    # The steps go on with our own kernels, since one of FlashInfer's that is not contested may have just failed.
    own = {
        operator: [backend for backend in backends if backend not in FLASHINFER_KERNELS.get(operator, ())]
        for operator, backends in _importable_backends(settings, device)[0].items()
    }
    ctx = _trial_context(settings, rank, device, own)
    for choice in choice_table(time_kernels(ctx, load_rivals(contested, device))):
        send(choice)


def _trial_context(
    settings: EngineSettings, rank: int, device: "torch.device", backends: Mapping[str, Sequence[str]]
) -> "ModelContext":
    from kimi_launch.kernels.registry.tuning import use_tuning
    from kimi_launch.kernels.suite import load_kernels
    from kimi_launch.workers.distributed.parallel_state import ParallelState
    from kimi_launch.workers.model.context import ModelContext
    from kimi_launch.workers.startup.rivals import plain_backends

    kernels = load_kernels(plain_backends(backends), device)
    use_tuning(device, settings.tuning)
    return ModelContext(settings, ParallelState(settings.parallel_config, rank, device), kernels)


def _importable_backends(
    settings: EngineSettings, device: "torch.device"
) -> tuple[dict[str, list[str]], list["Finding"]]:
    """Returns the kernels that a launch would try, and a finding for each operator that has none but torch's.

    A missing FlashInfer is no failure while Triton stands in: the doctor warns of it.
    """
    from kimi_launch.workers.startup.kernel_choice import import_fault
    from kimi_launch.workers.startup.self_check.check import Finding

    backends, findings = {}, []
    for operator in operators_of(settings):
        own = [backend for backend in candidates(settings, operator) if backend != "torch"]
        faults = {backend: import_fault(settings, operator, backend, device) for backend in own}
        backends[operator] = [backend for backend in own if faults[backend] is None]
        if own and not backends[operator]:
            findings.append(Finding(operator, own[-1], fault=faults[own[-1]]))
    return backends, findings


def check_graphs(settings: EngineSettings, device_name: str, send: Send) -> None:
    """Starts a rank of a few layers, and compares each of its replayed graphs with an eager step."""
    from kimi_launch.workers.startup import graph_check
    from kimi_launch.workers.startup.dummy_rank import few_layers
    from kimi_launch.workers.startup.fallbacks import GRAPHS
    from kimi_launch.workers.worker import Worker

    failure = Check(name="graphs", status="failed", way_out="cuda_graph_config=null")
    send(CheckInProgress(failure))
    try:
        rank = Worker(_as_one_rank(few_layers(settings)), 0, _select(device_name))
        rank.load()
        rank.allocate()
        for fallback in rank.status().kernel_fallbacks:
            if fallback.operator == GRAPHS:
                raise LaunchError(fallback.reason)
        graph_check.check_graphs(rank.runner)
    except LaunchError as error:
        send(replace(failure, detail=str(error)))
    else:
        send(Check(name="graphs", status="ok", detail="replayed steps equal eager ones, on one rank"))


def _as_one_rank(settings: EngineSettings) -> EngineSettings:
    """Returns a whole model with one rank's heads and experts, since a real `Worker` would wait for its peers."""
    parallel_config, model, drafter = settings.parallel_config, settings.model, settings.drafter
    experts = model.moe.num_experts // parallel_config.ep_size
    length = min(settings.max_seq_len, _GRAPH_CHECK_TOKENS)
    return replace(
        settings,
        parallel_config=ParallelConfig(1, 1),
        model=replace(
            model,
            kda=replace(model.kda, num_heads=parallel_config.own_heads(model.kda.num_heads)),
            mla=replace(model.mla, num_attention_heads=parallel_config.own_heads(model.mla.num_attention_heads)),
            moe=replace(
                model.moe, num_experts=experts, num_experts_per_token=min(model.moe.num_experts_per_token, experts)
            ),
        ),
        drafter=drafter
        and replace(
            drafter,
            mla=replace(drafter.mla, num_attention_heads=parallel_config.own_heads(drafter.mla.num_attention_heads)),
        ),
        self_check=False,  # the kernels have had theirs
        kernels=replace(settings.kernels, on_mismatch="fallback"),
        max_seq_len=length,
        kv_cache_max_tokens=length * settings.max_batch_size,
    )


def _select(device_name: str) -> "torch.device":
    import torch

    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def _as_check(finding: "Finding") -> Check:
    check = Check(name=finding.operator, backend=finding.backend, status="ok", shapes=finding.shapes)
    if finding.fault:
        return replace(check, status="failed", detail=finding.fault, way_out=finding.way_out)
    if finding.retilings:
        replacement = tiling_text(finding.retilings[0].replacement)
        return replace(check, status="failed", detail=f"{finding.any_fault}; a launch falls back to {replacement}")
    if finding.worst is None:
        return replace(check, status="skipped", detail="these settings never call it")
    _, error, tolerance = finding.worst
    return replace(check, detail=f"relative error {error:.0e}; the limit is {tolerance:g}" if error else "identical")
