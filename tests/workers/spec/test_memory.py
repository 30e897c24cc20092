import pytest

from kimi_launch.workers.spec.memory.sizing import PoolSizes, cpu_pool_sizes, gpu_pool_sizes, pool_bytes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.golden import K3_SHAPES
from tests.support.workers.engines import settings_for

GIB = 2**30


def k3(**changes):
    return settings_for(
        K3_SHAPES,
        **{"parallel_config": ParallelConfig(16, 16), "dtype": "bfloat16", "kv_cache_max_tokens": None} | changes,
    )


def fills(settings, sizes, room):
    return pool_bytes(settings, sizes) <= room < pool_bytes(settings, sizes._replace(pages=sizes.pages + 1))


def test_pools_take_their_fraction_of_the_free_memory():
    settings = k3(free_gpu_memory_fraction=0.25)
    assert fills(settings, gpu_pool_sizes(settings, 60 * GIB, 10 * GIB), 15 * GIB)


def test_pools_never_take_the_room_of_a_step():
    settings = k3(free_gpu_memory_fraction=1.0)
    assert fills(settings, gpu_pool_sizes(settings, 60 * GIB, 10 * GIB), 50 * GIB)
    assert gpu_pool_sizes(settings, 10 * GIB, 10 * GIB) == PoolSizes(0, 0)


def test_max_tokens_caps_the_pool():
    assert gpu_pool_sizes(k3(kv_cache_max_tokens=6400), 60 * GIB, 10 * GIB).pages == 100


def test_a_cpu_pool_is_modest_but_holds_one_sequence():
    settings = settings_for(kv_cache_max_tokens=None, max_seq_len=32768, max_batch_size=256)
    assert cpu_pool_sizes(settings).pages * 64 * 3 * 80 * 4 <= 256 * 2**20
    assert cpu_pool_sizes(settings_for(kv_cache_max_tokens=None, max_seq_len=2**20)).pages == 2**14


def sizes_with_40_gib_to_spare(parallel_config, **changes):
    settings = k3(parallel_config=parallel_config, max_seq_len=131072, free_gpu_memory_fraction=1.0, **changes)
    room = pool_bytes(settings, PoolSizes(settings.rank_pages_for(131072))) + 40 * GIB
    sizes = gpu_pool_sizes(settings, room, 0)
    assert fills(settings, sizes, room)
    return sizes


def test_snapshot_slots_suffice_for_short_conversations_unless_that_leaves_agents_few_pages():
    tep = sizes_with_40_gib_to_spare(ParallelConfig(16, 16))
    assert (tep.pages - 2048) * 64 // tep.snapshots == pytest.approx(8192, rel=0.01)
    dep = ParallelConfig(16, 16, dp_size=16)  # All 40 GiB would make 95 slots, and under DCP 1,529.
    assert sizes_with_40_gib_to_spare(dep, max_batch_size=8).snapshots == 95 // 4
    assert sizes_with_40_gib_to_spare(dep, max_batch_size=16).snapshots == 2 * 16
    assert sizes_with_40_gib_to_spare(ParallelConfig(16, 16, dcp_size=16)).snapshots == 1529 // 2


@pytest.mark.parametrize(("asked", "given"), [(1, 1), (1000, 1000), (10**6, 1529)])
def test_the_recipe_may_set_the_number_of_snapshots(asked, given):
    assert sizes_with_40_gib_to_spare(ParallelConfig(16, 16), num_snapshots=asked).snapshots == given
    assert cpu_pool_sizes(settings_for(num_snapshots=asked)).snapshots == asked


def test_checkpoints_never_take_the_room_of_one_sequence():
    settings = k3(max_seq_len=131072, free_gpu_memory_fraction=1.0)
    least = pool_bytes(settings, PoolSizes(2048))
    assert gpu_pool_sizes(settings, least, 0) == PoolSizes(2048, 0)
    assert gpu_pool_sizes(settings, least + GIB, 0).snapshots == 19  # half of 38
    assert gpu_pool_sizes(k3(enable_block_reuse=False), 60 * GIB, 0).snapshots == 0
