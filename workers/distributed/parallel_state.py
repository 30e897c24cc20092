"""The parallel state is one rank's place among the others, and the process groups that it talks to."""

import logging
import math
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.pipeline_group import PipelineGroup
from kimi_launch.workers.distributed.symmetric import BUFFER_BYTES, open_symmetric
from kimi_launch.workers.distributed.trials import CollectiveUnavailable, CollectiveUnsupported
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.parallel_config import Axis, ParallelConfig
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
    # These carry tensors on the device.
    world_group: Group = field(default_factory=Group)  # all ranks
    tp_group: Group = field(default_factory=Group)  # the stage's ranks, over which the experts are spread
    attn_tp_group: Group = field(default_factory=Group)  # those that split its heads, dense widths and vocabulary
    dcp_group: Group = field(default_factory=Group)  # under DCP: the neighbours that share out the MLA pages
    kv_replica_group: Group = field(default_factory=Group)  # the ranks that hold the same pages as this one
    # These carry plans and counts on the CPU.
    cpu_group: Group = field(default_factory=Group)  # all ranks
    tp_cpu_group: Group = field(default_factory=Group)  # the stage's ranks; no step uses it
    attn_tp_cpu_group: Group = field(default_factory=Group)  # a stage's ranks that run the steps of one scheduler
    dp_cpu_group: Group = field(default_factory=Group)  # on a leader: all leaders
    pp_group: PipelineGroup = field(default_factory=PipelineGroup)  # the ranks in this one's place in each stage
    symmetric_fault: str | None = None  # why symmetric memory failed, on hardware that should have it

    @classmethod
    def with_groups(
        cls,
        parallel_config: ParallelConfig,
        rank: int,
        device: torch.device,
        group: Callable[[Axis], Group],
        cpu_group: Callable[[Axis], Group],
    ) -> "ParallelState":
        """Returns a state whose collectives run in the groups that these two give for each axis."""
        return cls(
            parallel_config,
            rank,
            device,
            world_group=group("world"),
            tp_group=group("tp"),
            attn_tp_group=group("attn_tp"),
            dcp_group=group("dcp"),
            kv_replica_group=group("kv_replica"),
            cpu_group=cpu_group("world"),
            tp_cpu_group=cpu_group("tp"),
            attn_tp_cpu_group=cpu_group("attn_tp"),
            dp_cpu_group=cpu_group("dp"),
        )

    @property
    def dp_rank(self) -> int:
        return self.parallel_config.coordinates(self.rank).dp_rank

    def progress(self) -> tuple[int, bool]:
        """Returns how many collectives this rank has entered with its whole stage, and whether it is waiting."""
        groups = {self.world_group, self.tp_group, self.attn_tp_group}
        groups |= {self.cpu_group, self.attn_tp_cpu_group, self.dp_cpu_group}
        entered = sum(group.entered for group in groups if group.size >= self.parallel_config.tp_size)
        waiting = any(group.waiting for group in (*groups, self.dcp_group, self.kv_replica_group))
        return entered, waiting or self.pp_group.waiting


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

    With `symmetric_all_reduce`, small all-reduces use symmetric memory where all ranks of a group can.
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
    on_device = _Groups(parallel_config, timeout)
    on_cpu = _Groups(parallel_config, NO_DEADLINE, backend="gloo") if on_gpu else on_device
    counted = int(on_device("world").all_reduce(torch.ones(1, device=device)).item())
    if counted != parallel_config.world_size:
        raise LaunchError(
            f"a trial all-reduce over {parallel_config.world_size} ranks counted {counted}; check the network"
        )
    symmetric_fault = None
    if parallel_config.attn_tp_size > 1:  # DEP's steps have no all-reduce
        symmetric_fault = _try_symmetric_memory(on_device("attn_tp"), on_cpu("attn_tp"), device, symmetric_all_reduce)
        if parallel_config.attn_tp_size < parallel_config.world_size:  # All ranks must take the same fallbacks.
            symmetric_fault = next(filter(None, on_cpu("world").gather_objects(symmetric_fault)), None)
    return replace(
        ParallelState.with_groups(parallel_config, rank, device, on_device, on_cpu),
        pp_group=PipelineGroup(on_device("pp").handle, on_cpu("pp").handle),
        symmetric_fault=symmetric_fault,
    )


class _Groups:
    """This makes the group of an axis when it is first asked for, which all ranks must do in the same order.

    Axes that have the same ranks share a group, since each of NCCL's takes memory.
    """

    def __init__(self, parallel_config: ParallelConfig, timeout: timedelta, backend: str | None = None) -> None:
        self._parallel_config, self._timeout, self._backend = parallel_config, timeout, backend
        self._made: dict[tuple[range, ...], Group] = {}

    def __call__(self, axis: Axis) -> Group:
        if (parts := tuple(self._parallel_config.groups(axis))) not in self._made:
            self._made[parts] = Group(self._handle(parts))
        return self._made[parts]

    def _handle(self, parts: tuple[range, ...]) -> dist.ProcessGroup | None:
        if len(parts[0]) == 1:
            return None
        if len(parts) == 1 and self._backend is None:
            return dist.group.WORLD
        ranks = [list(part) for part in parts]
        own: dist.ProcessGroup = dist.new_subgroups_by_enumeration(ranks, self._timeout, self._backend)[0]
        return own


def _nccl_backend() -> str:
    """Returns the name of torch's long-standing NCCL backend, so that every supported torch runs the same one.

    From torch 2.15, "nccl" means a rewritten backend unless this variable is 0 when the first group is made. That
    torch also offers the old one as "nccl-legacy", but treats it as a third party's, and torch 2.11 lacks the name.
    """
    os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0")
    return "nccl"


def _try_symmetric_memory(
    group: Group, cpu_group: Group, device: torch.device, symmetric_all_reduce: bool
) -> str | None:
    """Gives the group its quicker all-reduce, or returns the reason if that should have worked and did not."""
    assert group.handle is not None
    try:
        group.symmetric = open_symmetric(group.handle, cpu_group, device, symmetric_all_reduce)
    except CollectiveUnavailable as reason:
        logger.info("all-reduces use %s, not symmetric memory: %s", group.all_reduce_backend, reason)
        return None if isinstance(reason, CollectiveUnsupported) else str(reason)
    logger.info("all-reduces of up to %d MiB use symmetric memory, which passed its trial", BUFFER_BYTES // 2**20)
    return None


def disconnect() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
