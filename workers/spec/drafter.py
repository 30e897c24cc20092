"""A DSpark drafter's shapes and tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kimi_launch.workers.spec.config import MlaConfig
from kimi_launch.workers.spec.config_file import ConfigSection, parse_config_file
from kimi_launch.workers.spec.inventory import feed_forward_weights, mla_weights
from kimi_launch.workers.spec.tensors import Stored, Weight

DSPARK = "K3DSparkModel"


@dataclass(frozen=True, kw_only=True)
class DrafterConfig:
    hidden: int
    width: int
    layers: int
    taps: int  # target layers whose outputs it reads
    target_hidden: int
    vocab: int
    markov_rank: int
    mla: MlaConfig


def read_drafter_config(folder: Path) -> DrafterConfig:
    return parse_config_file(folder, _parse)


def _parse(top: ConfigSection) -> DrafterConfig:
    if top.values.get("architectures") != [DSPARK]:
        raise top.wrong("architectures", f'["{DSPARK}"]')
    return DrafterConfig(
        hidden=top.size("hidden_size"),
        width=top.size("intermediate_size"),
        layers=top.size("num_hidden_layers"),
        taps=len(top.sizes("target_layer_ids")),
        target_hidden=top.size("target_hidden_size"),
        vocab=top.size("vocab_size"),
        markov_rank=top.size("markov_rank"),
        mla=replace(MlaConfig.read(top), window=_window(top), non_causal_multi_token_decode=True),
    )


def _window(top: ConfigSection) -> int | None:
    return None if top.values.get("use_sliding_window") is False else top.optional_size("sliding_window")


def drafter_weights(config: DrafterConfig) -> Iterator[Weight]:
    """All but its embedding: it borrows the target's, and the target's LM head."""
    hidden = config.hidden
    copied: dict[str, tuple[int, ...]] = {
        "context_proj.weight": (hidden, config.taps * config.target_hidden),
        "context_norm.weight": (hidden,),
        "final_norm.weight": (hidden,),
        "markov_head.markov_w1.weight": (config.vocab, config.markov_rank),
        "markov_head.markov_w2.weight": (config.vocab, config.markov_rank),
        "confidence_head.proj.weight": (1, hidden + config.markov_rank),
        "confidence_head.proj.bias": (1,),
    }
    for index in range(config.layers):
        at = f"layers.{index}."
        copied |= {f"{at}{norm}.weight": (hidden,) for norm in ("input_layernorm", "post_attention_layernorm")}
        yield from (w.under(f"{at}attention.", f"{at}self_attn.") for w in mla_weights(config.mla, hidden))
        yield from (w.under(f"{at}ffn.", f"{at}mlp.") for w in feed_forward_weights("other", hidden, config.width))
    yield from (Weight(name, "other", (Stored(name, shape),)) for name, shape in copied.items())
