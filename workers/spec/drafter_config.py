"""This module reads a DSpark drafter's `config.json` strictly, as a misread drafter shows only in lost speed."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from kimi_launch.workers.spec.config_file import ConfigSection, parse_config_file
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.model_config import MlaConfig, ModelConfig

DSPARK = "K3DSparkModel"
USE_DSPARK = "use a DSpark on MLA, such as the one that speculative_model names by default"

# Settings that select another design, with the value that means ours. An absent key means ours too.
_FIXED_SETTINGS: dict[str, tuple[Any, str]] = {
    "fc_norm": (False, "a norm on each tap"),
    "rope_interleave": (True, "rotating the two halves of a head, and not adjacent pairs,"),
    "sample_from_anchor": (True, "a block whose anchor drafts no token"),
    "dspark_bonus_anchor": (False, "a block whose anchor drafts no token"),
    "mla_use_qk_norm": (False, "a norm on each head's query and key"),
    "mla_use_output_gate": (False, "an output gate"),
    "mla_use_nope": (False, "attention without rotary positions"),
    "attention_bias": (False, "attention with biases"),
    "hidden_act": ("silu", "an activation other than silu"),
    "markov_head_type": ("vanilla", "a Markov head other than vanilla"),
}
_NESTED_SETTINGS = ("dflash_config", "dspark_config")  # where other trainers put such keys
_CAUSAL_KEYS = ("causal", "is_causal", "full_attention_causal")  # Trainers differ in which they write.

# A draft is not worth verifying if the chance that it and all before it are accepted is below this.
MIN_CONFIDENCE = 0.1


@dataclass(frozen=True, kw_only=True)
class Yarn:
    """These are the parameters of YaRN's RoPE. A `factor` of 1 is plain RoPE, which only `attn_factor` changes."""

    rope_theta: float
    factor: float = 1.0
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 1.0
    mscale_all_dim: float = 0.0
    attn_factor: float = 1.0  # a further factor on the cosines and sines


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    """This config describes a DSpark draft model, mostly under its checkpoint's own key names."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    target_layer_ids: tuple[int, ...]  # whose outputs are its auxiliary hidden states: ascending, from 0
    target_hidden_size: int
    target_num_hidden_layers: int
    vocab_size: int
    markov_rank: int
    mla: MlaConfig
    rms_norm_eps: float
    mask_token_id: int
    block_size: int | None  # the drafts that it was trained to make in a step, if the config says
    max_position_embeddings: int
    rope: Yarn
    confidence: Literal["none", "hidden", "with_markov"]  # what the confidence head reads
    taps: Literal["prefix", "mixture"] = "prefix"  # `speculative_config.taps`; no checkpoint records it


def read_drafter_config(folder: Path) -> DrafterConfig:
    return parse_config_file(folder, lambda top: parse_drafter_config(top.values))


def parse_drafter_config(values: Mapping[str, Any]) -> DrafterConfig:
    top = ConfigSection(values)
    _refuse_other_designs(top)
    mla = MlaConfig.read(top)
    if mla.qk_rope_head_dim % 2:
        raise top.wrong("qk_rope_head_dim", "even")
    config = DrafterConfig(
        hidden_size=top.size("hidden_size"),
        intermediate_size=top.size("intermediate_size"),
        num_hidden_layers=top.size("num_hidden_layers"),
        target_layer_ids=_target_layer_ids(top),
        target_hidden_size=top.size("target_hidden_size"),
        target_num_hidden_layers=top.size("target_num_hidden_layers"),
        vocab_size=top.size("vocab_size"),
        markov_rank=top.size("markov_rank"),
        mla=replace(mla, sliding_window=_window(top), non_causal_multi_token_decode=not _is_causal(top)),
        rms_norm_eps=top.number("rms_norm_eps"),
        mask_token_id=top.size("mask_token_id", least=0),
        block_size=top.optional_size("block_size"),
        max_position_embeddings=top.size("max_position_embeddings"),
        rope=_rope(top),
        confidence=_confidence(top),
    )
    if config.mask_token_id >= config.vocab_size:
        raise top.wrong("mask_token_id", f"below vocab_size ({config.vocab_size})")
    return config


def _other_design(section: ConfigSection, key: str, feature: str) -> LaunchError:
    value = json.dumps(section.values.get(key))[:80]
    return LaunchError(f"{section.path}{key} is {value}: {feature} is not supported; {USE_DSPARK}")


def _sections(top: ConfigSection) -> list[ConfigSection]:
    return [top, *(top.section(key) for key in _NESTED_SETTINGS if top.has(key))]


def _refuse_other_designs(top: ConfigSection) -> None:
    if top.values.get("architectures") != [DSPARK]:
        raise _other_design(top, "architectures", f"an architecture other than {DSPARK}")
    for section in _sections(top):
        for key, (ours, feature) in _FIXED_SETTINGS.items():
            if section.has(key) and section.values[key] != ours:
                raise _other_design(section, key, feature)
    if top.optional_size("num_key_value_heads") not in (None, top.size("num_attention_heads")):
        raise _other_design(top, "num_key_value_heads", "grouped-query attention")
    if top.optional_size("draft_vocab_size") not in (None, top.size("vocab_size")):
        raise _other_design(top, "draft_vocab_size", "a draft vocabulary other than vocab_size")


def _target_layer_ids(top: ConfigSection) -> tuple[int, ...]:
    layer_ids, layers = top.sizes("target_layer_ids"), top.size("target_num_hidden_layers")
    if not layer_ids or layer_ids != sorted(set(layer_ids)) or layer_ids[0] < 0 or layer_ids[-1] >= layers:
        raise top.wrong("target_layer_ids", f"ascending, from 0 and below target_num_hidden_layers ({layers})")
    if top.optional_size("num_target_layers") not in (None, len(layer_ids)):
        raise top.wrong("num_target_layers", f"the number of target_layer_ids ({len(layer_ids)})")
    return tuple(layer_ids)


def _is_causal(top: ConfigSection) -> bool:
    """Tells whether a block's tokens see no later one. Engines rank the keys differently, so they must agree."""
    stated = {each.flag(key): each.path + key for each in _sections(top) for key in _CAUSAL_KEYS if each.has(key)}
    if len(stated) > 1:
        raise LaunchError(f"{stated[True]} is true and {stated[False]} is false; give both the value used in training")
    return True in stated


def _window(top: ConfigSection) -> int | None:
    return None if top.values.get("use_sliding_window") is False else top.optional_size("sliding_window")


def _rope(top: ConfigSection) -> Yarn:
    key = next((key for key in ("rope_parameters", "rope_scaling") if top.has(key)), None)
    rope = top.section(key) if key else ConfigSection({})
    source = rope if rope.has("rope_theta") else top
    if (theta := source.number("rope_theta")) <= 1:
        raise source.wrong("rope_theta", "a number above 1")
    type_key = "type" if rope.has("type") and not rope.has("rope_type") else "rope_type"
    if rope.values.get(type_key) in (None, "default"):
        return Yarn(rope_theta=theta, original_max_position_embeddings=top.size("max_position_embeddings"))
    if rope.values[type_key] != "yarn":
        raise _other_design(rope, type_key, "position scaling other than yarn")
    if rope.has("attention_factor"):
        raise _other_design(rope, "attention_factor", "a factor in place of those of mscale and mscale_all_dim")
    factors = {key: rope.number(key) for key in ("beta_fast", "beta_slow", "attn_factor") if rope.has(key)}
    scales = {
        key: rope.number(key) if rope.values[key] else 0.0 for key in ("mscale", "mscale_all_dim") if rope.has(key)
    }
    original = rope.size("original_max_position_embeddings")
    return Yarn(
        rope_theta=theta, factor=rope.number("factor"), original_max_position_embeddings=original, **factors, **scales
    )


def _confidence(top: ConfigSection) -> Literal["none", "hidden", "with_markov"]:
    if not top.flag("enable_confidence_head"):
        return "none"
    return "with_markov" if top.flag("confidence_head_with_markov") else "hidden"


def target_mismatches(drafter: DrafterConfig, target: ModelConfig) -> Iterator[str]:
    """Yields a sentence for each field which shows that the drafter was made for another model.

    `target` must have all its layers.
    """
    fields = {
        "target_hidden_size": (drafter.target_hidden_size, target.hidden_size),
        "hidden_size": (drafter.hidden_size, target.hidden_size),  # it borrows the target's embedding and LM head
        "vocab_size": (drafter.vocab_size, target.vocab_size),
        "target_num_hidden_layers": (drafter.target_num_hidden_layers, len(target.layer_types)),
    }
    return (f"{key} is {its}, and the model's is {ours}" for key, (its, ours) in fields.items() if its != ours)
