"""NIXL reads a prefill rank's registered memory over UCX: by RDMA or NVLink where it can, and else by TCP."""

import secrets
import time
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kimi_launch.workers.kv_connector.addresses import NixlAddress

_POLL_S = 1e-4
_MAX_BUFFERS = 2  # as `kv_connector_bytes` allows
_PROGRESS_DELAY_US = 100_000  # The progress thread sleeps so long, unless UCX wakes it.


class NixlServer:
    """The server registers a prefill rank's arrays. NIXL's own thread then answers any read that needs an answer."""

    def __init__(self, arrays: list[Tensor]) -> None:
        self._agent, self._arrays = _new_agent(), arrays
        self._agent.register_memory([array for array in arrays if array.numel()])
        pointers = tuple(array.data_ptr() for array in arrays)
        self.address = NixlAddress(self._agent.get_agent_metadata(), pointers, arrays[0].device.index)


class NixlReader:
    """A decode rank has one reader, whose connections share its agent and its buffer."""

    def __init__(self, device: torch.device, piece_bytes: int) -> None:
        self.agent = _new_agent()
        self._device, self._piece_bytes = device, piece_bytes
        self._buffer: Tensor | None = None
        self._late: dict[str, tuple[Any, Tensor]] = {}  # by remote agent: a read that was given up, and its buffer

    def connect(self, address: NixlAddress) -> "NixlConnection":
        return NixlConnection(self, self.agent.add_remote_agent(address.metadata).decode(), address)

    def read(self, remote: str, remote_runs: Any, lengths: np.ndarray, deadline: float) -> Tensor:
        """Returns those runs of the remote agent's memory, end to end."""
        self._collect_late_reads()
        if remote in self._late:
            raise TimeoutError("an earlier read from that rank has still not ended")
        if len(self._late) >= _MAX_BUFFERS:
            raise TimeoutError("reads that have still not ended hold all the buffers")
        if self._buffer is None:
            self._buffer = torch.empty(self._piece_bytes, dtype=torch.uint8, device=self._device)
            self.agent.register_memory(self._buffer)
        starts = self._buffer.data_ptr() + lengths.cumsum() - lengths
        runs = describe_runs(self.agent, starts, lengths, self._device.index)
        handle = self.agent.initialize_xfer("READ", runs, remote_runs, remote)
        try:
            state = self.agent.transfer(handle)
            while state == "PROC":
                if time.monotonic() > deadline:
                    raise TimeoutError("the read did not end in time")
                time.sleep(_POLL_S)
                state = self.agent.check_xfer_state(handle)
            if state != "DONE":
                raise ConnectionError("NIXL could not read from that rank")
        except Exception:  # Parts of it may still arrive.
            self._late[remote], self._buffer = (handle, self._buffer), None
            raise
        handle.release()
        return self._buffer[: int(lengths.sum())]

    def _collect_late_reads(self) -> None:
        for remote, (handle, buffer) in list(self._late.items()):
            with suppress(Exception):  # NIXL raises for a read that has failed.
                if self.agent.check_xfer_state(handle) == "PROC":
                    continue
            with suppress(Exception):
                handle.release()
            self.agent.deregister_memory(self.agent.get_reg_descs(buffer))
            del self._late[remote]


class NixlConnection:
    """This is a `Connection` over NIXL."""

    def __init__(self, reader: NixlReader, remote: str, address: NixlAddress) -> None:
        self._reader, self._remote, self._address = reader, remote, address

    def read(self, array: int, rows: np.ndarray, row_bytes: int, deadline: float) -> Tensor:
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)  # Consecutive rows make one run.
        lengths = np.diff(firsts, append=len(rows)) * row_bytes
        starts = self._address.pointers[array] + rows[firsts] * row_bytes
        runs = describe_runs(self._reader.agent, starts, lengths, self._address.gpu)
        return self._reader.read(self._remote, runs, lengths, deadline).view(len(rows), row_bytes)

    def close(self) -> None:
        with suppress(Exception):  # NIXL forgets by itself an agent that has gone.
            self._reader.agent.remove_remote_agent(self._remote)


def describe_runs(agent: Any, starts: np.ndarray, lengths: np.ndarray, gpu: int | None) -> Any:
    table = np.stack([starts, lengths, np.full_like(starts, gpu or 0)], axis=1).astype(np.uint64)
    return agent.get_xfer_descs(table, "DRAM" if gpu is None else "VRAM")


def _new_agent() -> Any:
    """Raises `ImportError` without NIXL. No two agents ever have one name, so none is taken for an earlier one."""
    from nixl import _bindings, nixl_agent, nixl_agent_config

    name = f"kimi-launch-{secrets.token_hex(8)}"
    agent = nixl_agent(name, nixl_agent_config(backends=[]))
    # `nixl_agent_config` cannot set the delay, and with none the progress thread would keep a core busy for ever.
    config = _bindings.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _PROGRESS_DELAY_US
    agent.agent = _bindings.nixlAgent(name, config)
    agent.create_backend("UCX")
    return agent
