"""Records Triton launches instead of running them, so that wrappers can run on `meta` tensors."""

from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    args: tuple
    kwargs: dict

    @property
    def name(self):
        return self.kernel.fn.__name__


@contextmanager
def recorded_launches(keep=True):
    """Yields the list that receives a `Launch` for each `kernel[grid](...)`, compiled or interpreted.

    Without `keep`, launches are dropped, so that they do not keep their tensors alive.
    """
    from triton.runtime.jit import KernelInterface  # late: the first import fixes whether Triton interprets

    launches = []

    def recorder(kernel, grid):
        return lambda *args, **kwargs: launches.append(Launch(kernel, grid, args, kwargs)) if keep else None

    with patch.object(KernelInterface, "__getitem__", recorder):
        yield launches
