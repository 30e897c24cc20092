"""What each layer caches, and the groups of layers that share a pool."""

import math
from dataclasses import dataclass
from typing import Literal

from kimi_launch.workers.spec.config import LayerKind
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.tensors import DTYPE_BYTES, Dtype

CacheKind = Literal["mla_attention", "mamba"]  # vLLM's names, which KV-aware routers know
CacheRole = Literal["target", "draft"]

# Page 0 and slot 0 of each pool belong to no request: padding rows read and write them.
RESERVED = 0


@dataclass(frozen=True)
class CacheArray:
    shape: tuple[int, ...]
    dtype: Dtype


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """One layer's cache on one rank. Its unit is a page of MLA rows, or a slot of KDA state."""

    kind: CacheKind
    role: CacheRole
    block_size: int  # tokens
    arrays: tuple[CacheArray, ...]  # of one unit


@dataclass(frozen=True, kw_only=True)
class CacheGroup(CacheSpec):
    """Layers with the same spec. A unit's number is valid in all of them."""

    layers: tuple[int, ...]

    @property
    def unit_bytes(self) -> int:
        return len(self.layers) * sum(math.prod(array.shape) * DTYPE_BYTES[array.dtype] for array in self.arrays)


def layer_cache_spec(settings: EngineSettings, kind: LayerKind) -> CacheSpec:
    page = settings.page_size
    if kind == "mla":
        rows = CacheArray((page, settings.model.mla.row_width), settings.dtype)
        return CacheSpec(kind="mla_attention", role="target", block_size=page, arrays=(rows,))
    kda = settings.model.kda
    heads = kda.heads // settings.layout.replica_ranks
    window = CacheArray((kda.conv_taps - 1, 3 * heads * kda.head_dim), settings.dtype)
    state = CacheArray((heads, kda.head_dim, kda.head_dim), "float32")
    return CacheSpec(kind="mamba", role="target", block_size=page, arrays=(window, state))


def cache_groups(settings: EngineSettings) -> list[CacheGroup]:
    """Attention first. A model cut short by `max_layers` may lack a kind."""
    members: dict[CacheSpec, list[int]] = {}
    for index, kind in enumerate(settings.model.layers):
        members.setdefault(layer_cache_spec(settings, kind), []).append(index)
    groups = [CacheGroup(**vars(spec), layers=tuple(layers)) for spec, layers in members.items()]
    return sorted(groups, key=lambda group: group.kind != "mla_attention")


def unit_bytes(settings: EngineSettings, kind: CacheKind) -> int:
    """A page's or a slot's bytes on one rank, over all layers."""
    return sum(group.unit_bytes for group in cache_groups(settings) if group.kind == kind)
