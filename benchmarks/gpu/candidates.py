"""FlashInfer's candidates run on a call's own inputs through the engine's wrappers, whose cost serving pays too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.gpu.calls import Call, Reference
from benchmarks.gpu.results import Row
from kimi_launch.kernels.registry.candidate import FlashInferKernel
from kimi_launch.kernels.registry.flashinfer_install import missing_for
from kimi_launch.kernels.suite import load_kernel
from kimi_launch.workers.spec.kernel_candidates import operator_shape
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.startup.rivals import in_own_layout
from kimi_launch.workers.startup.stopwatch import Stopwatch


def why_not(kernel: FlashInferKernel[Any], operator: str, settings: EngineSettings) -> str | None:
    capability = settings.kernels.capability
    if capability not in kernel.capabilities:
        gpus = " and ".join(f"sm_{major}{minor}" for major, minor in sorted(kernel.capabilities))
        return f"{kernel.name} runs only on {gpus}"
    return kernel.misfit(operator_shape(settings, operator)) or missing_for(kernel, capability)


def time_candidate(kernel: FlashInferKernel[Any], call: Call, stopwatch: Stopwatch) -> Row:
    """Raises `Mismatch` if it differs from torch. `eligible` says that a launch on `auto` may choose it."""
    function = load_kernel(call.operator, kernel.name, stopwatch.device)

    def prepared(**arguments: Any) -> Callable[[], Any]:
        own = in_own_layout(call.operator, kernel.name, tuple(arguments.values()))
        return partial(function, **dict(zip(arguments, own, strict=True)))

    with torch.inference_mode():
        Reference(call).check_kernel(lambda **arguments: prepared(**arguments)(), kernel.name)
        # The prefill kernels plan on the host, which no graph could hold.
        seconds = stopwatch.queued_seconds if call.operator.endswith("_prefill") else stopwatch.device_seconds
        return {"seconds": seconds(prepared(**call.arguments)), "eligible": not kernel.only_by_name}


def fastest(row: Row) -> tuple[str, float]:
    """Returns the name and the time of the kernel that a launch would choose for this call."""
    eligible = {name: peer["seconds"] for name, peer in row["peers"].items() if peer.get("eligible")}
    return min({"triton": row["seconds"], **eligible}.items(), key=lambda each: each[1])
