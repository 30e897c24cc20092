"""134,219 tokens with five images, pushed off the device and sent again: the bookkeeping alone, at K3's geometry."""

from dataclasses import dataclass, replace

import pytest

from kimi_launch.workers.messages import Image, Request
from kimi_launch.workers.scheduler.scheduler import Scheduler
from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.memory.kv_cache import cache_groups
from kimi_launch.workers.spec.memory.sizing import PoolSizes, wanted_snapshots
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import ModelRunnerOutput
from tests.support.golden import K3_SHAPES

TOKENS = 134_219
DEVICE_TOKENS = 1_033_126
HOST_BYTES = 32 * 2**30  # over all ranks
K = 7
OTHER_REQUESTS, OTHER_TOKENS = 8, 130_000  # together more than the device holds

PAGE_BYTES = 64 * (24 + 5) * 576
CHECKPOINT_BYTES = 69 * 96 * 128 * (128 * 4 + 3 * 3 * 2)


def k3_settings(ranks, window):
    drafter = read_drafter_config(K3_SHAPES.with_name("kimi-k3-dspark-shapes"))
    return EngineSettings(
        model=read_config(K3_SHAPES),
        checkpoint=None,
        parallel_config=ParallelConfig(ranks, ranks, dcp_size=ranks),
        dtype="bfloat16",
        max_batch_size=8,
        max_num_tokens=8192,
        max_seq_len=1_000_000,
        fp8_cache=True,
        host_cache_size=HOST_BYTES // ranks,
        cache_events="hashes",
        max_draft_len=K,
        drafter=replace(drafter, mla=replace(drafter.mla, sliding_window=window)),
        draft_backoff=False,
    )


def long_request(number):
    images = tuple(Image(f"{index:064x}", 1000 + 25_000 * index, 1369) for index in range(5))
    return Request(id=number, prompt=[position % 1009 for position in range(TOKENS)], max_tokens=40, images=images)


@dataclass
class Served:
    cached: int = 0
    prefilled: int = 0
    verified: int = 0
    loaded_bytes: int = 0


def serve(scheduler, request):
    """In place of the ranks: every sample and draft is token 5, and every transfer ends within its step."""
    served = Served()
    scheduler.add_request(request)
    while scheduler.has_requests:
        plan = scheduler.schedule()
        served.prefilled += sum(len(prefill.token_ids) for prefill in plan.prefills)
        served.verified += len(plan.verifies)
        copies = [each.host_pages + each.host_states for each in plan.cache.transfers if not each.to_host]
        served.loaded_bytes += sum(size for copy in copies for extents in copy for _, size in extents)
        scheduler.finish_transfers(dict.fromkeys(plan.cache.awaited, True))
        sampled = ModelRunnerOutput(
            [5] * len(plan.sampled_rows()[0]),
            drafts={slot: [5] * K for slot in plan.proposing},
            num_kept=[len(run.token_ids) for run in plan.verifies],
        )
        served.cached += sum(output.cached_tokens for output in scheduler.update_from_output(plan, sampled))
    return served


@pytest.mark.parametrize("window", [None, 32768])
@pytest.mark.parametrize("ranks", [16, 8])
def test_only_the_draft_group_is_marked(ranks, window):
    groups = cache_groups(k3_settings(ranks, window))
    assert {(group.kind, group.role): len(group.layers) for group in groups} == {
        ("mla_attention", "target"): 24,
        ("mla_attention", "draft"): 5,
        ("mamba", "target"): 69,
    }
    assert len(groups) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "window"), [(16, None), (8, None), (16, 32768)])
def test_the_long_request_comes_back_from_the_host(ranks, window):
    settings = k3_settings(ranks, window)
    sizes = PoolSizes(DEVICE_TOKENS // (ranks * settings.tokens_per_block), wanted_snapshots(settings))
    scheduler = Scheduler(settings, sizes)
    tree = scheduler.kv_cache_manager.block_pool.tree

    cold = serve(scheduler, long_request(0))
    assert (cold.cached, cold.prefilled, cold.loaded_bytes) == (0, TOKENS, 0)
    assert cold.verified
    (root,) = tree.roots
    for number in range(1, 1 + OTHER_REQUESTS):
        serve(scheduler, Request(id=number, prompt=[2000 + number] * OTHER_TOKENS, max_tokens=1))
    nodes = [node for node in tree.nodes() if list(node.upwards())[-1] is tree.roots[root]]
    assert all(not node.pages and node.slot is None for node in nodes)
    stored_bytes = sum(node.size * PAGE_BYTES + bool(node.host_state) * CHECKPOINT_BYTES for node in nodes)
    assert (
        stored_bytes
        <= (TOKENS // 64) * PAGE_BYTES + (1 + TOKENS // settings.periodic_snapshot_interval) * CHECKPOINT_BYTES
    )

    again = serve(scheduler, long_request(99))
    assert again.prefilled == TOKENS - again.cached <= 64
    assert scheduler.stats.host_hit_tokens == again.cached
    assert again.loaded_bytes == again.cached // 64 * PAGE_BYTES + CHECKPOINT_BYTES <= 2.8e9
    assert again.verified
