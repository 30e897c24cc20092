"""Small all-reduces go through torch's symmetric memory, on ranks that share NVLink switches.

Each method leaves the same bits on every rank: one-shot adds in rank order, and the others have one rank sum each
value for all. (Torch's multimem one-shot, in which every rank asks the switch for itself, promises no order.)
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import product

import torch
import torch.distributed as dist
from torch import Tensor

from kimi_launch.kernels.registry.support import UNROLLED_RANKS
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.nvlink import require_one_domain
from kimi_launch.workers.distributed.trials import (
    CollectiveUnavailable,
    CollectiveUnsupported,
    launch_together,
    together,
)
from kimi_launch.workers.spec.memory.sizing import SYMMETRIC_BUFFER_BYTES

BUFFER_BYTES = SYMMETRIC_BUFFER_BYTES
ONE_SHOT_READ_BYTES = 2 * 2**20  # in one-shot, each rank reads every rank's whole message
DTYPES = (torch.bfloat16, torch.float32)
VECTOR_BYTES = 16
MAPPING_DEADLINE = timedelta(seconds=60)


class SymmetricAllReduce:
    """This all-reduce consists of plain kernel launches, which a CUDA graph can capture.

    Its calls share a buffer, so they must not overlap.
    """

    name = "symmetric-memory"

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


def open_symmetric(
    handle: dist.ProcessGroup, cpu_group: Group, device: torch.device, symmetric_all_reduce: bool
) -> SymmetricAllReduce:
    """Sets up the all-reduce and tries it. All ranks call this at once, and agree over `cpu_group` after each stage."""
    together(cpu_group, partial(_require_switched_on, symmetric_all_reduce), CollectiveUnsupported)
    require_one_domain(cpu_group, device)
    buffer = together(cpu_group, partial(_allocate, device))
    with _store_deadline(handle, MAPPING_DEADLINE):
        multicast_address = together(cpu_group, partial(_map_peers, buffer, handle))
    together(cpu_group, partial(_require_multicast, multicast_address), CollectiveUnsupported)
    all_reduce = SymmetricAllReduce(buffer, cpu_group.size)
    for seed, (dtype, size_bytes) in enumerate(product(DTYPES, (64 * VECTOR_BYTES, BUFFER_BYTES))):
        x = trial_summand((size_bytes // dtype.itemsize,), cpu_group, seed).to(device, dtype)
        if (staged := all_reduce.staging(x.shape, dtype, offset=len(x))) is not None:  # as a layer's summand may lie
            x = staged.copy_(x)
        try_all_reduce(partial(all_reduce, group=handle), x, handle, cpu_group, "kernels.all_reduce=nccl")
    return all_reduce


def trial_summand(shape: Sequence[int], cpu_group: Group, seed: int) -> Tensor:
    """Returns values that differ with the rank and the seed, so that a sum with stale ones in it is wrong.

    The even ones are small whole numbers, -0.0 among them, whose sum is exact in any order. The others show the order.
    """
    values = torch.randn(tuple(shape), generator=torch.Generator().manual_seed(seed * cpu_group.size + cpu_group.rank))
    values[..., ::2].round_()
    return values


def try_all_reduce(
    all_reduce: Callable[[Tensor], Tensor], x: Tensor, handle: dist.ProcessGroup, cpu_group: Group, way_out: str
) -> None:
    """Raises on all ranks, unless the sum of a `trial_summand` is NCCL's and has the same bits on each."""
    expected = Group(handle).all_reduce(x.clone()).cpu()
    summed = launch_together(cpu_group, partial(all_reduce, x), way_out)
    if len(set(cpu_group.gather_objects(together(cpu_group, partial(_checked_digest, summed, expected))))) > 1:
        raise CollectiveUnavailable(f"a trial sum of {x.nbytes} bytes of {x.dtype} differs between the ranks")


def _checked_digest(summed: Tensor, expected: Tensor) -> bytes:
    summed = summed.cpu()
    if not torch.equal(summed[..., ::2], expected[..., ::2]):
        raise CollectiveUnavailable(f"a trial sum of {summed.nbytes} bytes of {summed.dtype} differs from NCCL's")
    return hashlib.sha256(summed.view(torch.uint8).numpy().tobytes()).digest()


def _require_switched_on(symmetric_all_reduce: bool) -> None:
    if not symmetric_all_reduce:
        raise CollectiveUnavailable("it is switched off by kernels.all_reduce")


def _allocate(device: torch.device) -> Tensor:
    from torch.distributed import _symmetric_memory  # slow to import, and of no use on CPUs

    return _symmetric_memory.empty(BUFFER_BYTES, dtype=torch.uint8, device=device)


def _map_peers(buffer: Tensor, handle: dist.ProcessGroup) -> int:
    from torch.distributed import _symmetric_memory

    return int(_symmetric_memory.rendezvous(buffer, handle).multicast_ptr)


def _require_multicast(address: int) -> None:
    # Also for methods that use no multicast: it proves NVLink, without which their atomic signals may never arrive.
    if not address:
        raise CollectiveUnavailable("the GPUs have no NVLink multicast")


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
