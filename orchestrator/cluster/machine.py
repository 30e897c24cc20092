"""These functions find this machine's GPUs and cores without torch or Ray."""

import math
import os
import re
import subprocess
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from kimi_launch.orchestrator.cluster.protocol import ResourceRequest
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.workers.spec.errors import LaunchError


def require_machine(resources: ResourceRequest, known_gpus: Iterable[str]) -> None:
    """Refuses a request of which this machine cannot meet one node's share."""
    if resources.on_gpu:
        _require_gpus(resources, visible_gpus(), known_gpus)


def _require_gpus(resources: ResourceRequest, names: list[str], known_gpus: Iterable[str]) -> None:
    needed = counted(resources.ranks, f"{resources.gpu} GPU")
    if resources.nodes > 1:
        needed += f", {resources.ranks_per_node} on each of {resources.nodes} nodes"
    found = ", ".join(f"{count} x {name}" for name, count in Counter(names).items()) or "no GPU"
    if (mask := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        found += f" (CUDA_VISIBLE_DEVICES={mask!r})"
    shortfall = f"this recipe needs {needed}, and this machine has {found}"
    if len(names) < resources.ranks_per_node:
        where = "run it on a machine that has them, or submit it with `kimi-launch sbatch`"
        raise LaunchError(f"{shortfall}\n  either  {where}\n  or      try `kimi-launch demo`, which needs no GPU")
    # A name that we do not know passes: drivers call new parts "NVIDIA Graphics Device".
    kinds = [kind for kind in known_gpus if _words(kind) <= _words(names[0])]
    if kinds and resources.gpu not in kinds:
        raise LaunchError(f"{shortfall}\n  to use these, pass --gpu {kinds[0]}")


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))


def visible_gpus() -> list[str]:
    """Returns the names of the GPUs that CUDA would show to this process."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    except subprocess.TimeoutExpired:
        raise LaunchError("nvidia-smi does not answer: this machine's GPU driver seems stuck") from None
    gpus = [row for line in listing.splitlines() if len(row := line.split(", ", 2)) == 3]
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return [name for _, _, name in gpus]
    names = []
    for entry in map(str.strip, mask.split(",")):
        matches = [name for index, uuid, name in gpus if entry == index or (entry and uuid.startswith(entry))]
        if not matches:
            break  # as CUDA does, at the first entry that names no GPU
        names.append(matches[0])
    return names


def usable_cores() -> int:
    """Returns the number of cores that this process may run on, or its container's quota if that is less."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
    except (OSError, ValueError):  # no cgroup, or a quota of "max"
        return cores
    return min(cores, math.ceil(quota / period))
