"""Small all-reduces go through torch's symmetric memory, on ranks that share NVLink switches.

Each method leaves the same bits on every rank: one-shot adds in rank order, and the others have one rank sum each
value for all. (Torch's multimem one-shot, in which every rank asks the switch for itself, promises no order.)
"""

import hashlib
import math
import os
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kimi_launch.kernels.registry.support import MULTICAST_MAJORS, UNROLLED_RANKS
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.sizing import SYMMETRIC_BUFFER_BYTES

BUFFER_BYTES = SYMMETRIC_BUFFER_BYTES
ONE_SHOT_READ_BYTES = 2 * 2**20  # in one-shot, each rank reads every rank's whole message
DTYPES = (torch.bfloat16, torch.float32)
VECTOR_BYTES = 16
MAPPING_DEADLINE = timedelta(seconds=60)
IMEX_CHANNELS = Path("/dev/nvidia-caps-imex-channels")

T = TypeVar("T")


class SymmetricMemoryUnavailable(Exception):
    """This error says why symmetric memory cannot be used. `open_symmetric` raises it on all ranks or on none."""


class SymmetricMemoryUnsupported(SymmetricMemoryUnavailable):
    """The recipe or the hardware rules symmetric memory out, so nothing has failed."""


class SymmetricAllReduce:
    """This all-reduce consists of plain kernel launches, which a CUDA graph can capture.

    Its calls share a buffer, so they must not overlap.
    """

    def __init__(self, buffer: Tensor, ranks: int) -> None:
        self._buffers = {dtype: buffer.view(dtype) for dtype in DTYPES}
        self._ranks = ranks

    def staging(self, shape: Sequence[int], dtype: torch.dtype, offset: int = 0) -> Tensor | None:
        """Returns the part of the buffer that such a message goes through, or None on all ranks if NCCL takes it."""
        count = math.prod(shape)
        size_bytes, start_bytes = count * dtype.itemsize, offset * dtype.itemsize
        is_aligned = size_bytes % VECTOR_BYTES == 0 and start_bytes % VECTOR_BYTES == 0
        if dtype not in DTYPES or not 0 < size_bytes <= BUFFER_BYTES - start_bytes or not is_aligned:
            return None
        return self._buffers[dtype][offset : offset + count].view(shape)

    def __call__(self, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        """Returns the sum. That of a summand from `staging` may lie in the buffer, until its next use."""
        buffer, operators = self._buffers[x.dtype], torch.ops.symm_mem
        was_staged = x.untyped_storage() is buffer.untyped_storage()
        # `one_shot_all_reduce_copy` would save the copy's launch, but may signal before all its threads have copied.
        staged = x.view(-1) if was_staged else buffer[: x.numel()].copy_(x.view(-1))
        if self._ranks not in UNROLLED_RANKS:
            operators.multimem_all_reduce_(staged, "sum", group.group_name)
            return x if was_staged else staged.clone().view_as(x)
        one_shot = x.nbytes * self._ranks <= ONE_SHOT_READ_BYTES
        operator = operators.one_shot_all_reduce_out if one_shot else operators.two_shot_all_reduce_out
        total = torch.empty_like(staged)
        operator(staged, "sum", group.group_name, total)
        return total.view_as(x)


class Place(NamedTuple):
    """A place says where a rank's GPU is, and so with which others it can share memory."""

    node: str
    fabric: str | None  # the NVLink domain, where memory can be shared across its nodes


def open_symmetric(
    handle: dist.ProcessGroup, cpu_group: Group, device: torch.device, symmetric_all_reduce: bool
) -> SymmetricAllReduce:
    """Sets up the all-reduce and tries it. All ranks call this at once, and agree over `cpu_group` after each stage."""
    place = _together(cpu_group, partial(_find_place, device, symmetric_all_reduce), SymmetricMemoryUnsupported)
    places = cpu_group.gather_objects(place)
    nodes, fabrics = {each.node for each in places}, {each.fabric for each in places}
    # Torch would try to pass file descriptors between the nodes, and some ranks would wait for them for ever.
    if len(nodes) > 1 and (len(fabrics) > 1 or None in fabrics):
        raise SymmetricMemoryUnsupported(f"the {len(nodes)} nodes are not in one NVLink domain with IMEX channels")
    buffer = _together(cpu_group, partial(_allocate, device))
    with _store_deadline(handle, MAPPING_DEADLINE):
        multicast_address = _together(cpu_group, partial(_map_peers, buffer, handle))
    _together(cpu_group, partial(_require_multicast, multicast_address), SymmetricMemoryUnsupported)
    all_reduce = SymmetricAllReduce(buffer, cpu_group.size)
    for dtype in DTYPES:
        for size_bytes in (64 * VECTOR_BYTES, BUFFER_BYTES):
            _try_out(
                all_reduce,
                handle,
                cpu_group,
                _trial_values(size_bytes // dtype.itemsize, cpu_group.rank).to(device, dtype),
            )
    return all_reduce


def _attempt(cpu_group: Group, step: Callable[[], T]) -> tuple[list[T], dict[int, str]]:
    """Runs `step`, and returns this rank's result, if it has one, and all ranks' failures by rank."""
    results, failure = [], None
    try:
        results.append(step())
    except Exception as error:  # of whatever kind, or the other ranks would be left waiting
        failure = str(error).partition("\n")[0] or repr(error)
    return results, {rank: each for rank, each in enumerate(cpu_group.gather_objects(failure)) if each}


def _together(
    cpu_group: Group, step: Callable[[], T], error: type[SymmetricMemoryUnavailable] = SymmetricMemoryUnavailable
) -> T:
    results, failures = _attempt(cpu_group, step)
    if failures:
        raise error(_describe(failures))
    return results[0]


def _describe(failures: dict[int, str]) -> str:
    """Names every cause, since the first rank's may only be that it waited for another."""
    causes = {cause: [rank for rank in failures if failures[rank] == cause] for cause in failures.values()}
    return "; ".join(f"{cause} (on ranks {ranks})" for cause, ranks in causes.items())


def _find_place(device: torch.device, symmetric_all_reduce: bool) -> Place:
    if not symmetric_all_reduce:
        raise SymmetricMemoryUnavailable("it is switched off by kernels.all_reduce")
    return _place_of(device)


def _place_of(device: torch.device) -> Place:
    if device.type != "cuda":
        raise SymmetricMemoryUnavailable("it needs GPUs")
    gpu = torch.cuda.get_device_properties(device)
    if gpu.major not in MULTICAST_MAJORS:
        raise SymmetricMemoryUnavailable(f"a GPU of compute capability {gpu.major}.{gpu.minor} has no NVLink multicast")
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


def _allocate(device: torch.device) -> Tensor:
    from torch.distributed import _symmetric_memory  # slow to import, and of no use on CPUs

    return _symmetric_memory.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)


def _map_peers(buffer: Tensor, handle: dist.ProcessGroup) -> int:
    from torch.distributed import _symmetric_memory

    return int(_symmetric_memory.rendezvous(buffer, handle).multicast_ptr)


def _require_multicast(address: int) -> None:
    # Also for methods that use no multicast: it proves NVLink, without which their atomic signals may never arrive.
    if not address:
        raise SymmetricMemoryUnavailable("the GPUs have no NVLink multicast")


@contextmanager
def _store_deadline(handle: dist.ProcessGroup, deadline: timedelta) -> Iterator[None]:
    """Torch's rendezvous waits at the group's store, also for a rank that has failed and left."""
    store = dist.distributed_c10d._get_process_group_store(handle)
    usual = store.timeout  # type: ignore[attr-defined]
    store.set_timeout(deadline)
    try:
        yield
    finally:
        store.set_timeout(usual)


def _trial_values(count: int, rank: int) -> Tensor:
    """Returns a trial summand.

    Its even values are small whole numbers, whose sum is exact in any order. The odd ones show the order.
    """
    values = torch.randn(count, generator=torch.Generator().manual_seed(rank))
    values[::2].round_()
    return values


def _try_out(all_reduce: SymmetricAllReduce, handle: dist.ProcessGroup, cpu_group: Group, x: Tensor) -> None:
    expected = Group(handle).all_reduce(x.clone()).cpu()
    # Nothing may wait for the device until all ranks have launched: these kernels spin with no deadline.
    sums, failures = _attempt(cpu_group, partial(all_reduce, x, handle))
    if len(failures) == cpu_group.size:
        raise SymmetricMemoryUnavailable(_describe(failures))
    if failures:
        raise LaunchError(
            f"a trial all-reduce in symmetric memory failed on {len(failures)} of {cpu_group.size} ranks, and the"
            f" others cannot stop waiting: {_describe(failures)}; avoid it with --set kernels.all_reduce=nccl"
        )
    if len(set(cpu_group.gather_objects(_together(cpu_group, partial(_checked_digest, sums[0], expected))))) > 1:
        raise SymmetricMemoryUnavailable(f"a trial sum of {x.nbytes} bytes of {x.dtype} differs between the ranks")


def _checked_digest(summed: Tensor, expected: Tensor) -> bytes:
    summed = summed.cpu()
    if not torch.equal(summed[::2], expected[::2]):
        raise SymmetricMemoryUnavailable(f"a trial sum of {summed.nbytes} bytes of {summed.dtype} differs from NCCL's")
    return hashlib.sha256(summed.view(torch.uint8).numpy().tobytes()).digest()
