"""The planned reads, against cutting one whole cache naively for each layout."""

from dataclasses import replace

import pytest
import torch

from kimi_launch.workers.kv_connector.resharding import Resharder
from kimi_launch.workers.messages import KVSource
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.spec.drafter_config import parse_drafter_config
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.model_config import parse_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.step import KVLoad
from tests.support.configs import odd_k3, with_indexer
from tests.support.drafters import drafter_config
from tests.support.workers.engines import settings_for

MODEL = parse_config(with_indexer(odd_k3("kmkkm"), heads=1, dim=7, top_k=9))
DRAFTING = {"drafter": parse_drafter_config(drafter_config(MODEL)), "max_draft_len": 2}
COMMON = settings_for(tokens_per_block=3, max_batch_size=2, fp8_cache=True)
LAYOUTS = [
    (ParallelConfig(1, 1), ()),
    (ParallelConfig(2, 2), ()),
    (ParallelConfig(3, 3, dcp_size=3), ()),
    (ParallelConfig(6, 6, dcp_size=2), ()),
    (ParallelConfig(2, 2, dp_size=2), ()),
    (ParallelConfig(6, 3, dp_size=2), ()),
    (ParallelConfig(1, 1, pp_size=3), (1, 1, 3)),
    (ParallelConfig(4, 2, dp_size=2, dcp_size=2, pp_size=2), (4, 1)),
]
THEIR_SIZES, OUR_SIZES = PoolSizes(14, 3), PoolSizes(12, 1)
THEIR_PAGES, OUR_PAGES, THEIR_SLOT, OUR_SLOT = [9, 4, 5, 14, 6, 11], [3, 12, 7, 8, 5, 10], 4, 2
UNTOUCHED = 0xEE


def settings_of(layout, partition, **changes):
    return replace(COMMON, model=MODEL, parallel_config=layout, pp_partition=partition, **changes)


def cache_of(settings, sizes, rank):
    cache = KVCacheTensors(settings.for_rank(rank), sizes, torch.device("cpu"))
    for array in cache.flat_views():
        array.fill_(UNTOUCHED)
    return cache


@pytest.fixture(scope="module")
def whole():
    """By layer, random bytes for each array of one rank that holds everything. Unit `i` is a request's page `i`."""
    cache, generator = cache_of(settings_of(*LAYOUTS[0], **DRAFTING), THEIR_SIZES, 0), torch.Generator().manual_seed(0)
    for array in cache.flat_views():
        array.random_(256, generator=generator)
    return {layer: [array.view(torch.uint8) for array in arrays] for layer, arrays in cache.arrays.items()}


def naive_cut(whole, settings, sizes, rank, pages, slot):
    """Returns that rank's arrays, with its share of the request in those units."""
    cache, layout = cache_of(settings, sizes, rank), settings.parallel_config
    shares, share = layout.attn_tp_size, rank % layout.attn_tp_size
    for layer, arrays in cache.arrays.items():
        arrays = [array.view(torch.uint8) for array in arrays]
        if MODEL.layer_types[layer : layer + 1] != ("kda",):
            own = [number for number, page in enumerate(pages) if page % layout.dcp_size == rank % layout.dcp_size]
            for ours, theirs in zip(arrays, whole[layer], strict=True):
                ours[[pages[number] // layout.dcp_size for number in own]] = theirs[own]
        elif slot is not None:
            window, state = (array[0] for array in whole[layer])
            arrays[0][slot] = torch.cat([part.chunk(shares, 1)[share] for part in window.chunk(3, 1)], 1)  # q, k and v
            arrays[1][slot] = state.chunk(shares)[share]
    return cache.flat_views()


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout[0].name)
@pytest.mark.parametrize(("is_last", "drafts"), [(True, True), (False, False)])
def test_each_rank_of_any_layout_gets_its_share_and_nothing_else(whole, layout, is_last, drafts):
    source = settings_of(*layout, **DRAFTING)
    theirs = source.parallel_config
    replica = theirs.dp_size - 1
    sources = {
        rank: naive_cut(whole, source, THEIR_SIZES, rank, THEIR_PAGES, THEIR_SLOT)
        for rank in range(theirs.world_size)
        if theirs.coordinates(rank).dp_rank == replica
    }
    load = KVLoad(0, KVSource(0, 0, replica), THEIR_PAGES, OUR_PAGES, THEIR_SLOT if is_last else None, OUR_SLOT)
    for ours in LAYOUTS:
        settings = settings_of(*ours, **DRAFTING if drafts else {})
        for rank in range(settings.parallel_config.world_size):
            arrays = cache_of(settings, OUR_SIZES, rank).flat_views()
            for read in Resharder(settings.for_rank(rank), OUR_SIZES, rank, source, THEIR_SIZES).reads(load):
                rows = sources[read.source_rank][read.source_array].view(-1, read.row_bytes)[read.source_rows]
                arrays[read.array].view(-1, read.row_bytes)[read.rows] = rows
            expected = naive_cut(whole, settings, OUR_SIZES, rank, OUR_PAGES, OUR_SLOT if is_last else None)
            assert torch.equal(torch.cat(arrays), torch.cat(expected)), f"rank {rank} of {ours[0].name}"
