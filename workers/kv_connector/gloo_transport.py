"""Without NIXL, each pair of ranks has a gloo process group, and a thread of the prefill rank answers the reads.

On GPUs the rows pass through host memory on both sides.
"""

import itertools
import logging
import threading
import time
from concurrent.futures import Future, wait
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from kimi_launch.workers.distributed.parallel_state import NO_DEADLINE, RENDEZVOUS_DEADLINE, open_rendezvous
from kimi_launch.workers.kv_connector.addresses import GlooAddress

logger = logging.getLogger(__name__)

_SERVER, _READER, _TAG = 0, 1, 0


class GlooServer:
    """The server starts a thread for each reader that announces itself in its store."""

    def __init__(self, arrays: list[Tensor], host: str) -> None:
        self._arrays = arrays
        self._store = open_rendezvous(host)
        self.address = GlooAddress(host, self._store.port)
        threading.Thread(target=self._accept, name="kv-accept", daemon=True).start()

    def _accept(self) -> None:
        store = _open_store(self.address, RENDEZVOUS_DEADLINE)
        for number in itertools.count(1):
            while not store.check([f"reader {number}"]):
                with suppress(dist.DistStoreError):  # No reader has come for that long.
                    store.wait([f"reader {number}"])
            threading.Thread(target=self._answer, args=(number,), name="kv-server", daemon=True).start()

    def _answer(self, number: int) -> None:
        device = self._arrays[0].device
        try:
            group = _pair(_open_store(self.address, RENDEZVOUS_DEADLINE), number, _SERVER, RENDEZVOUS_DEADLINE)
            with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else nullcontext():
                while True:
                    group.recv([header := torch.empty(3, dtype=torch.int64)], _READER, _TAG).wait(NO_DEADLINE)
                    array, num_rows, row_bytes = header.tolist()
                    group.recv([rows := torch.empty(num_rows, dtype=torch.int64)], _READER, _TAG).wait()
                    values = self._arrays[array].view(-1, row_bytes).index_select(0, rows.to(device))
                    group.send([values.cpu()], _READER, _TAG).wait()
        except RuntimeError as error:
            logger.info("reader %d of the KV cache has gone: %s", number, str(error).splitlines()[0])


class GlooConnection:
    """This is a `Connection` over gloo. A failure closes its process group, so the next read makes another."""

    def __init__(self, address: GlooAddress, device: torch.device) -> None:
        self._address, self._device = address, device
        self._group: Any = None
        self._joining: Future[Any] | None = None

    def read(self, array: int, rows: np.ndarray, row_bytes: int, deadline: float) -> Tensor:
        group, self._group = self._group or self._join(deadline), None
        for message in (torch.tensor([array, len(rows), row_bytes]), torch.from_numpy(rows)):
            group.send([message], _SERVER, _TAG).wait(_until(deadline))
        values = torch.empty(len(rows), row_bytes, dtype=torch.uint8)
        group.recv([values], _SERVER, _TAG).wait(_until(deadline))
        self._group = group
        return values.to(self._device)

    def close(self) -> None:
        self._group = self._joining = None

    def _join(self, deadline: float) -> Any:
        """A store's client ignores its timeout while the server is stopped, so a thread of its own waits for that."""
        if self._joining is None or (self._joining.done() and self._joining.exception()):
            self._joining = Future()
            threading.Thread(target=self._meet, args=(self._joining, deadline), name="kv-join", daemon=True).start()
        if not wait([self._joining], _until(deadline).total_seconds()).done:
            raise TimeoutError("that rank does not answer")
        joined, self._joining = self._joining, None
        return joined.result()

    def _meet(self, joining: Future[Any], deadline: float) -> None:
        timeout = _until(deadline)
        try:
            store = _open_store(self._address, timeout)
            number = store.add("readers", 1)
            store.set(f"reader {number}", "")
            joining.set_result(_pair(store, number, _READER, timeout))
        except Exception as error:
            joining.set_exception(error)


def _open_store(address: GlooAddress, timeout: timedelta) -> dist.TCPStore:
    return dist.TCPStore(address.host, address.port, timeout=timeout, wait_for_workers=False)


def _pair(store: dist.TCPStore, number: int, rank: int, timeout: timedelta) -> Any:
    return dist.ProcessGroupGloo(dist.PrefixStore(f"pair {number}", store), rank, 2, timeout)


def _until(deadline: float) -> timedelta:
    """A timeout of nothing would mean none."""
    return timedelta(seconds=max(deadline - time.monotonic(), 0.001))
