"""This module copies small host lists to the device, without waiting for it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMPY_DTYPES = {torch.uint8: np.uint8, torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}
_TORCH_DTYPES = {numpy: dtype for dtype, numpy in _NUMPY_DTYPES.items()}
_ALIGNMENT = 16  # bytes; Triton compiles a kernel anew for a pointer that lacks it


def upload(values: Sequence[Any] | np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Queues the copy behind the device's work. `torch.tensor(values, device=...)` would wait for that work to end."""
    host = torch.from_numpy(np.array(values, dtype=_NUMPY_DTYPES[dtype]))  # numpy reads lists several times faster
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)


class Staged:
    """This object holds several arrays in one device buffer, which one copy fills. The tensors keep their addresses."""

    def __init__(self, arrays: Sequence[np.ndarray], device: torch.device) -> None:
        sizes = (array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)
        *self._offsets, total = accumulate(sizes, initial=0)
        self._buffer = torch.empty(total, dtype=torch.uint8, device=device)
        self.tensors = [
            self._buffer[at : at + array.nbytes].view(_TORCH_DTYPES[array.dtype.type]).view(array.shape)
            for at, array in zip(self._offsets, arrays, strict=True)
        ]
        self.fill(arrays)

    def fill(self, arrays: Sequence[np.ndarray]) -> None:
        """Copies in new arrays, which have the same shapes and dtypes as the first."""
        # A fresh host buffer each time, which torch reuses only once the copy has run.
        host = torch.empty(len(self._buffer), dtype=torch.uint8, pin_memory=self._buffer.is_cuda)
        packed = host.numpy()
        for at, array in zip(self._offsets, arrays, strict=True):
            packed[at : at + array.nbytes] = array.ravel().view(np.uint8)
        self._buffer.copy_(host, non_blocking=True)


def upload_together(arrays: Sequence[np.ndarray], device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(array) for array in arrays] if device.type == "cpu" else Staged(arrays, device).tensors
