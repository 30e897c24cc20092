"""The inventory states every tensor's name, shape, dtype and split once.

The loader, the checkpoint's verification and writer, and the memory budget all read this. A matrix is [out, in], so one
that is split `_by_rows` is column-parallel in vLLM's terms, and one split `_by_columns` is row-parallel. Norms, the
router, the latent projections and the low-rank `*_a_proj` are copied to every rank, which leaves a TEP layer with two
all-reduces.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from kimi_launch.workers.spec.model_config import DsaConfig, MlaConfig, ModelConfig, VisionConfig
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.stage import Stage
from kimi_launch.workers.spec.weight_formats import ExpertArray, LayerFormats
from kimi_launch.workers.spec.weights.tensors import CheckpointTensor, Dtype, Part, Scale, Weight

# These name an FP8 cache's scale under `self_attn.`, as llm-compressor, ModelOpt, vLLM and its older releases do.
ROW_SCALE_NAMES = ("k_scale", "k_proj.k_scale", "attn.k_scale", "mla_attn.mla_attn.k_scale", "kv_scale")
# These are stored beside it, and have no use: keys and values share one row, and queries are not quantised.
UNUSED_SCALE_NAMES = ("v_scale", "v_proj.v_scale", "attn.v_scale", "mla_attn.mla_attn.v_scale", "q_scale")


@lru_cache(maxsize=4)
def text_weights(config: ModelConfig) -> tuple[Weight, ...]:
    """Returns the language model's weights, as a rank holds them."""
    return tuple(_text_weights(Stage.whole(config)))


def checkpoint_weights(config: ModelConfig) -> list[Weight]:
    """Returns all that a checkpoint stores, the vision tower included."""
    return [*text_weights(config), *_vision(config.vision, config.hidden_size)]


def stage_weights(stage: Stage) -> list[Weight]:
    """Returns those of the target's weights that the ranks of a stage hold."""
    if stage.is_first and stage.is_last:
        return checkpoint_weights(stage.model)
    return [*_text_weights(stage), *_tower(stage)]


@lru_cache(maxsize=256)
def rank_weights_by_part(
    config: ModelConfig, parallel_config: ParallelConfig, dtype: Dtype, fp8_weights: bool, stage: Stage | None = None
) -> Mapping[Part, int]:
    parts: Counter[Part] = Counter()
    for weight, count in distinct_weights(config, stage):
        parts[weight.part] += count * weight.held_bytes(parallel_config, dtype, fp8_weights)
    return parts


def rank_weights_bytes(
    config: ModelConfig,
    parallel_config: ParallelConfig,
    dtype: Dtype,
    fp8_weights: bool = False,
    stage: Stage | None = None,
) -> int:
    return sum(rank_weights_by_part(config, parallel_config, dtype, fp8_weights, stage).values())


@lru_cache(maxsize=16)
def distinct_weights(config: ModelConfig, stage: Stage | None = None) -> tuple[tuple[Weight, int], ...]:
    """Returns one of each weight that the layers of the model or of a stage have alike, with their number.

    Preflight sizes many layouts from these.
    """
    stage = stage or Stage.whole(config)
    alike = Counter(config.layer_kind(index) for index in stage.layers)
    layered = ((weight, count) for kind, count in alike.items() for weight in _layer(config, *kind))
    return (*((weight, 1) for weight in (*_outside_layers(stage), *_tower(stage))), *layered)


def _text_weights(stage: Stage) -> Iterator[Weight]:
    config = stage.model
    yield from _under("", config.tensor_prefix, _outside_layers(stage))
    for index in stage.layers:
        stored_prefix = f"{config.layer_prefix}{index}."
        yield from _under(f"layers.{index}.", stored_prefix, _layer(config, *config.layer_kind(index)))


def _outside_layers(stage: Stage) -> Iterator[Weight]:
    config = stage.model
    if stage.has_embedding:
        yield _weight("embed", "other", _by_rows("model.embed_tokens", config.vocab_size, config.hidden_size))
    if stage.is_last:
        yield _weight("lm_head", "other", _by_rows("lm_head", config.vocab_size, config.hidden_size))
        yield from _block_input(config, "output.", norm="model.norm", mix="model.output_attn_res")


def _tower(stage: Stage) -> Iterator[Weight]:
    return _vision(stage.model.vision if stage.is_first else None, stage.model.hidden_size)


def _weight(name: str, part: Part, *sources: CheckpointTensor) -> Weight:
    return Weight(name, part, sources)


def _projection(name: str, part: Part, *sources: CheckpointTensor, is_sliced: bool = False) -> Weight:
    """Returns a matrix that a layer only ever multiplies by, and whose product may be a little off."""
    return Weight(name, part, sources, fp8_capable=True, is_sliced=is_sliced)


def _under(held_prefix: str, stored_prefix: str, weights: Iterable[Weight]) -> list[Weight]:
    return [weight.under(held_prefix, stored_prefix) for weight in weights]


def _whole(module: str, *shape: int) -> CheckpointTensor:
    return CheckpointTensor(f"{module}.weight", shape)


def _by_rows(module: str, rows: int, columns: int) -> CheckpointTensor:
    return CheckpointTensor(f"{module}.weight", (rows, columns), axis=0)


def _by_columns(module: str, rows: int, columns: int) -> CheckpointTensor:
    return CheckpointTensor(f"{module}.weight", (rows, columns), axis=1)


def _layer(config: ModelConfig, attention: str, is_dense: bool, formats: LayerFormats) -> Iterator[Weight]:
    by_name = {f"{module}.weight": fp8_format for module, fp8_format in formats}
    for weight in _layer_weights(config, attention, is_dense):
        sources = (each.stored_in(by_name[each.name]) if each.name in by_name else each for each in weight.sources)
        yield replace(weight, sources=tuple(sources)) if by_name else weight


def _layer_weights(config: ModelConfig, attention: str, is_dense: bool) -> Iterator[Weight]:
    yield from _block_input(config, "attention_input.", norm="input_layernorm", mix="self_attention_res")
    yield from _under("attention.", "self_attn.", _kda(config) if attention == "kda" else _mla(config))
    yield from _block_input(config, "ffn_input.", norm="post_attention_layernorm", mix="mlp_res")
    if is_dense:
        yield from _under("ffn.", "mlp.", feed_forward_weights("other", config.hidden_size, config.intermediate_size))
    else:
        yield from _under("ffn.", "block_sparse_moe.", _moe(config))


def _block_input(config: ModelConfig, prefix: str, *, norm: str, mix: str) -> Iterator[Weight]:
    yield _weight(f"{prefix}norm", "other", _whole(norm, config.hidden_size))
    if config.attn_res_block_size:
        yield _weight(f"{prefix}mix_norm", "other", _whole(f"{mix}_norm", config.hidden_size))
        yield _weight(f"{prefix}mix_proj", "other", _whole(f"{mix}_proj", 1, config.hidden_size))


def _kda(config: ModelConfig) -> Iterator[Weight]:
    kda, hidden = config.kda, config.hidden_size
    width = kda.num_heads * kda.head_dim
    yield _projection(
        "in_proj",
        "kda",
        *(_by_rows(f"{name}_proj", width, hidden) for name in "qkv"),
        _by_rows("g_proj", width, hidden) if kda.use_full_rank_gate else _whole("g_a_proj", kda.head_dim, hidden),
        _whole("f_a_proj", kda.head_dim, hidden),
        # A rank's 6 heads would leave the output's rows unaligned, and cuBLAS without its fast kernels.
        CheckpointTensor("b_proj.weight", (kda.num_heads, hidden), axis=0, alignment=16),
    )
    yield _projection("decay_up", "kda", _by_rows("f_b_proj", width, kda.head_dim))
    if not kda.use_full_rank_gate:
        yield _projection("gate_up", "kda", _by_rows("g_b_proj", width, kda.head_dim))
    convolutions = (
        CheckpointTensor(f"{n}_conv1d.weight", (width, 1, kda.short_conv_kernel_size), "float32", axis=0) for n in "qkv"
    )
    yield _weight("conv", "kda", *convolutions)
    published = (max(kda.num_heads, kda.head_dim),) if config.is_k3_family else (1, 1, kda.num_heads, 1)
    yield _weight(
        "a_log", "kda", CheckpointTensor("A_log", (kda.num_heads,), "float32", axis=0, published_shape=published)
    )
    yield _weight("dt_bias", "kda", CheckpointTensor("dt_bias", (width,), "float32", axis=0))
    yield _weight("out_norm", "kda", CheckpointTensor("o_norm.weight", (kda.head_dim,), "float32"))
    yield _projection("out_proj", "kda", _by_columns("o_proj", hidden, width))


def _mla(config: ModelConfig) -> Iterator[Weight]:
    yield from mla_weights(config.mla, config.hidden_size)
    yield _weight("row_scale", "mla", Scale(ROW_SCALE_NAMES[0], other_names=ROW_SCALE_NAMES[1:]))
    if config.dsa:
        yield from _under("indexer.", "indexer.", _indexer(config, config.dsa))


def _indexer(config: ModelConfig, dsa: DsaConfig) -> Iterator[Weight]:
    """Every rank holds these whole. `fp8_weights` leaves them alone, since a small error would change a choice."""
    heads, dim, hidden = dsa.index_num_heads, dsa.index_head_dim, config.hidden_size
    yield _weight("in_proj", "mla", _whole("wk", dim, hidden), _whole("weights_proj", heads, hidden))
    yield _weight("query_up", "mla", _whole("wq_b", heads * dim, config.mla.q_lora_rank or 0))
    yield _weight("key_norm", "mla", _whole("k_norm", dim))
    yield _weight("key_bias", "mla", CheckpointTensor("k_norm.bias", (dim,)))


def mla_weights(mla: MlaConfig, hidden: int) -> Iterator[Weight]:
    queries, values = (
        mla.num_attention_heads * (mla.qk_nope_head_dim + mla.qk_rope_head_dim),
        mla.num_attention_heads * mla.v_head_dim,
    )
    yield _projection(
        "in_proj",
        "mla",
        _whole("q_a_proj", mla.q_lora_rank, hidden) if mla.q_lora_rank else _by_rows("q_proj", queries, hidden),
        _whole("kv_a_proj_with_mqa", mla.row_width, hidden),
        *([_by_rows("g_proj", values, hidden)] if mla.mla_use_output_gate else []),
    )
    if mla.q_lora_rank:
        yield _weight("query_norm", "mla", _whole("q_a_layernorm", mla.q_lora_rank))
        yield _projection("query_up", "mla", _by_rows("q_b_proj", queries, mla.q_lora_rank))
    yield _weight("latent_norm", "mla", _whole("kv_a_layernorm", mla.kv_lora_rank))
    yield _weight(
        "kv_up", "mla", _by_rows("kv_b_proj", mla.num_attention_heads * mla.qk_nope_head_dim + values, mla.kv_lora_rank)
    )
    yield _projection("out_proj", "mla", _by_columns("o_proj", hidden, values))


def feed_forward_weights(part: Part, hidden: int, width: int) -> Iterator[Weight]:
    yield _projection("gate_up", part, _by_rows("gate_proj", width, hidden), _by_rows("up_proj", width, hidden))
    yield _projection("down", part, _by_columns("down_proj", hidden, width))


def _moe(config: ModelConfig) -> Iterator[Weight]:
    moe, hidden = config.moe, config.hidden_size
    yield _weight("router", "moe", _whole("gate", moe.num_experts, hidden))
    yield _weight("router_bias", "moe", CheckpointTensor("gate.e_score_correction_bias", (moe.num_experts,), "float32"))
    # The router stays apart, since its product alone is not rounded.
    joined = (
        [_whole("routed_expert_down_proj", moe.routed_expert_hidden_size, hidden)]
        if moe.routed_expert_hidden_size
        else []
    )
    if width := moe.num_shared_experts * moe.moe_intermediate_size:
        joined += [_by_rows(f"shared_experts.{name}_proj", width, hidden) for name in ("gate", "up")]
        yield _projection("shared_down", "moe", _by_columns("shared_experts.down_proj", hidden, width))
    if joined:
        yield _projection("in_proj", "moe", *joined, is_sliced=bool(moe.routed_expert_hidden_size))
    if moe.routed_expert_hidden_size:
        if moe.latent_moe_use_norm:
            yield _weight("latent_norm", "moe", _whole("routed_expert_norm", moe.routed_expert_hidden_size))
        up = _whole("routed_expert_up_proj", hidden, moe.routed_expert_hidden_size)
        yield _projection("latent_up", "moe", up, is_sliced=True)
    yield from _under("experts.", "experts.{expert}.", _routed_experts(config))


def _routed_experts(config: ModelConfig) -> Iterator[Weight]:
    moe, hidden = config.moe, config.expert_hidden_size
    width, granule = moe.moe_intermediate_size, moe.expert_format.granule
    for array in moe.expert_format.arrays:
        gate, up = (_expert_tensor(array, matrix, (width, hidden), 0, granule) for matrix in ("w1", "w3"))
        down = _expert_tensor(array, "w2", (hidden, width), 1, granule)
        yield Weight(f"gate_up{array.held_suffix}", "routed experts", (gate, up), moe.num_experts)
        yield Weight(f"down{array.held_suffix}", "routed experts", (down,), moe.num_experts)


def _expert_tensor(
    array: ExpertArray, matrix: str, shape: tuple[int, int], axis: int, granule: int
) -> CheckpointTensor:
    """Ranks split the matrix's `axis` in whole granules, so that a share of the width keeps its scales to itself."""
    name = f"{matrix}.{array.stored_name}"
    if array.inputs is None:
        return CheckpointTensor(name, (1,), array.dtype, published_shape=(), encoding=array.encoding)
    entries = shape[0], shape[1] // array.inputs
    granule = granule // array.inputs if axis else granule
    return CheckpointTensor(name, entries, array.dtype, axis, granule, encoding=array.encoding)


def _vision(vision: VisionConfig | None, text_hidden: int) -> Iterator[Weight]:
    """Yields the tower's weights, which each rank of the first stage holds whole, under the checkpoint's own names."""
    if vision is None:
        return
    hidden, merged = vision.vt_hidden_size, vision.vt_hidden_size * vision.merged_patches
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
        "wqkv": (3 * vision.qkv_hidden_size, hidden),
        "wo": (hidden, vision.qkv_hidden_size),
        "norm1": (hidden,),
        "mlp.fc0": (vision.vt_intermediate_size, hidden),
        "mlp.fc1": (hidden, vision.vt_intermediate_size),
    }
    for index in range(vision.vt_num_hidden_layers):
        shapes |= {f"vision_tower.encoder.blocks.{index}.{name}": shape for name, shape in block.items()}
    for module, shape in shapes.items():
        yield _weight(module, "vision", _whole(module, *shape))
