"""Recipes with keys, or gaps, that come from other engines."""

import pytest

from kimi_launch import check
from kimi_launch.orchestrator.config.resolve import layout_name
from kimi_launch.orchestrator.recipe import RecipeError, read_recipe
from kimi_launch.orchestrator.recipe.complaints import known_keys
from kimi_launch.orchestrator.recipe.foreign_flags import FLAGS

DEP16 = {"enable_attention_dp": True, "moe_expert_parallel_size": 16, "max_seq_len": 8192}


def complaint_about(key):
    with pytest.raises(RecipeError) as refused:
        read_recipe({"speculative_config": {"decoding_type": "SA", "max_draft_len": 1}}, [f"{key}=1"])
    return str(refused.value)


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("max-num-seqs", "max_batch_size?"),
        ("--max-running-requests", "max_batch_size?"),
        ("enable-prefix-caching", "kv_cache_config.enable_block_reuse?"),
        ("disable_radix_cache", "kv_cache_config.enable_block_reuse? Ours has the opposite sense"),
        ("data_parallel_size", "attention_dp_size? Ours needs"),
        ("speculative_config.model", "speculative_config.speculative_model?"),
        ("speculative_config.num_speculative_tokens", "speculative_config.max_draft_len?"),
    ],
)
def test_a_foreign_key_gets_ours_of_the_same_meaning(key, hint):
    assert f"did you mean {hint}" in complaint_about(key)
    assert "kimi-launch convert" in complaint_about(key)


@pytest.mark.parametrize(
    "key",
    [
        "quantization",
        "gpu-memory-utilization",
        "attention_backend",
        "moe-backend",
        "ubatch_size",
        "moe_data_parallel_size",
        "max_prefill_tokens",
        "enable_dp_lm_head",
    ],
)
def test_a_look_alike_is_no_hint(key):
    assert "; remove it" in complaint_about(key)


@pytest.mark.parametrize(("key", "meant"), [("modle", "model"), ("max_sq_len", "max_seq_len"), ("port", "server.port")])
def test_a_slip_still_gets_its_key(key, meant):
    assert complaint_about(key).endswith(f"did you mean {meant}?")


def test_every_key_in_the_table_is_ours():
    assert {flag.key for flag in FLAGS} <= set(map(".".join, known_keys()))


@pytest.mark.parametrize(
    ("recipe", "overrides", "layout"),
    [
        (DEP16, [], "DEP16"),
        (DEP16, ["moe_expert_parallel_size=null"], "DEP16"),
        (DEP16, ["tensor_parallel_size=32"], "DEP32"),
        ({}, ["moe_expert_parallel_size=4", "moe_tensor_parallel_size=2"], "TEP8"),
        ({"moe_expert_parallel_size": -1, "moe_tensor_parallel_size": 8}, [], "TEP8"),
        ({"enable_attention_dp": True, "attention_dp_size": 2, "decode_context_parallel_size": 8}, [], "DP2xTP8"),
        (
            {"disaggregation": {"prefill": {"moe_expert_parallel_size": 8}, "decode": DEP16}},
            [],
            "TEP8 prefill + DEP16 decode",
        ),
    ],
)
def test_the_ranks_follow_from_the_other_sizes(recipe, overrides, layout):
    assert layout_name(read_recipe(recipe, overrides)) == layout


def test_confidence_scheduling_is_ignored_with_a_warning():
    tuning = {"enable_confidence_scheduling": True, "confidence_cost_table_path": "costs.json"}
    report = check(
        DEP16 | {"speculative_config": {"decoding_type": "DSpark", "max_draft_len": 7} | tuning}, gpu="gb300"
    )
    (ignored,) = (warning.message for warning in report.warnings if warning.code == "ignored")
    assert report.ok
    assert all(key in ignored for key in tuning)
