import json
from dataclasses import FrozenInstanceError, replace

import pytest

from kimi_launch.workers.spec.drafter_config import read_drafter_config
from kimi_launch.workers.spec.memory.kv_cache import (
    CacheSpec,
    cache_groups,
    event_block_size,
    group_layers,
    layer_cache_specs,
    unit_bytes,
)
from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from tests.support.golden import K3_SHAPES

K3 = read_config(K3_SHAPES)
DSPARK_SHAPES = K3_SHAPES.with_name("kimi-k3-dspark-shapes")
DSPARK = read_drafter_config(DSPARK_SHAPES)
WINDOW = 32768


def k3(ranks=16, **changes):
    settings = {
        "model": K3,
        "checkpoint": None,
        "parallel_config": ParallelConfig(ranks, ranks, dcp_size=ranks),
        "dtype": "bfloat16",
        "max_batch_size": 16,
        "max_num_tokens": 8192,
        "max_seq_len": 131072,
    }
    return EngineSettings(**settings | changes)


def drafter_with(folder, **keys):
    config = json.loads((DSPARK_SHAPES / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | keys))
    return read_drafter_config(folder)


def summary(groups):
    return [(group.kind, group.role, group.block_size, group.window, len(group.layers)) for group in groups]


@pytest.mark.parametrize("ranks", [8, 16])
def test_roles_follow_neither_names_nor_order_nor_layout(ranks, tmp_path):
    specs = layer_cache_specs(k3(ranks, drafter=drafter_with(tmp_path, sliding_window=WINDOW)))
    target, draft = specs[: len(K3.layer_types)], specs[len(K3.layer_types) :]
    assert {(spec.kind, spec.window) for spec in draft} == {("sliding_window_mla", WINDOW)}
    # The drafter comes first under a target's names, and the target last under a drafter's.
    layers = {f"model.layers.{index}.self_attn": spec for index, spec in enumerate(draft)}
    layers |= {f"draft_model.eagle.{index}.attn": spec for index, spec in enumerate(target)}
    groups = group_layers(layers.values())
    assert summary(groups) == [
        ("mla_attention", "draft", 64, WINDOW, 5),
        ("mla_attention", "target", 64, None, 24),
        ("mamba", "target", 64, None, 69),
    ]
    assert [list(layers)[index] for index in groups[0].layers] == [f"model.layers.{i}.self_attn" for i in range(5)]


def test_a_drafter_with_the_targets_rows_is_not_merged_with_it():
    settings = k3(drafter=DSPARK, fp8_cache=True)
    target, draft, _ = cache_groups(settings)
    assert target.arrays == draft.arrays
    assert [(group.role, group.unit_bytes // 64) for group in (target, draft)] == [("target", 13824), ("draft", 2880)]


def test_a_role_does_not_follow_from_causality():
    model = replace(K3, mla=replace(K3.mla, non_causal_multi_token_decode=True))
    drafter = replace(DSPARK, mla=replace(DSPARK.mla, non_causal_multi_token_decode=False))
    groups = cache_groups(k3(model=model, drafter=drafter))
    assert [(group.role, len(group.layers)) for group in groups] == [("target", 24), ("draft", 5), ("target", 69)]


def test_a_promoted_drafter_takes_whole_pages(tmp_path):
    windowed = k3(drafter=drafter_with(tmp_path, sliding_window=WINDOW))
    assert unit_bytes(windowed, "mla_attention") == 64 * (27648 + 5760)
    assert drafter_with(tmp_path, sliding_window=WINDOW, use_sliding_window=False) == DSPARK


def test_a_role_is_required_and_immutable():
    with pytest.raises(TypeError, match="role"):
        CacheSpec(kind="mla_attention", block_size=64, arrays=())
    with pytest.raises(FrozenInstanceError):
        cache_groups(k3())[0].role = "draft"


def test_the_event_block_size_is_the_main_attention_groups():
    settings = k3(drafter=DSPARK)
    target, draft, state = cache_groups(settings)
    groups = [replace(draft, block_size=16), replace(state, block_size=768), replace(target, block_size=128)]
    assert event_block_size(groups, settings) == 128


@pytest.mark.parametrize(
    ("layers", "changes", "hybrid", "drafting"),
    [
        (3, {}, True, False),
        (3, {"drafter": DSPARK}, True, True),
        (0, {"drafter": DSPARK}, False, True),
        (0, {"max_draft_len": 3}, False, True),
    ],
)
def test_without_that_group_the_refusal_gives_the_true_reason(layers, changes, hybrid, drafting):
    settings = k3(model=K3.first_layers(layers), **changes)
    with pytest.raises(ValueError, match="no cache group is the target's attention") as refusal:
        event_block_size(cache_groups(settings), settings)
    assert ("hybrid" in str(refusal.value), "drafts" in str(refusal.value)) == (hybrid, drafting)


def test_a_pure_attention_model_falls_back_to_its_configured_size():
    assert event_block_size([], k3(model=replace(K3, layer_types=("mla",)), tokens_per_block=48)) == 48
