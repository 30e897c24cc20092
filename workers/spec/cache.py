"""What each layer caches, and the groups of layers that share a pool."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from kimi_launch.workers.spec.config import MlaConfig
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


def _rows_spec(settings: EngineSettings, mla: MlaConfig, role: CacheRole) -> CacheSpec:
    rows = CacheArray((settings.page_size, mla.row_width), "float8_e4m3fn" if settings.fp8_cache else settings.dtype)
    return CacheSpec(kind="mla_attention", role=role, block_size=settings.page_size, arrays=(rows,))


def _state_spec(settings: EngineSettings) -> CacheSpec:
    kda = settings.model.kda
    heads = settings.layout.own_heads(kda.heads)
    window = CacheArray((kda.conv_taps - 1, 3 * heads * kda.head_dim), settings.dtype)
    state = CacheArray((heads, kda.head_dim, kda.head_dim), "float32")
    return CacheSpec(kind="mamba", role="target", block_size=settings.page_size, arrays=(window, state))


def layer_cache_specs(settings: EngineSettings) -> list[CacheSpec]:
    """The target's layers, then the drafter's."""
    by_kind = {"mla": _rows_spec(settings, settings.model.mla, "target"), "kda": _state_spec(settings)}
    specs = [by_kind[kind] for kind in settings.model.layers]
    if settings.drafter:
        specs += [_rows_spec(settings, settings.drafter.mla, "draft")] * settings.drafter.layers
    return specs


def cache_groups(settings: EngineSettings) -> list[CacheGroup]:
    """Attention first. A model cut short by `max_layers` may lack a kind."""
    members: dict[CacheSpec, list[int]] = {}
    for index, spec in enumerate(layer_cache_specs(settings)):
        members.setdefault(spec, []).append(index)
    groups = [CacheGroup(**vars(spec), layers=tuple(layers)) for spec, layers in members.items()]
    return sorted(groups, key=lambda group: group.kind != "mla_attention")


@lru_cache(maxsize=16)
def unit_bytes(settings: EngineSettings, kind: CacheKind) -> int:
    """A page's or a slot's bytes on one rank, over all layers."""
    return sum(group.unit_bytes for group in cache_groups(settings) if group.kind == kind)
