"""This module shares a GPU's memory between processes, through the driver's virtual memory management.

Such an allocation lives for as long as any process maps it or holds its descriptor. With `cudaIpcGetMemHandle` it
would die with the process that made it, and a holder would need a CUDA context of its own.
"""

import ctypes
import weakref
from ctypes import Structure, byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

_PINNED = _ON_DEVICE = _AS_DESCRIPTOR = _RECOMMENDED = 1
_READ_WRITE = 3


class _Location(Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _Properties(Structure):
    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location", _Location),
        ("windows_metadata", c_void_p),
        ("flags", c_uint64),
    )


class _Access(Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


def create(nbytes: int, device: torch.device) -> int:
    """Allocates on the device, and returns a descriptor of that memory. Raises `OSError`."""
    handle, descriptor = c_uint64(), c_int()
    _call("cuMemCreate", byref(handle), _rounded(nbytes, device), byref(_properties(device)), c_uint64(0))
    try:
        _call("cuMemExportToShareableHandle", byref(descriptor), handle, _AS_DESCRIPTOR, c_uint64(0))
    finally:
        _call("cuMemRelease", handle)
    return descriptor.value


class CudaMapping:
    """This maps the memory of a descriptor, until it and all its tensors are gone. Making it raises `OSError`."""

    def __init__(self, descriptor: int, nbytes: int, device: torch.device) -> None:
        self._device = device
        handle, pointer, size = c_uint64(), c_uint64(), _rounded(nbytes, device)
        _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), _AS_DESCRIPTOR)
        try:
            _call("cuMemAddressReserve", byref(pointer), size, c_size_t(0), c_uint64(0), c_uint64(0))
            _call("cuMemMap", pointer, size, c_size_t(0), handle, c_uint64(0))
        finally:
            _call("cuMemRelease", handle)
        weakref.finalize(self, _unmap, pointer, size, device).atexit = False
        access = _Access(_Location(_ON_DEVICE, device.index), _READ_WRITE)
        _call("cuMemSetAccess", pointer, size, byref(access), c_size_t(1))
        self._pointer = pointer.value
        self._require_no_copy()

    def bytes_at(self, offset: int, nbytes: int) -> Tensor:
        return torch.as_tensor(_Run(self, self._pointer + offset, nbytes), device=self._device)

    def _require_no_copy(self) -> None:
        """Weights that were loaded into a copy would work, and leave the next rank with memory that is not filled."""
        try:
            fault = None if self.bytes_at(0, 1).data_ptr() == self._pointer else "it makes a copy"
        except (RuntimeError, TypeError, ValueError) as error:
            fault = str(error)
        if fault:
            raise OSError(f"torch cannot use the mapped memory: {fault}")


class _Run:
    """Torch makes a tensor of this with no copy, and keeps it, and so its mapping, for as long as the tensor."""

    def __init__(self, mapping: CudaMapping, pointer: int, nbytes: int) -> None:
        self._mapping = mapping
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (pointer, False), "version": 2}


def _unmap(pointer: c_uint64, size: c_size_t, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    _call("cuMemUnmap", pointer, size)
    _call("cuMemAddressFree", pointer, size)


def _properties(device: torch.device) -> _Properties:
    return _Properties(_PINNED, _AS_DESCRIPTOR, _Location(_ON_DEVICE, device.index))


def _rounded(nbytes: int, device: torch.device) -> c_size_t:
    torch.cuda.synchronize(device)  # This makes the device's context, and this thread's current one.
    granule = c_size_t()
    _call("cuMemGetAllocationGranularity", byref(granule), byref(_properties(device)), _RECOMMENDED)
    return c_size_t(-(-nbytes // granule.value) * granule.value)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorName(status, byref(text))
        raise OSError(f"{name} failed with {(text.value or b'an unknown error').decode()}")
