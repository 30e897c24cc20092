"""A rank's weights lie in memory that its holder keeps, so that the next rank in its place need not load them."""

import pickle
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.workers.holder.memory import HeldMemory, SharedMemory
from kimi_launch.workers.model.weights import Weights

_ALIGNMENT = 512  # as torch's allocator has on a GPU


class _Note(NamedTuple):
    """The layers may re-order their matrices for their kernels, in place. This says what that has left."""

    arrangement: object  # all that decides how they do so
    shapes: dict[str, tuple[int, ...]]


class HeldWeights:
    """This object finds a rank's weights with its holder, or places new ones where the holder can keep them."""

    def __init__(self, memory: HeldMemory, device: torch.device, arrangement: object) -> None:
        self._memory, self._device, self._arrangement = memory, device, arrangement
        self.all_mapped = True
        self._new: dict[str, tuple[SharedMemory, Weights]] = {}

    def place(self, name: str, plan: Weights) -> Weights:
        """Takes weights on `meta`, and returns them on the device. They need filling unless they are `arranged`."""
        held = self._memory.contents.get(name)
        note: _Note | None = pickle.loads(held.note) if held else None
        if note and note.arrangement == self._arrangement and (memory := self._memory.map(name, self._device)):
            tensors = {key: tensor.view(note.shapes[key]) for key, tensor in self._carve(plan, memory)}
            return replace(plan, device=self._device, tensors=tensors, arranged=True)
        self.all_mapped &= not plan.tensors
        memory = self._memory.create(name, sum(map(_room, plan.tensors.values())), self._device)
        weights = replace(plan, device=self._device, tensors=dict(self._carve(plan, memory)))
        if memory:
            self._new[name] = memory, weights
        return weights

    def hand_over(self) -> None:
        """Call this once the models are built, so that the holder never has weights that are half done."""
        if self._new and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        for name, (memory, weights) in self._new.items():
            shapes = {key: tuple(tensor.shape) for key, tensor in weights.tensors.items()}
            self._memory.keep(name, memory, pickle.dumps(_Note(self._arrangement, shapes)))

    def _carve(self, plan: Weights, memory: SharedMemory | None) -> Iterator[tuple[str, Tensor]]:
        offset = 0
        for key, like in plan.tensors.items():
            if memory and like.nbytes:
                yield key, memory.bytes_at(offset, like.nbytes).view(like.dtype).view(like.shape)
            else:
                yield key, torch.empty(like.shape, dtype=like.dtype, device=self._device)
            offset += _room(like)


def _room(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
