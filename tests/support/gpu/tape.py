"""A CUDA graph's behaviour on a CPU: launches are taped with their arguments, and replayed with none of the Python.

As on a GPU, whatever the host worked out while recording is baked in, and only the buffers' contents can change. What
a recording makes lies in a pool, and later recordings reuse whatever it has freed there.
"""

from contextlib import contextmanager
from functools import cache, partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.runner.cuda_graphs import capture_in_pieces
from tests.support.gpu.graph_pool import GraphPool, moved


class Tape(TorchDispatchMode):
    def __init__(self, pool=None):
        """Without a pool, the tape keeps each tensor to itself."""
        super().__init__()
        self._pool = pool
        self.launches = []  # (name, function, arguments, options, result)
        self._inside = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self._run(str(operator), operator, *args, **kwargs or {})

    def _run(self, name, function, /, *args, **kwargs):
        if self._inside:
            return function(*args, **kwargs)
        self._inside = True
        try:
            result = function(*args, **kwargs)
            assert not isinstance(result, bool | int | float), f"{name} reads the device"
            taped = args, kwargs, result
            if self._pool:
                result = self._into_pool(result, _addresses(tree_leaves((args, kwargs))))
                taped = tree_map_only(torch.Tensor, self._pool.address_of, (args, kwargs, result))
        finally:
            self._inside = False
        self.launches.append((name, function, *taped))
        return result

    def _into_pool(self, result, given):
        adopt = cache(self._pool.adopt)  # several results may share a storage

        def place(tensor):
            storage = tensor.untyped_storage()
            return tensor if storage.data_ptr() in given or not storage.nbytes() else moved(tensor, adopt(storage))

        return tree_map_only(torch.Tensor, place, result)

    @contextmanager
    def recording(self):
        from triton.runtime.jit import KernelInterface  # late: the first import fixes whether Triton interprets

        launcher, enter = KernelInterface.__getitem__, Group._enter

        def taped_launcher(kernel, grid):
            return partial(self._run, f"{kernel.fn.__name__}{grid}", launcher(kernel, grid))

        def taped_collective(group, collective, *args, **kwargs):
            self._run(collective.__name__, partial(enter, group, collective), *args, **kwargs)

        with (
            patch.object(KernelInterface, "__getitem__", taped_launcher),
            patch.object(Group, "_enter", taped_collective),
            self,
        ):
            yield self

    def replay(self):
        for name, function, args, kwargs, recorded in self.launches:
            if name.startswith(("aten.empty", "aten.new_empty")):  # it holds whatever was last written at its place
                continue
            for old, new in zip(tree_leaves(recorded), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def transcript(self):
        """Each launch, with its tensors as places: an address, or a number for those that the tape itself made."""
        made = {}

        def place(value):
            if not isinstance(value, torch.Tensor):
                return value
            address = value.untyped_storage().data_ptr()
            return made.get(address, address), value.storage_offset(), value.shape, value.stride(), value.dtype

        lines = []
        for name, _, args, kwargs, result in self.launches:
            given = tree_leaves((args, kwargs))
            lines.append((name, [place(value) for value in given]))
            for address in _addresses(tree_leaves(result)) - _addresses(given):
                made[address] = f"made by {len(lines)}"
        return lines


def _addresses(values):
    return {value.untyped_storage().data_ptr() for value in values if isinstance(value, torch.Tensor)}


class TapeRecorder:
    """A `Capturer` whose graphs share one pool."""

    def __init__(self):
        self._pool = GraphPool()

    def __call__(self, work):
        work()  # as `CudaGraphCapturer` does
        return capture_in_pieces(work, self._record_piece)

    @contextmanager
    def _record_piece(self):
        with Tape(self._pool).recording() as tape:
            yield tape.replay


record_on_tape = TapeRecorder()
