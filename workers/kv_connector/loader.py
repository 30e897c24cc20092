"""A decode rank carries out its loads in a thread, one after another, beside its steps."""

import logging
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_launch.workers.kv_connector.addresses import KVServerInfo
from kimi_launch.workers.kv_connector.gloo_transport import GlooConnection
from kimi_launch.workers.kv_connector.nixl_transport import NixlReader
from kimi_launch.workers.kv_connector.resharding import Read, Resharder
from kimi_launch.workers.kv_connector.server import TRIAL_ARRAY, TRIAL_BYTES, require_no_nixl, trial_bytes
from kimi_launch.workers.kv_connector.transport import Connection
from kimi_launch.workers.spec.memory.sizing import PoolSizes, kv_piece_bytes
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.status import TrialTransfer
from kimi_launch.workers.step import KVLoad

logger = logging.getLogger(__name__)

# It includes connecting. Loads wait behind a trial on each transport, and both must end well within a step's timeout.
_TRIAL_TIMEOUT_S = 30.0


class _Source(NamedTuple):
    """This is one start of a prefill instance."""

    start: int
    resharder: Resharder
    connections: list[Connection]  # by rank


class KVLoader:
    """The loader reads this rank's share of each load from the prefill ranks, and puts it into the cache."""

    def __init__(self, settings: EngineSettings, sizes: PoolSizes, arrays: list[Tensor], rank: int) -> None:
        self._settings, self._sizes, self._arrays, self._rank = settings, sizes, arrays, rank
        self._device, self._piece_bytes = arrays[0].device, kv_piece_bytes(settings)
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._sources: dict[int, _Source] = {}  # by instance
        self._thread = ThreadPoolExecutor(1, "kv-loader")

    def connect(self, instance: int, start: int, servers: Sequence[KVServerInfo]) -> TrialTransfer:
        """Connects to all ranks of a prefill instance, in place of its earlier start. Any thread may call this."""
        return self._thread.submit(self._connect, instance, start, servers).result()

    def start(self, load: KVLoad) -> Future[bool]:
        """Returns whether it will have succeeded. It writes only after the work that is queued on the device now."""
        queued = torch.cuda.current_stream(self._device).record_event() if self._stream else None
        return self._thread.submit(self._load, load, queued, time.monotonic() + self._settings.kv_transfer_timeout_s)

    @cached_property
    def _nixl(self) -> NixlReader:
        return NixlReader(self._device, self._piece_bytes)

    def _on_own_stream(self) -> AbstractContextManager[object]:
        if self._stream is None:
            return nullcontext()
        torch.cuda.set_device(self._device)
        return torch.cuda.stream(self._stream)

    def _connect(self, instance: int, start: int, servers: Sequence[KVServerInfo]) -> TrialTransfer:
        for connection in earlier.connections if (earlier := self._sources.pop(instance, None)) else ():
            connection.close()
        with self._on_own_stream():
            connections, trial = self._over_nixl(servers) or self._over_gloo(servers)
        resharder = Resharder(self._settings, self._sizes, self._rank, servers[0].settings, servers[0].sizes)
        self._sources[instance] = _Source(start, resharder, connections)
        return trial

    def _over_nixl(self, servers: Sequence[KVServerInfo]) -> tuple[list[Connection], TrialTransfer] | None:
        addresses = [server.nixl for server in servers if server.nixl]
        if len(addresses) < len(servers):
            return None
        try:
            connections: list[Connection] = [self._nixl.connect(address) for address in addresses]
            return connections, TrialTransfer("NIXL", self._try(connections))
        except Exception as error:
            require_no_nixl(self._settings, error)
            return None

    def _over_gloo(self, servers: Sequence[KVServerInfo]) -> tuple[list[Connection], TrialTransfer]:
        connections: list[Connection] = [GlooConnection(each.gloo, self._device) for each in servers if each.gloo]
        return connections, TrialTransfer("torch.distributed", self._try(connections))

    def _try(self, connections: list[Connection]) -> float:
        """Reads known bytes from every rank, and returns the bytes a second of a whole piece from one of them."""
        expected, deadline = trial_bytes(self._device), time.monotonic() + _TRIAL_TIMEOUT_S
        for rank, connection in enumerate(connections):
            if not torch.equal(connection.read(TRIAL_ARRAY, np.zeros(1, np.int64), TRIAL_BYTES, deadline)[0], expected):
                raise ConnectionError(f"a trial read from prefill rank {rank} gave wrong bytes")
        rows, began = np.zeros(self._piece_bytes // TRIAL_BYTES, np.int64), time.perf_counter()
        values = connections[self._rank % len(connections)].read(TRIAL_ARRAY, rows, TRIAL_BYTES, deadline)
        return values.nbytes / (time.perf_counter() - began)

    def _load(self, load: KVLoad, queued: torch.cuda.Event | None, deadline: float) -> bool:
        try:
            source = self._sources.get(load.source.instance)
            if source is None or source.start != load.source.start:
                raise ConnectionError("it has restarted")
            with self._on_own_stream():
                if queued and self._stream:
                    self._stream.wait_event(queued)
                for read in source.resharder.reads(load):
                    self._copy(source.connections[read.source_rank], read, deadline)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            logger.warning("a load from instance %d failed, and will be recomputed: %s", load.source.instance, cause)
            return False
        return True

    def _copy(self, connection: Connection, read: Read, deadline: float) -> None:
        array, step = self._arrays[read.array].view(-1, read.row_bytes), self._piece_bytes // read.row_bytes
        for first in range(0, len(read.rows), step):
            if time.monotonic() > deadline:
                raise TimeoutError("it did not end within disaggregation.transfer_timeout_s")
            piece = slice(first, first + step)
            values = connection.read(read.source_array, read.source_rows[piece], read.row_bytes, deadline)
            array.index_copy_(0, torch.from_numpy(read.rows[piece]).to(self._device), values)
            if self._stream:  # The next read overwrites the values.
                self._stream.synchronize()
