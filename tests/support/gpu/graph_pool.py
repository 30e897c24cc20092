"""The memory that graphs share, handed out as torch's allocator does it: the smallest gap that fits, in 512 bytes."""

import weakref

import torch

_ROUNDING, _CAPACITY = 512, 2**28  # the system commits only the pages that are used


class GraphPool:
    def __init__(self):
        self._memory = torch.empty(_CAPACITY, dtype=torch.uint8).untyped_storage()
        self._taken = {}  # sizes by offset

    def adopt(self, storage):
        """A copy of `storage` in the pool. Its place is free again once no tensor has it."""
        size = storage.nbytes() + -storage.nbytes() % _ROUNDING
        start = self._place(size)
        self._taken[start] = size
        owner = self._memory[start : start + storage.nbytes()]
        owner.copy_(storage)
        weakref.finalize(owner, self._taken.pop, start)
        return owner

    def address_of(self, tensor):
        """A tensor at the same place that, like a pointer in a graph, does not keep the place from being reused."""
        storage = tensor.untyped_storage()
        start = storage.data_ptr() - self._memory.data_ptr()
        return moved(tensor, self._memory[start : start + storage.nbytes()]) if start in self._taken else tensor

    def _place(self, size):
        gaps, end = [], 0
        for start, taken in [*sorted(self._taken.copy().items()), (_CAPACITY, 0)]:
            if start - end >= size:
                gaps.append((start - end, end))
            end = start + taken
        assert gaps, "the graphs' pool is full"
        return min(gaps)[1]


def moved(tensor, storage):
    """The same view of another storage."""
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
