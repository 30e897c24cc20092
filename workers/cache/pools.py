"""The device memory behind the cache groups."""

import torch
from torch import Tensor

from kimi_launch.workers.model.weights import torch_dtype
from kimi_launch.workers.spec.cache import RESERVED, CacheGroup, cache_groups
from kimi_launch.workers.spec.settings import EngineSettings


class Pools:
    """`pages` of MLA rows and a slot of KDA state for each running request, besides the reserved ones."""

    def __init__(self, settings: EngineSettings, pages: int, device: torch.device) -> None:
        self.pages = pages
        self.arrays: dict[int, tuple[Tensor, ...]] = {}  # by layer
        self.nbytes = 0
        for group in cache_groups(settings):
            units = pages if group.kind == "mla_attention" else settings.max_batch_size
            arrays = _allocate(group, 1 + units, device)
            self.arrays |= {layer: tuple(array[i] for array in arrays) for i, layer in enumerate(group.layers)}
            self.nbytes += sum(array.nbytes for array in arrays)


def _allocate(group: CacheGroup, units: int, device: torch.device) -> list[Tensor]:
    """Left uninitialised, since no kernel trusts what a unit held before; only padding reads unwritten state."""
    arrays = [
        torch.empty(len(group.layers), units, *array.shape, dtype=torch_dtype(array.dtype), device=device)
        for array in group.arrays
    ]
    for array in arrays:
        array[:, RESERVED] = 0
    return arrays
