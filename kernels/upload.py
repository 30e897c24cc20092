"""Small host lists as device tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NUMPY_DTYPES = {torch.uint8: np.uint8, torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}


def upload(values: Sequence[Any] | np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Queued behind the device's work. `torch.tensor(values, device=...)` would wait for that work to end."""
    host = torch.from_numpy(np.array(values, dtype=_NUMPY_DTYPES[dtype]))  # numpy reads lists several times faster
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host.to(device)
