"""These functions fit a rank's process to its node, before torch is imported."""

import gc
import os
import resource
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from kimi_launch.orchestrator.cluster.machine import usable_cores
from kimi_launch.orchestrator.cluster.placement import LocalPlacement
from kimi_launch.orchestrator.utils.addresses import interface_of, is_loopback

_BUSY_THREADS = 2  # a rank has two: its step loop and NCCL's proxy
# An idle OpenMP thread looks for work this often before it sleeps. By default it would spin for milliseconds, and
# on a busy machine use up the turn that it needs for its share of the next operator.
SPIN_COUNT = "1000"


def rank_environment(
    local_placement: LocalPlacement, address: str, inherited: Mapping[str, str], cluster_env: Mapping[str, str]
) -> dict[str, str]:
    defaults = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}  # the order in which Ray numbers GPUs
    if interface := interface_of(address):
        # Left alone, gloo goes by the host's name, which often resolves to loopback. "=": not a prefix.
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    if is_loopback(address):  # UCX, which NIXL uses, would listen on every interface.
        defaults["UCX_NET_DEVICES"] = "lo"
    if "OMP_WAIT_POLICY" not in inherited:
        defaults["GOMP_SPINCOUNT"] = SPIN_COUNT
    threads = cluster_env.get("OMP_NUM_THREADS", str(max(1, usable_cores() // local_placement.local_world_size)))
    return {
        **{name: value for name, value in defaults.items() if name not in inherited},
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": cluster_env.get("MKL_NUM_THREADS", threads),
        # All of this deployment's GPUs on the node: NCCL needs to see a peer to reach it over NVLink.
        "CUDA_VISIBLE_DEVICES": ",".join(local_placement.gpus),
    }


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Keeps the garbage collector from what is imported within, on which it would spend a fifth of that time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def allow_locked_memory() -> None:
    """Raises the limit on locked memory, for InfiniBand. Slurm hands a job the submitting shell's soft limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def bind_near(local_placement: LocalPlacement, devices: Path = Path("/sys/bus/pci/devices")) -> set[int]:
    """Moves to the cores of the GPU's NUMA node, whose memory the kernel then prefers. Returns them, if it does."""
    query = [
        "nvidia-smi",
        f"--id={local_placement.gpus[local_placement.local_rank]}",
        "--query-gpu=pci.bus_id",
        "--format=csv,noheader",
    ]
    try:
        bus_id = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
        domain, _, slot = bus_id.lower().partition(":")
        spans = (devices / f"{int(domain, 16):04x}:{slot}" / "local_cpulist").read_text().strip().split(",")
        near = {core for span in spans for core in range(int(span.split("-")[0]), int(span.split("-")[-1]) + 1)}
    except (OSError, ValueError, subprocess.SubprocessError):
        return set()
    cores = near & os.sched_getaffinity(0)
    # A job that shares its node may have few of these cores, and all of its ranks would want them.
    if len(cores) < _BUSY_THREADS * local_placement.local_world_size:
        return set()
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)
    return cores
