"""Every tensor's name, shape, dtype and split, stated once.

The loader, the checkpoint's verification and writer, and the memory budget all read this. Norms, the
router, the latent projections and the low-rank `*_a_proj` are copied to every rank, which leaves a TEP
layer with two collectives.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from kimi_launch.kernels.registry.support import MXFP4_GROUP
from kimi_launch.workers.spec.model_config import K3, MlaConfig, ModelConfig, VisionConfig
from kimi_launch.workers.spec.parallel_config import Layout
from kimi_launch.workers.spec.weights.tensors import Dtype, Part, Scale, Stored, Weight

# Of an FP8 cache, under `self_attn.`: as llm-compressor, ModelOpt, vLLM's own modules and its older releases name it.
ROW_SCALE_NAMES = ("k_scale", "k_proj.k_scale", "attn.k_scale", "mla_attn.mla_attn.k_scale", "kv_scale")
# Stored beside it, and of no use: keys and values share one row, and queries are not quantised.
UNUSED_SCALE_NAMES = ("v_scale", "v_proj.v_scale", "attn.v_scale", "mla_attn.mla_attn.v_scale", "q_scale")


@lru_cache(maxsize=4)
def text_weights(config: ModelConfig) -> tuple[Weight, ...]:
    """The language model, as a rank holds it."""
    weights = _under("", config.tensor_prefix, _outside_layers(config))
    for index in range(len(config.layers)):
        stored_prefix = f"{config.tensor_prefix}model.layers.{index}."
        weights += _under(f"layers.{index}.", stored_prefix, _layer(config, index))
    return tuple(weights)


def checkpoint_weights(config: ModelConfig) -> list[Weight]:
    """All that a checkpoint stores and a rank holds, the vision tower included."""
    return [*text_weights(config), *_vision(config.vision, config.hidden)]


@lru_cache(maxsize=64)
def rank_weights_by_part(config: ModelConfig, layout: Layout, dtype: Dtype, fp8_weights: bool) -> Mapping[Part, int]:
    parts: Counter[Part] = Counter()
    for weight, count in distinct_weights(config):
        parts[weight.part] += count * weight.held_bytes(layout, dtype, fp8_weights)
    return parts


def rank_weights_bytes(config: ModelConfig, layout: Layout, dtype: Dtype, fp8_weights: bool = False) -> int:
    return sum(rank_weights_by_part(config, layout, dtype, fp8_weights).values())


@lru_cache(maxsize=4)
def distinct_weights(config: ModelConfig) -> tuple[tuple[Weight, int], ...]:
    """One of each weight that layers have alike, with their number. Preflight sizes many layouts from these."""
    alike: dict[tuple[str, bool], list[int]] = {}
    for index, kind in enumerate(config.layers):
        alike.setdefault((kind, index < config.dense_layers), []).append(index)
    layered = ((weight, len(layers)) for layers in alike.values() for weight in _layer(config, layers[0]))
    return (*((weight, 1) for weight in (*_outside_layers(config), *_vision(config.vision, config.hidden))), *layered)


def _outside_layers(config: ModelConfig) -> Iterator[Weight]:
    yield _weight("embed", "other", _by_rows("model.embed_tokens", config.vocab, config.hidden))
    yield _weight("lm_head", "other", _by_rows("lm_head", config.vocab, config.hidden))
    yield from _block_input(config, "output.", norm="model.norm", mix="model.output_attn_res")


def _weight(name: str, part: Part, *sources: Stored) -> Weight:
    return Weight(name, part, sources)


def _projection(name: str, part: Part, *sources: Stored) -> Weight:
    """A matrix that a layer only ever multiplies by, and whose product may be a little off."""
    return Weight(name, part, sources, fp8_capable=True)


def _under(held_prefix: str, stored_prefix: str, weights: Iterable[Weight]) -> list[Weight]:
    return [weight.under(held_prefix, stored_prefix) for weight in weights]


def _whole(module: str, *shape: int) -> Stored:
    return Stored(f"{module}.weight", shape)


def _by_rows(module: str, rows: int, columns: int) -> Stored:
    return Stored(f"{module}.weight", (rows, columns), axis=0)


def _by_columns(module: str, rows: int, columns: int) -> Stored:
    return Stored(f"{module}.weight", (rows, columns), axis=1)


def _layer(config: ModelConfig, index: int) -> Iterator[Weight]:
    yield from _block_input(config, "attention_input.", norm="input_layernorm", mix="self_attention_res")
    yield from _under(
        "attention.",
        "self_attn.",
        _kda(config) if config.layers[index] == "kda" else _mla(config),
    )
    yield from _block_input(config, "ffn_input.", norm="post_attention_layernorm", mix="mlp_res")
    if index < config.dense_layers:
        yield from _under("ffn.", "mlp.", feed_forward_weights("other", config.hidden, config.dense_width))
    else:
        yield from _under("ffn.", "block_sparse_moe.", _moe(config))


def _block_input(config: ModelConfig, prefix: str, *, norm: str, mix: str) -> Iterator[Weight]:
    yield _weight(f"{prefix}norm", "other", _whole(norm, config.hidden))
    if config.residual_block:
        yield _weight(f"{prefix}mix_norm", "other", _whole(f"{mix}_norm", config.hidden))
        yield _weight(f"{prefix}mix_proj", "other", _whole(f"{mix}_proj", 1, config.hidden))


def _kda(config: ModelConfig) -> Iterator[Weight]:
    kda, hidden = config.kda, config.hidden
    width = kda.heads * kda.head_dim
    yield _projection(
        "in_proj",
        "kda",
        *(_by_rows(f"{name}_proj", width, hidden) for name in "qkv"),
        _by_rows("g_proj", width, hidden) if kda.full_rank_gate else _whole("g_a_proj", kda.head_dim, hidden),
        _whole("f_a_proj", kda.head_dim, hidden),
        # A rank's 6 heads would leave the output's rows unaligned, and cuBLAS without its fast kernels.
        Stored("b_proj.weight", (kda.heads, hidden), axis=0, alignment=16),
    )
    yield _projection("decay_up", "kda", _by_rows("f_b_proj", width, kda.head_dim))
    if not kda.full_rank_gate:
        yield _projection("gate_up", "kda", _by_rows("g_b_proj", width, kda.head_dim))
    convolutions = (Stored(f"{n}_conv1d.weight", (width, 1, kda.conv_taps), "float32", axis=0) for n in "qkv")
    yield _weight("conv", "kda", *convolutions)
    published = (max(kda.heads, kda.head_dim),) if config.architecture == K3 else (1, 1, kda.heads, 1)
    yield _weight("a_log", "kda", Stored("A_log", (kda.heads,), "float32", axis=0, published_shape=published))
    yield _weight("dt_bias", "kda", Stored("dt_bias", (width,), "float32", axis=0))
    yield _weight("out_norm", "kda", Stored("o_norm.weight", (kda.head_dim,), "float32"))
    yield _projection("out_proj", "kda", _by_columns("o_proj", hidden, width))


def _mla(config: ModelConfig) -> Iterator[Weight]:
    yield from mla_weights(config.mla, config.hidden)
    yield _weight("row_scale", "mla", Scale(ROW_SCALE_NAMES[0], other_names=ROW_SCALE_NAMES[1:]))


def mla_weights(mla: MlaConfig, hidden: int) -> Iterator[Weight]:
    queries, values = mla.heads * (mla.nope_dim + mla.rope_dim), mla.heads * mla.value_dim
    yield _projection(
        "in_proj",
        "mla",
        _whole("q_a_proj", mla.query_rank, hidden) if mla.query_rank else _by_rows("q_proj", queries, hidden),
        _whole("kv_a_proj_with_mqa", mla.row_width, hidden),
        *([_by_rows("g_proj", values, hidden)] if mla.output_gate else []),
    )
    if mla.query_rank:
        yield _weight("query_norm", "mla", _whole("q_a_layernorm", mla.query_rank))
        yield _projection("query_up", "mla", _by_rows("q_b_proj", queries, mla.query_rank))
    yield _weight("latent_norm", "mla", _whole("kv_a_layernorm", mla.latent))
    yield _weight("kv_up", "mla", _by_rows("kv_b_proj", mla.heads * mla.nope_dim + values, mla.latent))
    yield _projection("out_proj", "mla", _by_columns("o_proj", hidden, values))


def feed_forward_weights(part: Part, hidden: int, width: int) -> Iterator[Weight]:
    yield _projection("gate_up", part, _by_rows("gate_proj", width, hidden), _by_rows("up_proj", width, hidden))
    yield _projection("down", part, _by_columns("down_proj", hidden, width))


def _moe(config: ModelConfig) -> Iterator[Weight]:
    moe, hidden = config.moe, config.hidden
    yield _weight("router", "moe", _whole("gate", moe.experts, hidden))
    yield _weight("router_bias", "moe", Stored("gate.e_score_correction_bias", (moe.experts,), "float32"))
    # The router stays apart, since its product alone is not rounded.
    joined = [_whole("routed_expert_down_proj", moe.latent, hidden)] if moe.latent else []
    if width := moe.shared_experts * moe.width:
        joined += [_by_rows(f"shared_experts.{name}_proj", width, hidden) for name in ("gate", "up")]
        yield _projection("shared_down", "moe", _by_columns("shared_experts.down_proj", hidden, width))
    if joined:
        yield _projection("in_proj", "moe", *joined)
    if moe.latent:
        if moe.latent_norm:
            yield _weight("latent_norm", "moe", _whole("routed_expert_norm", moe.latent))
        yield _projection("latent_up", "moe", _whole("routed_expert_up_proj", hidden, moe.latent))
    yield from _under("experts.", "experts.{expert}.", _routed_experts(config))


def _routed_experts(config: ModelConfig) -> Iterator[Weight]:
    moe, hidden = config.moe, config.expert_hidden
    # (suffix of our name, the checkpoint's name, dtype, inputs that one entry covers)
    arrays: list[tuple[str, str, Dtype, int]] = (
        [("", "weight_packed", "uint8", 2), ("_scales", "weight_scale", "uint8", MXFP4_GROUP)]
        if moe.mxfp4
        else [("", "weight", "bfloat16", 1)]
    )
    granule = MXFP4_GROUP if moe.mxfp4 else 1  # a share of the width keeps its scales to itself
    for suffix, stored, dtype, inputs in arrays:
        gate, up = (Stored(f"{w}.{stored}", (moe.width, hidden // inputs), dtype, 0, granule) for w in ("w1", "w3"))
        down = Stored(f"w2.{stored}", (hidden, moe.width // inputs), dtype, 1, granule // inputs)
        yield Weight(f"gate_up{suffix}", "routed experts", (gate, up), moe.experts)
        yield Weight(f"down{suffix}", "routed experts", (down,), moe.experts)


def _vision(vision: VisionConfig | None, text_hidden: int) -> Iterator[Weight]:
    """Whole on every rank, under the checkpoint's own names."""
    if vision is None:
        return
    hidden, merged = vision.hidden, vision.hidden * vision.merged_patches
    shapes: dict[str, tuple[int, ...]] = {
        "vision_tower.patch_embed.proj": (hidden, 3, vision.patch_size, vision.patch_size),
        "vision_tower.patch_embed.pos_emb": (*vision.position_grid, hidden),
        "vision_tower.encoder.final_layernorm": (hidden,),
        "mm_projector.proj.0": (merged, merged),
        "mm_projector.proj.2": (text_hidden, merged),
        "mm_projector.post_norm": (text_hidden,),
    }
    block = {
        "norm0": (hidden,),
        "wqkv": (3 * vision.qkv_width, hidden),
        "wo": (hidden, vision.qkv_width),
        "norm1": (hidden,),
        "mlp.fc0": (vision.mlp_width, hidden),
        "mlp.fc1": (hidden, vision.mlp_width),
    }
    for index in range(vision.layers):
        shapes |= {f"vision_tower.encoder.blocks.{index}.{name}": shape for name, shape in block.items()}
    for module, shape in shapes.items():
        yield _weight(module, "vision", _whole(module, *shape))
