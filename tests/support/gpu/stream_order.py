"""What CUDA promises about order, kept as vector clocks, and the uses of memory that it leaves unordered.

A clock says how many operations of each stream are known to have ended. Each stream has one, an event is a copy of
one, and all the host's threads share one. Two accesses race if they overlap, one writes, and the first is on neither
the host's clock nor that of the second's stream.
"""

import ctypes
import sys
import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

_PLUMBING = (
    str(Path(torch.__file__).parent),
    *(str(Path(__file__).with_name(name)) for name in ("stream_order", "fake_cuda", "fake_streams")),
)
_ORIGIN = np.zeros(1, np.uint8)


class RaceError(AssertionError):
    pass


class Reach(Enum):
    WHOLE = "all of a tensor"
    ROW = "a row that an index from the host picks"
    SOME = "a part that values on the device pick, which a fake tensor lacks"


class Region(NamedTuple):
    """In bytes: from a storage's start on the device, and from address 0 on the host."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor, base=0):
        size = tensor.element_size()
        strides = (stride * size for stride in tensor.stride())
        return cls(base + tensor.storage_offset() * size, (*tensor.shape, size), (*strides, 1))

    def row(self, axis, index):
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        return Region(self.start + index * self.strides[axis], shape, self.strides)

    def overlaps(self, other):
        return np.shares_memory(self._array(), other._array())

    def _array(self):
        """It lies at no real memory, and is never read."""
        first = as_strided(_ORIGIN, (2,), (self.start,))[1:]
        return as_strided(first, self.shape, self.strides)


@dataclass(eq=False)
class Memory:
    """One allocation on the device, or all the host's memory."""

    storage: Any = None  # a weak reference
    home: Any = None  # the stream to which torch's allocator gives it back
    graph: Any = None  # in whose capture it was made
    recorded: set = field(default_factory=set)  # the streams given to `record_stream`
    history: dict = field(default_factory=lambda: defaultdict(dict))  # by stream: each access's last operation

    @property
    def freed(self):
        return self.storage is not None and self.storage() is None


class Access(NamedTuple):
    memory: Memory
    region: Region
    writes: bool
    reach: Reach = Reach.WHOLE

    def conflicts_with(self, earlier):
        """A kernel gets a whole pool while other rows of it are being copied, so it is trusted to keep off those."""
        if self.reach is Reach.SOME and earlier.reach is Reach.ROW:
            return False
        return (self.writes or earlier.writes) and self.region.overlaps(earlier.region)

    @property
    def verb(self):
        return "writes" if self.writes else "reads"


class Operation(NamedTuple):
    name: str
    stream: Any
    number: int

    def __str__(self):
        return f"{self.name} on {self.stream}"


class Order:
    """A stream is anything with a `clock`."""

    def __init__(self):
        self.lock = RLock()
        self.races = []  # kept, since the code under test may swallow an error
        self.host_clock = Counter()
        self._host_memory = Memory()
        self._memories = weakref.WeakKeyDictionary()  # by storage
        self._lent = defaultdict(set)  # by stream: its memory that other streams have used
        self._copies = []  # under way: each with its pinned tensor, and the bytes of that if it is the source

    def memory(self, tensor):
        return self._memories.setdefault(tensor.untyped_storage(), Memory())

    def access(self, tensor, writes, reach=Reach.WHOLE):
        if tensor.device.type == "cpu":
            return Access(self._host_memory, Region.of(tensor, tensor.untyped_storage().data_ptr()), writes)
        return Access(self.memory(tensor), Region.of(tensor), writes, reach)

    def allocate(self, name, stream, tensor, graph=None):
        """Torch hands out a stream's freed memory at once, whatever work on it is still queued."""
        storage = tensor.untyped_storage()
        memory = self._memories[storage] = Memory(weakref.ref(storage), stream, graph)
        if graph:
            return
        last_use = Operation(f"the work queued before its allocation by {name}", stream, stream.clock[stream])
        memory.history[stream][Access(memory, Region(0, (storage.nbytes(),), (1,)), True)] = last_use
        for freed in [each for each in self._lent[stream] if each.freed]:
            self._lent[stream].remove(freed)
            for _, user in self._unordered(freed, stream.clock):
                if user.stream not in freed.recorded:
                    self.fail(f"{name} on {stream} may be given freed memory that {user} still uses")

    def enqueue(self, name, stream, accesses):
        stream.clock[stream] += 1
        operation = Operation(name, stream, stream.clock[stream])
        for access in accesses:
            self._check(operation, stream.clock, access)
            access.memory.history[stream][access] = operation
            if access.memory.home not in (None, stream):
                self._lent[access.memory.home].add(access.memory)
        return operation

    def hold(self, operation, pinned, is_source):
        """Like torch, this keeps a copy's pinned memory from reuse until the copy has ended."""
        self._copies.append((operation, pinned, _bytes(pinned) if is_source else None))

    def use_on_host(self, name, tensor, writes):
        with self.lock:
            if self._copies:
                self._check(f"{located(name)} on the host", self.host_clock, self.access(tensor, writes))

    def is_known(self, clock):
        return clock <= self.host_clock

    def learn(self, clock):
        """The host has seen that much end. A write through numpy or a system call shows only now, by its effect."""
        with self.lock:
            self.host_clock |= clock
            copies, self._copies = self._copies, []
            for operation, pinned, contents in copies:
                if operation.number > self.host_clock[operation.stream]:
                    self._copies.append((operation, pinned, contents))
                elif contents is not None and contents != _bytes(pinned):
                    self.fail(f"the host has rewritten pinned memory that {operation} reads, and did not wait for it")

    def fail(self, message):
        self.races.append(RaceError(message))
        raise self.races[-1]

    def _check(self, operation, clock, access):
        for earlier, other in self._unordered(access.memory, clock):
            if access.conflicts_with(earlier):
                self.fail(f"{operation} {access.verb} what {other} {earlier.verb}, and does not wait for it")

    def _unordered(self, memory, clock):
        for stream, accesses in memory.history.items():
            if clock[stream] < stream.clock[stream]:
                for access, operation in list(accesses.items()):
                    if operation.number <= self.host_clock[stream]:
                        del accesses[access]
                    elif operation.number > clock[stream]:
                        yield access, operation


def located(name):
    """With the line that asked for it."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_PLUMBING):
        frame = frame.f_back
    return f"{name} ({frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno})"


def _bytes(tensor):
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
