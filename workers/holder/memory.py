"""A rank gets memory that its holder can keep: a memfd on the host, or a shareable allocation on a GPU."""

import ctypes
import logging
import mmap
import os
import weakref

import torch
from torch import Tensor

from kimi_launch.kernels.common.cpu.memory import HUGE_PAGE_BYTES
from kimi_launch.workers.holder import cuda_memory
from kimi_launch.workers.holder.server import Held, HolderClient

logger = logging.getLogger(__name__)

_MAP_FIXED = 0x10


class SharedMemory:
    """This is memory that any process with its descriptor can map. It takes over the descriptor."""

    def __init__(self, descriptor: int, nbytes: int, device: torch.device) -> None:
        self.descriptor, self.nbytes = descriptor, nbytes
        weakref.finalize(self, os.close, descriptor)
        self._mapping = (
            cuda_memory.CudaMapping(descriptor, nbytes, device)
            if device.type == "cuda"
            else _map_aligned(descriptor, nbytes)
        )

    @classmethod
    def create(cls, name: str, nbytes: int, device: torch.device) -> "SharedMemory":
        if device.type == "cuda":
            return cls(cuda_memory.create(nbytes, device), nbytes, device)
        os.ftruncate(descriptor := os.memfd_create(f"kimi-launch-{name}"), nbytes)
        return cls(descriptor, nbytes, device)

    def bytes_at(self, offset: int, nbytes: int) -> Tensor:
        """Returns a tensor with a storage of its own, which keeps the mapping alive."""
        if isinstance(self._mapping, memoryview):
            return torch.frombuffer(self._mapping, dtype=torch.uint8, offset=offset, count=nbytes)
        return self._mapping.bytes_at(offset, nbytes)


class HeldMemory:
    """This is a rank's side of its holder. After any failure the rank does without it, and `fault` says why."""

    def __init__(self, client: HolderClient | None) -> None:
        self.fault: str | None = None
        self.contents: dict[str, Held] = {}  # as they were when the rank started
        self._client = client
        if client:
            try:
                self.contents = client.contents()
            except (OSError, EOFError) as error:
                self._give_up("reach its holder", error)

    def map(self, name: str, device: torch.device) -> SharedMemory | None:
        """Returns what the holder has by that name, or None."""
        if self._client and name in self.contents:
            try:
                return SharedMemory(self._client.open(name), self.contents[name].nbytes, device)
            except (OSError, EOFError) as error:
                self.drop(name)
                self._give_up(f"map its held {name}", error)
        return None

    def create(self, name: str, nbytes: int, device: torch.device) -> SharedMemory | None:
        """Returns new memory to `keep` once it is filled. What the holder has by that name is freed first."""
        self.drop(name)
        if self._client and nbytes:
            try:
                return SharedMemory.create(name, nbytes, device)
            except OSError as error:
                self._give_up(f"share its {name}", error)
        return None

    def keep(self, name: str, memory: SharedMemory, note: bytes = b"") -> None:
        if self._client:
            try:
                self._client.keep(name, Held(memory.nbytes, note), memory.descriptor)
            except (OSError, EOFError) as error:
                self._give_up(f"hand its {name} to its holder", error)

    def drop(self, name: str) -> None:
        if self.contents.pop(name, None) and self._client:
            try:
                self._client.drop(name)
            except (OSError, EOFError) as error:
                self._give_up("reach its holder", error)

    def _give_up(self, action: str, error: Exception) -> None:
        """Whatever else is held would only take room from the rank's own copy."""
        self.fault = self.fault or f"could not {action}: {str(error) or 'the connection was closed'}"
        logger.warning("this rank %s", self.fault)
        for name in list(self.contents):
            self.drop(name)
        self._client = None


def _map_aligned(descriptor: int, nbytes: int) -> memoryview:
    """Maps a file at the start of a huge page, since Linux gives shared memory huge pages nowhere else."""
    room = mmap.mmap(-1, nbytes + HUGE_PAGE_BYTES)  # It is never touched, and unmaps the file when it is freed.
    start = ctypes.addressof(ctypes.c_char.from_buffer(room))
    lead, libc = -start % HUGE_PAGE_BYTES, ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if (
        libc.mmap(ctypes.c_void_p(start + lead), ctypes.c_size_t(nbytes), access, flags, descriptor, ctypes.c_long())
        < 0
    ):
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return memoryview(room)[lead : lead + nbytes]
