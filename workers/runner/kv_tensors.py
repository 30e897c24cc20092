"""This module allocates the device memory of the KV cache."""

import torch
from torch import Tensor

from kimi_launch.workers.model.weights import torch_dtype
from kimi_launch.workers.spec.memory.kv_cache import RESERVED, CacheGroup, CacheKind, stage_cache_groups
from kimi_launch.workers.spec.memory.sizing import PoolSizes, num_units
from kimi_launch.workers.spec.settings import EngineSettings


class KVCacheTensors:
    """These tensors hold a rank's KV cache: pages of MLA rows, and slots of KDA state.

    The slots are the reserved one, then the running requests', and then the state snapshots'.
    """

    def __init__(self, settings: EngineSettings, sizes: PoolSizes, device: torch.device) -> None:
        self.sizes = sizes
        self.arrays: dict[int, tuple[Tensor, ...]] = {}  # by layer
        self._whole: list[tuple[CacheKind, Tensor]] = []  # each [layers, units, ...]
        self.states: list[Tensor] = []  # all layers' windows, and all layers' states
        self.all_records: list[Tensor] = []  # for rolling those forward after a verification
        self.records: dict[int, tuple[Tensor, ...]] = {}  # by layer
        for group in stage_cache_groups(settings):
            arrays = _allocate(group, num_units(settings, sizes, group.kind), device)
            self.arrays |= _by_layer(group, arrays)
            self._whole += [(group.kind, array) for array in arrays]
            if group.kind == "mamba" and settings.max_draft_len:
                self.states, self.all_records = arrays, _allocate_records(settings, *arrays)
                self.records = _by_layer(group, self.all_records)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for _, array in self._whole)

    def flat_views(self) -> list[Tensor]:
        """Returns the bytes of each array of each of the stage's cache groups, in their order."""
        return [array.view(-1).view(torch.uint8) for _, array in self._whole]

    def byte_views(self, kind: CacheKind) -> list[Tensor]:
        """Returns the pools of one kind, viewed as uint8 [units, layers, bytes]."""
        return [array.flatten(2).view(torch.uint8).transpose(0, 1) for each, array in self._whole if each == kind]


def _by_layer(group: CacheGroup, arrays: list[Tensor]) -> dict[int, tuple[Tensor, ...]]:
    return {layer: tuple(array[index] for array in arrays) for index, layer in enumerate(group.layers)}


def _allocate_records(settings: EngineSettings, window: Tensor, state: Tensor) -> list[Tensor]:
    tokens = len(state), 1 + settings.max_batch_size, 1 + settings.max_draft_len
    return [window.new_empty(*tokens, window.shape[3]), state.new_empty(*tokens, 3, *state.shape[2:4])]


def _allocate(group: CacheGroup, units: int, device: torch.device) -> list[Tensor]:
    """Leaves the tensors uninitialised: no kernel trusts what a unit held, and only padding reads unwritten state."""
    arrays = [
        torch.empty(len(group.layers), units, *array.shape, dtype=torch_dtype(array.dtype), device=device)
        for array in group.arrays
    ]
    for array in arrays:
        array[:, RESERVED] = 0
    return arrays
