"""This module cuts a load into reads, each from the prefill rank that holds those bytes in its own layout.

The two sides may differ in stages, replicas, heads a rank and DCP. A read names rows: an array is taken as a matrix of
bytes, whose row is one layer's page, or some heads of one layer's state.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kimi_launch.workers.spec.memory.kv_cache import CacheArray, CacheGroup, stage_cache_groups
from kimi_launch.workers.spec.memory.sizing import PoolSizes, num_units
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import KVLoad


class Read(NamedTuple):
    """A read copies rows of one prefill rank's array to rows of one of this rank's."""

    source_rank: int
    source_array: int  # as in `KVCacheTensors.flat_views`
    source_rows: np.ndarray
    array: int
    rows: np.ndarray
    row_bytes: int


class _Layers(NamedTuple):
    """These are some layers of one array on one side."""

    array: int
    first_units: np.ndarray  # of each layer, counted over the whole array


class _Overlap(NamedTuple):
    """An overlap is the layers of one of this rank's arrays that one of the source's stages holds."""

    spec: CacheArray
    is_paged: bool
    stage: int
    theirs: _Layers
    ours: _Layers


class Resharder:
    """A resharder plans one decode rank's reads from one prefill instance."""

    def __init__(
        self, settings: EngineSettings, sizes: PoolSizes, rank: int, source: EngineSettings, source_sizes: PoolSizes
    ) -> None:
        self._ours, self._theirs, self._rank = settings.parallel_config, source.parallel_config, rank
        self._num_heads = settings.model.kda.num_heads
        self._overlaps: list[_Overlap] = []
        for array, group, place in _arrays(settings):
            for stage in source.for_each_stage():
                for their_array, their_group, their_place in _arrays(stage):
                    layers = [layer for layer in group.layers if layer in their_group.layers]
                    if layers and their_place == place and group.arrays[place].nbytes:
                        theirs = _Layers(their_array, _first_units(source, source_sizes, their_group, layers))
                        ours = _Layers(array, _first_units(settings, sizes, group, layers))
                        is_paged = group.kind == "mla_attention"
                        self._overlaps.append(_Overlap(group.arrays[place], is_paged, stage.pp_rank, theirs, ours))

    def reads(self, load: KVLoad) -> Iterator[Read]:
        for overlap in self._overlaps:
            first_rank = overlap.stage * self._theirs.tp_size + load.source.dp_rank * self._theirs.attn_tp_size
            if overlap.is_paged:
                yield from self._page_reads(load, overlap, first_rank)
            elif load.remote_slot is not None:
                yield from self._state_reads(load.remote_slot, load.slot, overlap, first_rank)

    def _page_reads(self, load: KVLoad, overlap: _Overlap, first_rank: int) -> Iterator[Read]:
        """Where several ranks hold a page, the readers are spread over them."""
        pages, owners = np.divmod(np.array(load.pages, np.int64), self._ours.dcp_size)
        remote_pages, remote_owners = np.divmod(np.array(load.remote_pages, np.int64), self._theirs.dcp_size)
        is_own = owners == self._rank % self._ours.dcp_size
        first_rank += self._rank % self._theirs.num_kv_replicas * self._theirs.dcp_size
        for owner in np.unique(remote_owners[is_own]).tolist():
            chosen = is_own & (remote_owners == owner)
            source_rows = np.add.outer(overlap.theirs.first_units, remote_pages[chosen]).ravel()
            rows = np.add.outer(overlap.ours.first_units, pages[chosen]).ravel()
            yield Read(
                first_rank + owner, overlap.theirs.array, source_rows, overlap.ours.array, rows, overlap.spec.nbytes
            )

    def _state_reads(self, remote_slot: int, slot: int, overlap: _Overlap, first_rank: int) -> Iterator[Read]:
        """A row has as many heads as never straddle a rank of either side."""
        heads, their_heads = self._ours.own_heads(self._num_heads), self._theirs.own_heads(self._num_heads)
        row_heads, sections = math.gcd(heads, their_heads), overlap.spec.head_sections
        width, their_width = heads // row_heads, their_heads // row_heads  # in rows, of one section
        own = np.arange(width)
        holders, places = np.divmod(self._ours.coordinates(self._rank).attn_tp_rank * width + own, their_width)

        def rows(layers: _Layers, unit: int, section_rows: int, columns: np.ndarray) -> np.ndarray:
            all_sections = np.add.outer((layers.first_units + unit) * sections, np.arange(sections))
            return np.ravel(np.add.outer(all_sections * section_rows, columns))

        for holder in np.unique(holders).tolist():
            yield Read(
                first_rank + holder,
                overlap.theirs.array,
                rows(overlap.theirs, remote_slot, their_width, places[holders == holder]),
                overlap.ours.array,
                rows(overlap.ours, slot, width, own[holders == holder]),
                overlap.spec.nbytes // (sections * width),
            )


def _arrays(settings: EngineSettings) -> Iterator[tuple[int, CacheGroup, int]]:
    """Yields each array of a stage: its number, its group, and its place in that."""
    places = ((group, place) for group in stage_cache_groups(settings) for place in range(len(group.arrays)))
    return ((number, group, place) for number, (group, place) in enumerate(places))


def _first_units(settings: EngineSettings, sizes: PoolSizes, group: CacheGroup, layers: list[int]) -> np.ndarray:
    return np.array([group.layers.index(layer) for layer in layers], np.int64) * num_units(settings, sizes, group.kind)
