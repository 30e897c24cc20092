"""The offload worker carries out the KV cache manager's `CacheOps` on one rank."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from concurrent import futures
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.kv_cache.extents import cut
from kimi_launch.workers.kv_connector.loader import KVLoader
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.sizing import TRANSFER_PIECE_BYTES, host_page_bytes, host_state_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import CacheOps, HostCopy, KVTransfer

logger = logging.getLogger(__name__)

_RUNNING, _DONE, _FAILED = range(3)
_LOAD_WAIT_S = 0.005  # A load may be slow, and an idle leader must still look at its inputs.


class SideStream:
    """A side stream carries a GPU's host copies. On other devices a copy is done when its call returns."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def after_queued_work(self) -> AbstractContextManager[object]:
        if self._stream is None:
            return nullcontext()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        return torch.cuda.stream(self._stream)

    def mark(self) -> torch.cuda.Event | None:
        return None if self._stream is None else self._stream.record_event()


class OffloadWorker:
    """The offload worker copies KDA states, and moves pages and state snapshots between the device and the host tier.

    Ranks that hold the same page each keep only a share of it on the host, and gather it again after a restore.
    On a decode rank it also starts the loads from prefill ranks, and reports on them as on its own transfers.
    """

    def __init__(
        self,
        kv_tensors: KVCacheTensors,
        parallel_state: ParallelState,
        settings: EngineSettings,
        host: Tensor | None = None,
    ) -> None:
        """`host` is the host tier's buffer, if a holder keeps that."""
        host_cache_size, host_device = (
            settings.host_cache_size,
            "meta" if parallel_state.device.type == "meta" else "cpu",
        )
        self.host = torch.empty(host_cache_size, dtype=torch.uint8, device=host_device) if host is None else host
        self.loader: KVLoader | None = None
        if settings.role == "decode":
            self.loader = KVLoader(settings, kv_tensors.sizes, kv_tensors.flat_views(), parallel_state.rank)
        if host_cache_size and parallel_state.device.type == "cuda":
            _pin(self.host, owner=self)
        self._parallel_state = parallel_state
        self._owners = parallel_state.parallel_config.dcp_size
        self._num_kv_replicas = parallel_state.parallel_config.num_kv_replicas
        self._owner = parallel_state.rank % self._owners
        self._pages, self._states = kv_tensors.byte_views("mla_attention"), kv_tensors.byte_views("mamba")
        self._own_shares = self._shares(parallel_state.kv_replica_group.rank)
        self._host_page_bytes, self._host_state_bytes = host_page_bytes(settings), host_state_bytes(settings)
        self._stream = SideStream(parallel_state.device)
        self._under_way: dict[int, tuple[torch.cuda.Event | None, bool]] = {}  # with whether it was queued whole
        self._loads: dict[int, futures.Future[bool]] = {}  # under way

    def before_step(self, ops: CacheOps) -> None:
        """Queues the gathers and copies, and starts the transfers, which then run beside the steps."""
        if ops.gathers and self._parallel_state.kv_replica_group.size > 1:
            self._gather([page // self._owners for page in ops.gathers if page % self._owners == self._owner])
        self._copy_states(ops.copies)
        for transfer in ops.transfers:
            self._start(transfer)
        for load in ops.loads:
            assert self.loader is not None
            self._loads[load.id] = self.loader.start(load)

    def ended(self, awaited: Sequence[int], *, wait: bool) -> dict[int, bool]:
        """Returns the transfers that have ended on every rank of the attention-TP group, with whether all succeeded."""
        # A plan that was made ahead lacks the last verdicts.
        awaited = [each for each in awaited if each in self._under_way or each in self._loads]
        if not awaited:
            return {}
        if wait and awaited[0] in self._loads:
            futures.wait([self._loads[awaited[0]]], _LOAD_WAIT_S)
        elif wait and (event := self._under_way[awaited[0]][0]):
            event.synchronize()
        verdicts = self._parallel_state.attn_tp_cpu_group.gather_numbers(*map(self._verdict, awaited))
        ended = {i: _FAILED not in ranks for i, ranks in zip(awaited, verdicts, strict=True) if _RUNNING not in ranks}
        for transfer_id in ended:
            self._under_way.pop(transfer_id, None)
            self._loads.pop(transfer_id, None)
        return ended

    def _verdict(self, transfer_id: int) -> int:
        if load := self._loads.get(transfer_id):
            return (_DONE if load.result() else _FAILED) if load.done() else _RUNNING
        event, fully_queued = self._under_way[transfer_id]
        if event and not event.query():
            return _RUNNING
        return _DONE if fully_queued else _FAILED

    def _copy_states(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, target in pairs:
            for array in self._states:
                array[target] = array[source]

    def _start(self, transfer: KVTransfer) -> None:
        pages = [page // self._owners for page in transfer.pages if page % self._owners == self._owner]
        fully_queued = True
        with self._stream.after_queued_work():
            try:
                self._move(
                    self._own_shares, pages, transfer.host_pages, self._host_page_bytes, to_host=transfer.to_host
                )
                self._move(
                    self._states,
                    transfer.states,
                    transfer.host_states,
                    self._host_state_bytes,
                    to_host=transfer.to_host,
                )
            except (RuntimeError, MemoryError):  # such as no room to stage it; what was queued is still awaited
                logger.exception("a host transfer failed, and its tokens will be recomputed")
                fully_queued = False
        self._under_way[transfer.id] = self._stream.mark(), fully_queued

    def _move(self, arrays: list[Tensor], units: list[int], copy: HostCopy, unit_bytes: int, *, to_host: bool) -> None:
        """Packs the units on the device, so that each run of host bytes takes one copy, and queues those copies.

        A unit takes `unit_bytes` on the host, as in the stage where it is largest.
        """
        if not (arrays and units):
            return
        rest = copy[self._owner]
        for piece in _pieces(len(units), unit_bytes):
            index = upload(units[piece], torch.int64, self._parallel_state.device)
            runs, rest = cut(rest, len(index) * unit_bytes)
            (_store if to_host else _restore)(arrays, index, [self.host[at : at + size] for at, size in runs])

    def _gather(self, pages: list[int]) -> None:
        """Gathers the shares of restored pages.

        It runs on the main stream and in the plan's order, since collectives on two streams can deadlock NCCL.
        """
        group = self._parallel_state.kv_replica_group
        everyones = [self._shares(rank) for rank in range(group.size)]
        for piece in _pieces(len(pages), sum(array[0].numel() for array in self._pages)):
            index = upload(pages[piece], torch.int64, self._parallel_state.device)
            for which, own in enumerate(self._own_shares):
                for shares, rows in zip(everyones, group.all_gather(own.index_select(0, index)), strict=True):
                    shares[which].index_copy_(0, index, rows)

    def _shares(self, kv_replica_rank: int) -> list[Tensor]:
        """Returns one rank's bytes of every page. Where they do not divide, the last shares overlap."""
        shares = []
        for array in self._pages:
            size = -(-array.shape[2] // self._num_kv_replicas)
            shares.append(array.narrow(2, min(kv_replica_rank * size, array.shape[2] - size), size))
        return shares


def _store(arrays: list[Tensor], index: Tensor, runs: list[Tensor]) -> None:
    fields = [array.index_select(0, index).flatten(1) for array in arrays]
    padding = sum(map(len, runs)) // len(index) - sum(each.shape[1] for each in fields)
    packed = torch.cat([*fields, fields[0].new_empty(len(index), padding)], dim=1)
    for run, part in zip(runs, packed.view(-1).split([len(run) for run in runs]), strict=True):
        run.copy_(part, non_blocking=True)


def _restore(arrays: list[Tensor], index: Tensor, runs: list[Tensor]) -> None:
    sizes = [array[0].numel() for array in arrays]
    packed = arrays[0].new_empty(len(index), sum(map(len, runs)) // len(index))
    for run, part in zip(runs, packed.view(-1).split([len(run) for run in runs]), strict=True):
        part.copy_(run, non_blocking=True)
    for array, rows in zip(arrays, packed[:, : sum(sizes)].split(sizes, dim=1), strict=True):
        array.index_copy_(0, index, rows.unflatten(1, array.shape[1:]))


def _pieces(units: int, unit_bytes: int) -> Iterator[slice]:
    step = max(1, TRANSFER_PIECE_BYTES // max(unit_bytes, 1))
    return (slice(first, first + step) for first in range(0, units, step))


def _pin(buffer: Tensor, owner: object) -> None:
    """Pins `buffer` in place, since torch's pinned allocator would round the size up to a power of two."""
    runtime = torch.cuda.cudart()
    if error := int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
        raise LaunchError(
            f"cannot pin {buffer.nbytes:,} bytes of host memory (CUDA error {error}); "
            "lower kv_cache_config.host_cache_size"
        )
    # Freed while pinned, its addresses would still lead CUDA to the old pages, and could not be pinned again.
    weakref.finalize(owner, lambda: runtime.cudaHostUnregister(buffer.data_ptr())).atexit = False
