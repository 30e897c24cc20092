"""This module gathers and describes the facts about this machine that need no torch."""

import os
import platform
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from kimi_launch.kernels.registry.candidate import BLACKWELL
from kimi_launch.kernels.registry.tuning_file import Card
from kimi_launch.orchestrator.config.hardware import GIB, size_text
from kimi_launch.orchestrator.doctor.report import DoctorReport
from kimi_launch.workers.spec.stack import driver_version, package_version

_PACKAGES = {
    "torch": "torch",
    "triton": "triton",
    "numpy": "numpy",
    "ray": "ray",
    "flashinfer": "flashinfer-python",
    "numba": "numba",
}
# The only variables whose values are reported.
_KNOWN_VARIABLES = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_VISIBLE_DEVICES",
    "GLOO_SOCKET_IFNAME",
    "NCCL_CUMEM_ENABLE",
    "NCCL_DEBUG",
    "NCCL_IB_DISABLE",
    "NCCL_IB_HCA",
    "NCCL_MNNVL_ENABLE",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_SOCKET_IFNAME",
    "NUMBA_CPU_FEATURES",
    "NUMBA_CPU_NAME",
    "NUMBA_DISABLE_JIT",
    "OMP_NUM_THREADS",
    "PYTORCH_CUDA_ALLOC_CONF",
    "TRITON_INTERPRET",
)
_SHARED_MEMORY = Path("/dev/shm")


def first_report() -> DoctorReport:
    versions = {"kimi-launch": package_version("kimi-launch"), "python": platform.python_version()}
    versions |= {name: package_version(package) for name, package in _PACKAGES.items()}
    versions |= {"cuda": None, "nccl": None, "driver": driver_version()}
    environment = {name: os.environ[name] for name in _KNOWN_VARIABLES if name in os.environ}
    return DoctorReport(versions, _machine(), environment)


def describe(report: DoctorReport) -> Iterator[str]:
    machine = report.machine
    shared, locked = machine["shared_memory_bytes"], machine["locked_memory_limit_bytes"]
    yield "versions  " + ", ".join(f"{name} {found or 'absent'}" for name, found in report.versions.items())
    yield f"system    {machine['system']}"
    yield f"cpu       {machine['cpu']}, {machine['cpu_cores']} cores"
    yield (
        f"memory    {size_text(machine['memory_bytes'])}, of which {size_text(machine['available_memory_bytes'])} "
        f"available; /dev/shm {'absent' if shared is None else size_text(shared)}; "
        f"locked-memory limit {'none' if locked is None else size_text(locked)}"
    )
    for gpu in report.gpus:
        major, minor = gpu["capability"]
        yield f"gpu {gpu['index']:<6}{gpu['name']}, sm_{major}{minor}, {size_text(gpu['memory_bytes'])}"
    if not report.gpus:
        yield "gpu       none that torch can use"


def warnings(report: DoctorReport) -> Iterator[str]:
    shared, locked = report.machine["shared_memory_bytes"], report.machine["locked_memory_limit_bytes"]
    if report.versions["driver"] and not report.gpus:
        cause = "look at CUDA_VISIBLE_DEVICES and the driver's age" if report.versions["cuda"] else "it has no CUDA"
        yield f"an NVIDIA driver is loaded, but torch sees no GPU: {cause}"
    if len(report.gpus) > 1 and (shared or 0) < GIB:
        yield "/dev/shm has under 1 GiB, and NCCL may need more; in Docker pass --shm-size=16g"
    if report.gpus and locked is not None:
        yield "locked memory is limited, which can stop NCCL over InfiniBand; raise it with `ulimit -l unlimited`"
    if not report.versions["flashinfer"] and any(tuple(gpu["capability"]) in BLACKWELL for gpu in report.gpus):
        yield "FlashInfer is absent, so every operator on auto runs on Triton; docs/kernels.md says how to install it"


def tuning_warnings(report: DoctorReport, tuned_on: Card | None) -> Iterator[str]:
    """Warns of a tuning file from another card. A child logs the same, but its output is shown only if it dies."""
    for card in {Card(gpu["name"], gpu["capability"], report.versions["triton"] or "") for gpu in report.gpus}:
        if tuned_on and card != tuned_on:
            yield f"kernels.tuning is ignored on {card}: it was measured on {tuned_on}"


def _machine() -> dict[str, Any]:
    memory, (locked, _) = psutil.virtual_memory(), resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return {
        "system": platform.platform(),
        "cpu": _first_line("/proc/cpuinfo", "model name").partition(":")[2].strip() or platform.machine(),
        "cpu_cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "memory_bytes": memory.total,
        "available_memory_bytes": memory.available,
        "shared_memory_bytes": shutil.disk_usage(_SHARED_MEMORY).total if _SHARED_MEMORY.is_dir() else None,
        "locked_memory_limit_bytes": None if locked == resource.RLIM_INFINITY else locked,
    }


def _first_line(path: str, start: str) -> str:
    try:
        return next((line for line in Path(path).read_text().splitlines() if line.startswith(start)), "")
    except OSError:
        return ""
