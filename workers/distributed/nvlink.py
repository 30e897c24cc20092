"""This module tells whether the GPUs of a group's ranks can map each other's memory."""

import os
import socket
import subprocess
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from kimi_launch.kernels.registry.support import MULTICAST_MAJORS
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.trials import CollectiveUnavailable, CollectiveUnsupported, together

IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")


class Place(NamedTuple):
    """A place says where a rank's GPU is, and so with which others it can share memory."""

    node: str
    fabric: str | None  # the NVLink domain, where memory can be shared across its nodes


def require_one_domain(cpu_group: Group, device: torch.device) -> None:
    """Raises `CollectiveUnsupported` on all ranks, unless they are on one node or in one NVLink domain."""
    places = cpu_group.gather_objects(together(cpu_group, partial(_place_of, device), CollectiveUnsupported))
    nodes, fabrics = {each.node for each in places}, {each.fabric for each in places}
    # Torch would try to pass file descriptors between the nodes, and some ranks would wait for them for ever.
    if len(nodes) > 1 and (len(fabrics) > 1 or None in fabrics):
        raise CollectiveUnsupported(f"the {len(nodes)} nodes are not in one NVLink domain with IMEX channels")


def _place_of(device: torch.device) -> Place:
    if device.type != "cuda":
        raise CollectiveUnavailable("it needs GPUs")
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major not in MULTICAST_MAJORS:
        raise CollectiveUnavailable(f"a GPU of compute capability {gpu.major}.{gpu.minor} has no NVLink multicast")
    return Place(socket.gethostname(), fabric_of(f"GPU-{gpu.uuid}"))


def fabric_of(gpu: str) -> str | None:
    """Returns the GPU's cluster and clique, if this process can share memory across them through an IMEX channel."""
    if not any(os.access(channel, os.R_OK) for channel in IMEX_CHANNELS.glob("channel*")):
        return None
    query = ["nvidia-smi", f"--id={gpu}", "--query-gpu=fabric.clusterUuid,fabric.cliqueId", "--format=csv,noheader"]
    try:
        fabric = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None
    cluster, _, clique = fabric.partition(",")
    return fabric if cluster.strip("0-") and clique.strip().isdigit() else None
