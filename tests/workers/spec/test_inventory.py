from collections import Counter

import pytest

from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights.checkpoint import read_header, shard_paths
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights, rank_weights_bytes
from kimi_launch.workers.spec.weights.tensors import CheckpointTensor
from tests.support.golden import K3_SHAPES, MODELS
from tests.support.workers.engines import settings_for


def test_k3_comes_to_its_published_size():
    weights = checkpoint_weights(read_config(K3_SHAPES))
    parts = Counter()
    for weight in weights:
        parts[weight.part] += weight.stored_bytes
    assert parts == {
        "routed experts": 1_446_456_066_048,
        "kda": 61_258_257_408,
        "mla": 11_145_412_608,
        "moe": 34_946_881_536,
        "other": 6_158_989_312,
        "vision": 894_717_952,
    }
    assert parts.total() == 1_560_860_324_864
    assert sum(1 for weight in weights for _ in weight.stored_tensors()) == 497_220


def test_k31_comes_to_its_published_size():
    weights = checkpoint_weights(read_config(K3_SHAPES.with_name("kimi-k3.1-shapes")))
    assert sum(weight.stored_bytes for weight in weights) == 1_561_217_377_280


@pytest.mark.parametrize(
    ("layout", "gigabytes"),
    [(ParallelConfig(16, 16), 109.2), (ParallelConfig(8, 8), 206.0), (ParallelConfig(16, 16, dp_size=16), 204.8)],
)
def test_k3_rank_weights(layout, gigabytes):
    assert round(rank_weights_bytes(read_config(K3_SHAPES), layout, "bfloat16") / 1e9, 1) == gigabytes


def test_k3_cache_sizes():
    settings = settings_for(K3_SHAPES, dtype="bfloat16")
    assert unit_bytes(settings, "mla_attention") == 64 * 27_648
    assert unit_bytes(settings, "mamba") == 449_372_160


@pytest.mark.parametrize("model", MODELS)
def test_inventory_lists_exactly_what_a_checkpoint_holds(model):
    config = read_config(MODELS[model])
    listed = {name: s.stored_shape for weight in checkpoint_weights(config) for name, s in weight.stored_tensors()}
    shards = shard_paths(MODELS[model], len(config.layer_types))
    assert listed == {name: entry.shape for path in shards for name, entry in read_header(path).items()}


@pytest.mark.parametrize(("size", "granule", "ways"), [(96, 1, 16), (515, 1, 3), (7, 1, 16), (160, 32, 2), (64, 32, 4)])
def test_shares_cover_an_axis_once_in_whole_granules(size, granule, ways):
    stored = CheckpointTensor("w", (5, size), axis=1, granule=granule)
    shares = [range(size)[stored.share(index, ways)[1]] for index in range(ways)]
    assert [column for share in shares for column in share] == list(range(size))
    assert all(len(share) % granule == 0 and len(share) <= stored.share_shape(ways)[1] for share in shares)
