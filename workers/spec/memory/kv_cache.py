"""These specs say what each layer caches, and which groups of layers share a pool, like vLLM's `KVCacheSpec`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, Self

from kimi_launch.workers.spec.model_config import MlaConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES, Dtype

CacheKind = Literal["mla_attention", "sliding_window_mla", "mamba"]  # vLLM's names, which KV-aware routers know
CacheRole = Literal["target", "draft"]

# Page 0 and slot 0 of each pool belong to no request: padding rows read and write them.
RESERVED = 0


@dataclass(frozen=True)
class CacheArray:
    """A cache array gives the shape and dtype of one tensor of a page or a state slot."""

    shape: tuple[int, ...]
    dtype: Dtype
    # An array that is split by head lists the rank's heads so many times over. With 0, every holder has all of it.
    head_sections: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPE_BYTES[self.dtype]


@dataclass(frozen=True, kw_only=True)
class CacheSpec:
    """A cache spec describes one layer's cache on one rank. Its unit is a page of MLA rows, or a slot of KDA state."""

    kind: CacheKind
    role: CacheRole
    block_size: int  # tokens
    arrays: tuple[CacheArray, ...]  # of one unit
    window: int | None = None  # tokens that the layer attends to, however many are kept

    def promoted(self) -> Self:
        """Returns the spec as it is allocated: as full attention, since a page's number is valid in every MLA pool."""
        return replace(self, kind="mla_attention") if self.kind == "sliding_window_mla" else self


@dataclass(frozen=True, kw_only=True)
class CacheGroup(CacheSpec):
    """A cache group holds the layers that have the same spec. A unit's number is valid in all of them."""

    layers: tuple[int, ...]

    @property
    def unit_bytes(self) -> int:
        return len(self.layers) * sum(array.nbytes for array in self.arrays)


def _rows_spec(settings: EngineSettings, mla: MlaConfig, role: CacheRole) -> CacheSpec:
    rows = CacheArray(
        (settings.tokens_per_block, mla.row_width), "float8_e4m3fn" if settings.fp8_cache else settings.dtype
    )
    return CacheSpec(
        kind="sliding_window_mla" if mla.sliding_window else "mla_attention",
        role=role,
        block_size=settings.tokens_per_block,
        arrays=(rows,),
        window=mla.sliding_window,
    )


def _mla_spec(settings: EngineSettings) -> CacheSpec:
    """The indexer's keys are further arrays of the same page, and so go wherever it goes."""
    spec, dsa, tokens = (
        _rows_spec(settings, settings.model.mla, "target"),
        settings.model.dsa,
        settings.tokens_per_block,
    )
    if dsa is None:
        return spec
    keys = CacheArray((tokens, dsa.index_head_dim), spec.arrays[0].dtype)
    scales = (CacheArray((tokens, 1), "float32"),) if settings.fp8_cache else ()
    return replace(spec, arrays=(*spec.arrays, keys, *scales))


def mla_page_arrays(settings: EngineSettings) -> tuple[CacheArray, ...]:
    """Returns the arrays of a page in one of the target's MLA layers."""
    return _mla_spec(settings).arrays


def _state_spec(settings: EngineSettings) -> CacheSpec:
    kda = settings.model.kda
    heads = settings.parallel_config.own_heads(kda.num_heads)
    history = kda.short_conv_kernel_size - 1
    window = CacheArray((history, 3 * heads * kda.head_dim), settings.dtype, head_sections=3 * history)  # q, k and v
    state = CacheArray((heads, kda.head_dim, kda.head_dim), "float32", head_sections=1)
    return CacheSpec(kind="mamba", role="target", block_size=settings.tokens_per_block, arrays=(window, state))


def layer_cache_specs(settings: EngineSettings) -> list[CacheSpec]:
    """Returns the specs of the target's layers, and then the drafter's."""
    by_kind = {"mla": _mla_spec(settings), "kda": _state_spec(settings)}
    specs = [by_kind[kind] for kind in settings.model.layer_types]
    if settings.drafter:
        specs += [_rows_spec(settings, settings.drafter.mla, "draft")] * settings.drafter.num_hidden_layers
    return specs


def group_layers(specs: Iterable[CacheSpec]) -> list[CacheGroup]:
    """Groups the layers, with attention first. Only equal specs are merged, so a group has one role."""
    members: dict[CacheSpec, list[int]] = {}
    for index, spec in enumerate(specs):
        members.setdefault(spec.promoted(), []).append(index)
    groups = [CacheGroup(**vars(spec), layers=tuple(layers)) for spec, layers in members.items()]
    return sorted(groups, key=lambda group: group.kind != "mla_attention")


def cache_groups(settings: EngineSettings) -> list[CacheGroup]:
    """Returns the deployment's cache groups. A model cut short by `max_layers` may lack a kind."""
    return group_layers(layer_cache_specs(settings))


def stage_cache_groups(settings: EngineSettings) -> list[CacheGroup]:
    """Returns those groups with only the layers of the settings' stage. The drafter's belong to the last stage."""
    stage, groups = settings.stage, []
    for group in cache_groups(settings):
        own = [i for i in group.layers if i in stage.layers or (stage.is_last and i >= stage.layers.stop)]
        if own:
            groups.append(replace(group, layers=tuple(own)))
    return groups


def event_block_size(groups: Sequence[CacheGroup], settings: EngineSettings) -> int:
    """Returns the tokens that a hash stands for in KV events. A router that is told another size drops every event."""
    for group in groups:
        if group.kind == "mla_attention" and group.role == "target":
            return group.block_size
    reasons = []
    if any(group.kind == "mamba" for group in groups):
        reasons.append("is hybrid (it has a group of KDA state)")
    if settings.max_draft_len or any(group.role == "draft" for group in groups):
        reasons.append("drafts tokens")
    if reasons:
        raise ValueError(
            "no cache group is the target's attention, whose block size the events need; "
            f"the configured size cannot stand in for it, because the model {' and '.join(reasons)}"
        )
    return settings.tokens_per_block


@lru_cache(maxsize=64)
def unit_bytes(settings: EngineSettings, kind: CacheKind) -> int:
    """Returns a page's or a slot's bytes on one rank, over its stage's layers."""
    return sum(group.unit_bytes for group in stage_cache_groups(settings) if group.kind == kind)
