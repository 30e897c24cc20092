"""A kernel's tensor arguments, and the record of one load, store or atomic."""

import sys
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import triton
from triton._C.libtriton import interpreter as native

_TRITON, _CHECKS = str(Path(triton.__file__).parent), str(Path(__file__).parent)


class KernelFault(pytest.fail.Exception):
    """It is no `Exception`, so code that falls back from a failing kernel cannot hide it."""


class Kind(Enum):
    LOAD = "load from"
    STORE = "store to"
    ATOMIC = "atomic on"


class Argument:
    """The bytes that belong to a tensor. Those in the gaps of a strided view do not."""

    def __init__(self, name, tensor):
        self.name, self.tensor = name, tensor
        self.start, self.storage = tensor.data_ptr(), tensor.untyped_storage().data_ptr()
        self.span = tensor.element_size() if tensor.numel() else 0
        self._periods = []  # outermost first: a stride, and how many of its bytes are used
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            stride *= tensor.element_size()
            if size == 1 or stride == 0 or self.span == 0:
                continue
            if stride < self.span:  # rows that overlap may fill each other's gaps
                self._periods = []
            elif stride > self.span or self._periods:
                self._periods.insert(0, (stride, self.span))
            self.span += (size - 1) * stride

    def outside(self, addresses, width):
        offsets = addresses - self.start
        outside = (offsets < 0) | (offsets > self.span - width)
        for stride, used in self._periods:
            offsets -= offsets // stride * stride  # NumPy divides by a scalar far faster than it takes a remainder
            outside |= offsets > used - width
        return outside

    def describe(self, address):
        offset = (address - self.start) // self.tensor.element_size()
        return f"element {offset} of `{self.name}` (shape {tuple(self.tensor.shape)}, strides {self.tensor.stride()})"


@dataclass(eq=False)
class Access:
    kind: Kind
    argument: Argument
    lines: tuple  # from `source_lines`
    program: tuple[int, int, int]
    barriers: int  # how many its program has passed
    acquired: dict  # for each program, its latest releasing atomic that this one has synchronized with
    mask: np.ndarray  # has the tile's shape
    addresses: np.ndarray  # int64, of the lanes that the mask lets through
    width: int  # bytes
    before: np.ndarray | None = None  # the bits that a write replaced
    stored: np.ndarray | None = None  # each lane's bits

    def read(self):
        """The bits that are at these addresses now."""
        bits = np.zeros(len(self.addresses), f"u{self.width}")
        return native.load(self.addresses.view(np.uint64), np.ones(len(bits), bool), bits, bits.dtype)

    def write(self, bits):
        native.store(self.addresses.view(np.uint64), bits, np.ones(len(bits), bool))

    def __str__(self):
        where = ", called from ".join(f"{file}:{line}" for file, line in self.lines)
        return f"the {self.kind.value} `{self.argument.name}` by program {self.program} at {where}"


def source_lines(kernel_code):
    """The file and line of the running statement, then those of its callers, up to the kernel."""
    lines, frame = [], sys._getframe()
    while True:
        if not frame.f_code.co_filename.startswith((_TRITON, _CHECKS)):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        if frame.f_code is kernel_code:
            return tuple(lines)
        frame = frame.f_back
