"""The parallel state is one rank's place among the others, and the process groups that it talks to."""

import logging
import math
import os
import socket
import time
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.symmetric import (
    BUFFER_BYTES,
    SymmetricMemoryUnavailable,
    SymmetricMemoryUnsupported,
    open_symmetric,
)
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings

# Idle ranks sleep in a collective, and a slow load keeps the others waiting in one. Deadlines are the
# controller's job: it can name the rank that is behind, and end the others from outside.
NO_DEADLINE = timedelta(days=3650)
RENDEZVOUS_DEADLINE = timedelta(hours=1)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ParallelState:
    """This object holds one rank's index, its device and its process groups. `connect` makes it."""

    parallel_config: ParallelConfig
    rank: int
    device: torch.device
    world_group: Group = field(default_factory=Group)  # all ranks, for tensors on the device
    cpu_group: Group = field(default_factory=Group)  # all ranks, for plans and counts on the CPU
    dcp_group: Group = field(default_factory=Group)  # under DCP: the neighbours that share out the MLA pages
    kv_replica_group: Group = field(default_factory=Group)  # the ranks that hold the same pages as this one
    symmetric_fault: str | None = None  # why symmetric memory failed, on hardware that should have it

    @property
    def attn_tp_group(self) -> Group:
        """Returns the tensor-parallel group: the ranks that split this one's heads, dense widths and vocabulary."""
        return Group() if self.parallel_config.dp_size > 1 else self.world_group

    @property
    def attn_tp_cpu_group(self) -> Group:
        """Returns the CPU group of the same ranks, which all run the steps of one scheduler."""
        return Group() if self.parallel_config.dp_size > 1 else self.cpu_group

    def progress(self) -> tuple[int, bool]:
        """Returns how many collectives over all ranks this one has entered, and whether it is inside any collective."""
        waiting = any(
            group.waiting for group in (self.world_group, self.cpu_group, self.dcp_group, self.kv_replica_group)
        )
        return sum(group.entered for group in {self.world_group, self.cpu_group}), waiting


def try_bandwidth(parallel_state: ParallelState) -> float:
    """Measures an all-reduce's bus bandwidth, as nccl-tests defines it, in bytes a second."""
    on_gpu, ranks, best_s = parallel_state.device.type == "cuda", parallel_state.world_group.size, math.inf
    x = torch.zeros(2**26 if on_gpu else 2**18, device=parallel_state.device)
    for _ in range(3):  # the first also opens the connections
        began = time.perf_counter()
        parallel_state.world_group.all_reduce(x)[0].item()
        best_s = min(best_s, time.perf_counter() - began)
    return x.nbytes * 2 * (ranks - 1) / ranks / best_s


def open_rendezvous(address: str) -> dist.TCPStore:
    """Opens the store at which the ranks meet, on a free port of `address` alone."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        timeout=RENDEZVOUS_DEADLINE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )


def connect(
    parallel_config: ParallelConfig,
    rank: int,
    device: torch.device,
    address: str,
    port: int,
    symmetric_all_reduce: bool = EngineSettings.symmetric_all_reduce,
) -> ParallelState:
    """Joins the other ranks, makes the process groups, and tries a collective before any time is spent on the load.

    With `symmetric_all_reduce`, TEP's small all-reduces use symmetric memory where all ranks can.
    """
    if parallel_config.world_size == 1:
        return ParallelState(parallel_config, rank, device)
    on_gpu = device.type == "cuda"
    timeout = RENDEZVOUS_DEADLINE if on_gpu else NO_DEADLINE
    dist.init_process_group(
        _nccl_backend() if on_gpu else "gloo",
        store=dist.TCPStore(address, port, timeout=RENDEZVOUS_DEADLINE),
        rank=rank,
        world_size=parallel_config.world_size,
        timeout=timeout,
        device_id=device if on_gpu else None,
    )
    world_group = Group(dist.group.WORLD)
    cpu_group = Group(dist.new_group(backend="gloo", timeout=NO_DEADLINE)) if on_gpu else world_group
    counted = int(world_group.all_reduce(torch.ones(1, device=device)).item())
    if counted != parallel_config.world_size:
        raise LaunchError(
            f"a trial all-reduce over {parallel_config.world_size} ranks counted {counted}; check the network"
        )
    symmetric_fault = None
    if not parallel_config.dp_size > 1:  # DEP's steps have no all-reduce
        world_group, symmetric_fault = _with_symmetric_memory(world_group, cpu_group, device, symmetric_all_reduce)
    ranks, dcp_size = range(parallel_config.world_size), parallel_config.dcp_size
    dcp_group = _subgroup(world_group, [ranks[first : first + dcp_size] for first in ranks[::dcp_size]], timeout)
    kv_replica_group = (
        Group()
        if parallel_config.dp_size > 1
        else _subgroup(world_group, [ranks[i::dcp_size] for i in range(dcp_size)], timeout)
    )
    return ParallelState(
        parallel_config, rank, device, world_group, cpu_group, dcp_group, kv_replica_group, symmetric_fault
    )


def _nccl_backend() -> str:
    """Returns the name of torch's long-standing NCCL backend, so that every supported torch runs the same one.

    From torch 2.15, "nccl" means a rewritten backend unless this variable is 0 when the first group is made. That
    torch also offers the old one as "nccl-legacy", but treats it as a third party's, and torch 2.11 lacks the name.
    """
    os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0")
    return "nccl"


def _with_symmetric_memory(
    world_group: Group, cpu_group: Group, device: torch.device, symmetric_all_reduce: bool
) -> tuple[Group, str | None]:
    """Returns the group to use, and the reason if symmetric memory should have worked and did not."""
    handle = dist.group.WORLD
    assert handle is not None
    try:
        all_reduce = open_symmetric(handle, cpu_group, device, symmetric_all_reduce)
    except SymmetricMemoryUnavailable as reason:
        logger.info("all-reduces use %s, not symmetric memory: %s", world_group.all_reduce_backend, reason)
        return world_group, None if isinstance(reason, SymmetricMemoryUnsupported) else str(reason)
    logger.info("all-reduces of up to %d MiB use symmetric memory, which passed its trial", BUFFER_BYTES // 2**20)
    return Group(handle, all_reduce), None


def _subgroup(world_group: Group, parts: list[range], timeout: timedelta) -> Group:
    """Returns the group of this rank's part of a partition. Every rank must make the same calls."""
    if len(parts) == 1:
        return world_group
    if len(parts) == world_group.size:
        return Group()
    return Group(dist.new_subgroups_by_enumeration([list(part) for part in parts], timeout=timeout)[0])


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
