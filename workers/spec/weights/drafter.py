"""This inventory states a DSpark drafter's tensors, as `inventory` does the target's."""

from collections.abc import Iterator
from dataclasses import replace

from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.stage import Stage
from kimi_launch.workers.spec.weights.inventory import feed_forward_weights, mla_weights
from kimi_launch.workers.spec.weights.tensors import CheckpointTensor, Weight

TAP_PROJECTION = "context_proj.weight"


def drafter_weights(config: DrafterConfig) -> Iterator[Weight]:
    """Yields the drafter's weights, which `fp8_weights` leaves alone. It borrows the target's embedding and LM head."""
    hidden = config.hidden_size
    copied: dict[str, tuple[int, ...]] = {
        TAP_PROJECTION: (hidden, len(config.target_layer_ids) * config.target_hidden_size),
        "context_norm.weight": (hidden,),
        "final_norm.weight": (hidden,),
        "markov_head.markov_w1.weight": (config.vocab_size, config.markov_rank),
        "markov_head.markov_w2.weight": (config.vocab_size, config.markov_rank),
    }
    if config.confidence != "none":
        inputs = hidden + (config.markov_rank if config.confidence == "with_markov" else 0)
        copied |= {"confidence_head.proj.weight": (1, inputs), "confidence_head.proj.bias": (1,)}
    for index in range(config.num_hidden_layers):
        at = f"layers.{index}."
        copied |= {f"{at}{norm}.weight": (hidden,) for norm in ("input_layernorm", "post_attention_layernorm")}
        attention = (w.under(f"{at}attention.", f"{at}self_attn.") for w in mla_weights(config.mla, hidden))
        ffn = (
            w.under(f"{at}ffn.", f"{at}mlp.") for w in feed_forward_weights("other", hidden, config.intermediate_size)
        )
        yield from (replace(weight, fp8_capable=False) for weight in (*attention, *ffn))
    yield from (Weight(name, "other", (CheckpointTensor(name, shape),)) for name, shape in copied.items())


def stage_drafter_weights(stage: Stage) -> list[Weight]:
    """Returns the drafter's weights that a stage holds: all in the last, and the taps' matrix where there are taps."""
    weights = drafter_weights(stage.drafter) if stage.drafter else ()
    return [weight for weight in weights if stage.is_last or (weight.name == TAP_PROJECTION and stage.taps)]


def unread_embedding(config: DrafterConfig) -> CheckpointTensor:
    """Returns the published checkpoint's copy of the target's embedding, which a checkpoint may leave out."""
    return CheckpointTensor("embed_tokens.weight", (config.vocab_size, config.hidden_size))
