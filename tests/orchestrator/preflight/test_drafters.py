"""Drafting recipes: what is refused before any weights load, and what the ranks are told."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_launch import LaunchError, check
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.recipe import RecipeError, read_recipe
from kimi_launch.orchestrator.recipe.reading import with_defaults
from kimi_launch.workers.spec.memory.kv_cache import cache_groups
from kimi_launch.workers.spec.model_config import read_config
from tests.support.deployments.hub import hub
from tests.support.drafters import drafter_config, write_drafter
from tests.support.golden import MODELS

pytestmark = pytest.mark.slow

CONFIG = drafter_config(read_config(MODELS["mini-k3"]))
SA = "speculative_config={decoding_type: SA, max_draft_len: 3}"


def dspark(drafter):
    return f"speculative_config={{decoding_type: DSpark, max_draft_len: 3, speculative_model: {drafter}}}"


def launched(*overrides, recipe="mini"):
    return prepare(require_feasible(read_recipe(recipe, overrides))[0]).settings


def assert_refused(overrides, code, named):
    report = check("mini", overrides)
    (problem,) = report.problems
    assert problem.code == code
    assert named in problem.message
    assert check(read_recipe("mini", overrides, values=report.fix)).ok
    with pytest.raises(LaunchError) as refusal:
        launched(*overrides)
    assert named in " ".join(str(refusal.value).split())


@pytest.fixture
def drafter(tmp_path):
    return write_drafter(CONFIG, tmp_path / "drafter")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("architectures", ["Eagle3"]),
        ("num_key_value_heads", 2),
        ("fc_norm", True),
        ("architectures", ["DFlash2DraftModel"]),
        ("rope_interleave", False),
        ("sample_from_anchor", False),
        ("dflash_config", {"causal": True, "is_causal": False}),
        ("rope_parameters", CONFIG["rope_parameters"] | {"attention_factor": 1.0}),
        ("mla_use_output_gate", True),
        ("mla_use_nope", True),
        ("hidden_act", "situ"),
        ("markov_head_type", "gated"),
        ("rope_parameters", CONFIG["rope_parameters"] | {"rope_type": "llama3"}),
        ("draft_vocab_size", 256),
        ("num_target_layers", 9),
        ("qk_rope_head_dim", 11),
        ("target_hidden_size", 128),
        ("hidden_size", 128),
        ("vocab_size", 1024),
        ("target_num_hidden_layers", 10),
        *(("target_layer_ids", taps) for taps in ([0, 4, 9], [-1, 4, 8], [4, 0, 8], [0, 4, 4], [])),
        ("mask_token_id", 512),
        ("mask_token_id", None),
    ],
    ids=str,
)
def test_another_design_or_target_is_refused_by_its_field(drafter, key, value):
    (drafter / "config.json").write_text(json.dumps(CONFIG | {key: value}))
    assert_refused([dspark(drafter)], "unsupported", key)


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("layers.1.mlp.up_proj.weight", None, "is missing"),
        ("confidence_head.proj.bias", None, "is missing"),
        ("lm_head.weight", torch.zeros(2), "has no place"),
        ("layers.2.input_layernorm.weight", torch.zeros(64), "has no place"),
        ("context_proj.weight", torch.zeros(64, 128), "in model.safetensors has shape"),
        ("embed_tokens.weight", torch.zeros(500, 64), "in model.safetensors has shape"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(drafter, name, tensor, fault):
    tensors = load_file(drafter / "model.safetensors") | {name: tensor}
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, drafter / "model.safetensors")
    assert_refused([dspark(drafter)], "checkpoint", f"tensor {name} {fault}")
    assert launched(dspark(drafter), "load_format=dummy").drafter_checkpoint is None


K3, K31 = "moonshotai/Kimi-K3", "moonshotai/Kimi-K3.1-Pro"
OWN_DSPARK = "speculative_config={decoding_type: DSpark, max_draft_len: 7}"


@pytest.mark.parametrize(("model", "heads"), [(K3, 64), (K31, 96)])
def test_the_default_drafter_is_the_models_own_even_from_a_run_folder(model, heads):
    recipe = read_recipe("tep16_b200", [OWN_DSPARK, f"model={model}"])
    for each in (recipe, read_recipe(with_defaults(recipe))):
        settings = require_feasible(each)[0].settings
        assert settings.drafter.mla.num_attention_heads == heads
        assert [group.role for group in cache_groups(settings)] == ["target", "draft", "target"]


@pytest.mark.parametrize(
    ("model", "drafter", "named"),
    [
        (K31, "Inferact/Kimi-K3-DSpark", "set speculative_model to Inferact/Kimi-K3.1-Pro-DSpark-preview"),
        (K3, "inferact/kimi-k3.1-pro-dspark-preview", "was made for Kimi K3.1"),
        (K31, "RadixArk/Kimi-K3.1-Dflash2-Preview", "is a DFlash2"),
    ],
)
def test_a_published_drafter_is_refused_by_its_hub_id(model, drafter, named):
    (problem,) = check("tep16_b200", [dspark(drafter)], model=model).problems
    assert named in problem.message


@pytest.mark.parametrize(("drafts", "warned"), [(7, False), (8, True)])
def test_more_drafts_than_the_trained_block_are_warned_of(drafts, warned):
    report = check("tep16_b200", [OWN_DSPARK, f"speculative_config.max_draft_len={drafts}"], model=K31)
    assert ("max_draft_len" in [warning.code for warning in report.warnings]) == warned


def test_taps_must_be_among_the_loaded_layers(tmp_path):
    drafter = write_drafter(CONFIG | {"target_layer_ids": [0, 2, 4]}, tmp_path)
    assert launched(dspark(drafter), "max_layers=5").drafter.target_num_hidden_layers == 9
    assert_refused([dspark(drafter), "max_layers=4"], "unsupported", "target_layer_ids")


def test_settings_that_cannot_work():
    assert launched(SA, "max_num_tokens=4").max_draft_len == 3
    assert_refused([SA, "max_num_tokens=3"], "unsupported", "max_draft_len")
    assert_refused([SA, "max_num_tokens=1"], "unsupported", "max_draft_len")
    assert_refused([SA, "speculative_config.enable_global_pool=true"], "unsupported", "enable_global_pool")
    assert_refused([dspark("nano-k3")], "unsupported", "nano-k3-dspark")
    assert check("mini", model="nano-k3-dspark").problems[0].code == "model"
    with pytest.raises(RecipeError, match="max_matching_ngram_size"):
        check("mini", [SA, "speculative_config.max_matching_ngram_size=0"])


def test_an_absent_drafter_stops_a_launch(tmp_path):
    with pytest.raises(LaunchError, match=r"drafter .*absent is not a folder"):
        launched(dspark(tmp_path / "absent"), recipe="tep16_b200")


def test_the_ranks_are_told_what_the_recipe_says(tmp_path):
    plain = launched(SA, "speculative_config.max_matching_ngram_size=-1")
    assert (plain.max_draft_len, plain.drafter, plain.max_matching_ngram_size, plain.draft_backoff) == (
        3,
        None,
        None,
        True,
    )
    tuned = launched(SA, "speculative_config.max_matching_ngram_size=4", "speculative_config.backoff=false")
    assert (tuned.max_matching_ngram_size, tuned.draft_backoff) == (4, False)

    folder = write_drafter(CONFIG | {"sliding_window": 96}, tmp_path / "drafter")
    (recipe := tmp_path / "recipe.yaml").write_text(
        "model: mini-k3\ncluster: {gpu: cpu}\n" + dspark("drafter").replace("=", ": ")
    )
    own = launched(recipe=recipe)
    assert (own.drafter_checkpoint, own.drafter.mla.sliding_window, own.drafter.taps) == (folder, 96, "prefix")
    asked = launched("speculative_config.sliding_window=32", "speculative_config.taps=mixture", recipe=recipe).drafter
    assert (asked.mla.sliding_window, asked.taps) == (32, "mixture")
    assert launched("speculative_config.sliding_window=0", recipe=recipe).drafter.mla.sliding_window is None
    assert launched(recipe="demo_dspark").drafter_checkpoint.name == "nano-k3-dspark"


def test_a_hub_drafter_is_checked_from_its_header_and_downloaded_for_a_launch(drafter, tmp_path):
    def run(statement):
        imports = "from tests.orchestrator.preflight.test_drafters import *"
        subprocess.run([sys.executable, "-c", f"{imports}; {statement}"], env=os.environ | env, check=True)

    with hub("someone/drafter", drafter, tmp_path / "cache") as (env, fetched):
        run("report = check('mini', [dspark('someone/drafter')]); assert report.ok and not report.warnings, report")
        assert fetched == ["config.json"]
        run("assert (launched(dspark('someone/drafter')).drafter_checkpoint / 'model.safetensors').exists()")
        assert fetched == ["config.json", "model.safetensors"]
