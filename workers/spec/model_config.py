"""This module reads a checkpoint's `config.json` strictly: no shape is guessed, and other designs are refused."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal

from kimi_launch.workers.spec.config_file import ConfigSection, parse_config_file, read_json_object
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.quantisation import QUANT_CONFIG_FILE, Layers, Quantisation, read_quantisation
from kimi_launch.workers.spec.weight_formats import MXFP4, PLAIN, ExpertFormat, LayerFormats

K3 = "KimiK3ForConditionalGeneration"
K31 = "KimiK31ForConditionalGeneration"
KIMI_LINEAR = "KimiLinearForCausalLM"

LayerKind = Literal["kda", "mla"]

# Settings that select another design, with the values that mean ours. An absent key means ours too.
_FIXED_SETTINGS: dict[str, tuple[tuple[Any, ...], str]] = {
    "num_expert_group": ((1, None), "routing by expert group"),
    "topk_group": ((1, None), "routing by expert group"),
    "moe_router_activation_func": (("sigmoid",), "a router other than sigmoid"),
    "moe_layer_freq": ((1,), "dense layers between expert layers"),
    "tie_word_embeddings": ((False, None), "an LM head tied to the embedding"),
    "attention_bias": ((False, None), "attention with biases"),
}
_FIXED_VISION_SETTINGS = {
    "activation_func": "gelu_pytorch_tanh",
    "attn_bias": False,
    "linear_bias": False,
    "mm_projector_type": "patchmergerv2",
    "norm_type": "rmsnorm",
    "patch_embed_proj_bias": False,
    "pos_emb_interpolation_mode": "bilinear",
}
_FIXED_DSA_SETTINGS: dict[str, tuple[Any, str]] = {
    "index_rope_dim": (0, "an indexer with rotary keys"),
    "index_k_norm_type": ("layernorm", "another norm of the indexer's keys"),
    "index_topk_freq": (1, "sharing one layer's choice with others"),
}
# The first has no effect while every layer chooses, and the recipe decides what the second would.
_UNUSED_DSA_SETTINGS = ("index_skip_topk_offset", "indexer_use_fp8")
_SPARSE_ATTENTION_WORDS = ("index_", "indexer", "sparse_att", "dsa_")


@dataclass(frozen=True, kw_only=True)
class KdaConfig:
    """This config gives the shapes of the KDA layers, under the keys of the checkpoint's `linear_attn_config`."""

    num_heads: int
    head_dim: int
    short_conv_kernel_size: int
    gate_lower_bound: float | None
    use_full_rank_gate: bool


@dataclass(frozen=True, kw_only=True)
class MlaConfig:
    """This config gives the shapes of the MLA layers, of the target or of a drafter."""

    num_attention_heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    mla_use_output_gate: bool
    sliding_window: int | None = None  # tokens that a query looks back over; None: all
    non_causal_multi_token_decode: bool = False  # a step's tokens all see each other, as a parallel drafter's do

    @property
    def row_width(self) -> int:
        return self.kv_lora_rank + self.qk_rope_head_dim

    @staticmethod
    def read(text: ConfigSection) -> "MlaConfig":
        heads = text.size("num_attention_heads")
        if text.optional_size("num_key_value_heads") not in (None, heads):
            raise text.unsupported("num_key_value_heads", "grouped-query attention")
        return MlaConfig(
            num_attention_heads=heads,
            q_lora_rank=text.optional_size("q_lora_rank"),
            kv_lora_rank=text.size("kv_lora_rank"),
            qk_nope_head_dim=text.size("qk_nope_head_dim"),
            qk_rope_head_dim=text.size("qk_rope_head_dim"),
            v_head_dim=text.size("v_head_dim"),
            mla_use_output_gate=text.flag("mla_use_output_gate"),
        )


@dataclass(frozen=True, kw_only=True)
class DsaConfig:
    """This config gives the shapes of the indexer that each MLA layer has under sparse attention (DSA)."""

    index_topk: int
    index_num_heads: int
    index_head_dim: int


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    """This config gives the shapes of the MoE layers, and how their router weighs the experts."""

    num_experts: int
    num_experts_per_token: int
    moe_intermediate_size: int
    num_shared_experts: int
    routed_expert_hidden_size: int | None  # the narrower space that the routed experts work in
    latent_moe_use_norm: bool
    moe_renormalize: bool
    routed_scaling_factor: float
    expert_format: ExpertFormat = PLAIN

    @property
    def mxfp4(self) -> bool:
        return self.expert_format == MXFP4


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    """This config gives the shapes of the vision tower and its projector."""

    vt_num_hidden_layers: int
    vt_hidden_size: int
    vt_num_attention_heads: int
    qkv_hidden_size: int
    vt_intermediate_size: int
    patch_size: int
    position_grid: tuple[int, int]
    merge_kernel_size: int  # patches along each side of a token
    projector_ln_eps: float
    media_placeholder_token_id: int  # the token that holds a feature's place in a prompt

    @property
    def merged_patches(self) -> int:
        return self.merge_kernel_size**2

    @property
    def token_side(self) -> int:
        """Returns the side, in pixels, of the square of an image that becomes one token."""
        return self.merge_kernel_size * self.patch_size


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The model config describes the whole, unsplit model. Most fields have the checkpoint's own key names."""

    architecture: str
    dtype: str | None
    hidden_size: int
    vocab_size: int
    max_position_embeddings: int
    rms_norm_eps: float
    layer_types: tuple[LayerKind, ...]
    first_k_dense_replace: int
    intermediate_size: int
    situ_caps: tuple[float, float] | None  # None: SiLU
    attn_res_block_size: int | None  # layers between block residuals; None: no attention residuals
    kda: KdaConfig
    mla: MlaConfig
    moe: MoeConfig
    vision: VisionConfig | None
    dsa: DsaConfig | None = None
    projection_formats: tuple[LayerFormats, ...] = ()  # of each layer; empty if no projection is quantised

    @property
    def is_k3_family(self) -> bool:
        """Tells whether the checkpoint is laid out as K3's and K3.1's are, and not as Kimi-Linear's."""
        return self.architecture != KIMI_LINEAR

    @property
    def tensor_prefix(self) -> str:
        return "language_model." if self.is_k3_family else ""

    @property
    def layer_prefix(self) -> str:
        """Returns how the name of a layer's tensor starts, up to the layer's number."""
        return f"{self.tensor_prefix}model.layers."

    @property
    def quantisation(self) -> Quantisation:
        return Quantisation(self.moe.expert_format, self.projection_formats)

    @property
    def expert_hidden_size(self) -> int:
        return self.moe.routed_expert_hidden_size or self.hidden_size

    @property
    def num_block_residuals(self) -> int:
        return math.ceil(len(self.layer_types) / self.attn_res_block_size) if self.attn_res_block_size else 0

    def layer_kind(self, index: int) -> tuple[LayerKind, bool, LayerFormats]:
        """Returns a layer's kind of attention, whether its feed-forward block is dense, and its FP8 formats."""
        formats = self.projection_formats[index] if self.projection_formats else ()
        return self.layer_types[index], index < self.first_k_dense_replace, formats

    def first_layers(self, count: int | None) -> "ModelConfig":
        return replace(self, layer_types=self.layer_types[:count], projection_formats=self.projection_formats[:count])


def read_config(folder: Path) -> ModelConfig:
    path = folder / QUANT_CONFIG_FILE
    return parse_config_file(
        folder, lambda top: parse_config(top.values, read_json_object(path) if path.exists() else None)
    )


def parse_config(values: Mapping[str, Any], quant_config: Mapping[str, Any] | None = None) -> ModelConfig:
    """Takes the contents of `config.json`, and of `hf_quant_config.json` if there is one."""
    top = ConfigSection(values)
    if values.get("architectures") not in ([K3], [K31], [KIMI_LINEAR]):
        raise top.unsupported("architectures", f"an architecture other than {K3}, {K31} or {KIMI_LINEAR}")
    architecture = values["architectures"][0]
    text = top if architecture == KIMI_LINEAR else top.section("text_config")
    linear = text.section("linear_attn_config")
    for section in (top, text, linear):
        _refuse_other_designs(section, known="dsa_config" if architecture == K31 and section is text else None)
    dtypes = (section.values.get(key) for section in (text, top) for key in ("dtype", "torch_dtype"))
    config = ModelConfig(
        architecture=architecture,
        dtype=next(filter(None, dtypes), None),
        hidden_size=text.size("hidden_size"),
        vocab_size=text.size("vocab_size"),
        max_position_embeddings=_max_positions(text),
        rms_norm_eps=text.number("rms_norm_eps"),
        layer_types=_layer_kinds(text.size("num_hidden_layers"), linear),
        first_k_dense_replace=text.size("first_k_dense_replace", least=0),
        intermediate_size=text.size("intermediate_size"),
        situ_caps=_situ_caps(text),
        attn_res_block_size=text.optional_size("attn_res_block_size"),
        kda=_kda(linear),
        mla=_mla(text),
        moe=_moe(text),
        vision=_vision(top) if top.has("vision_config") else None,
        dsa=_dsa(text) if architecture == K31 else None,
    )
    declarations = [each.section("quantization_config") for each in (top, text) if each.has("quantization_config")]
    if quant_config is not None:
        file = ConfigSection(quant_config, f"{QUANT_CONFIG_FILE}'s ")
        declarations.insert(0, file.section("quantization") if file.has("quantization") else file)
    return _quantised(config, declarations)


def _quantised(config: ModelConfig, declarations: list[ConfigSection]) -> ModelConfig:
    layers = Layers(config.layer_prefix, len(config.layer_types), config.first_k_dense_replace)
    experts, projections = read_quantisation(declarations, layers)
    if config.moe.moe_intermediate_size % experts.granule or config.expert_hidden_size % experts.granule:
        raise LaunchError(
            f"{experts.name.upper()} experts are {config.expert_hidden_size} by {config.moe.moe_intermediate_size} "
            f"(moe_intermediate_size); both must be multiples of {experts.granule}"
        )
    return replace(config, moe=replace(config.moe, expert_format=experts), projection_formats=projections)


def _refuse_other_designs(section: ConfigSection, known: str | None) -> None:
    for key, value in section.values.items():
        if key in _FIXED_SETTINGS and value not in _FIXED_SETTINGS[key][0]:
            raise section.unsupported(key, _FIXED_SETTINGS[key][1])
        if value and key != known and any(word in key for word in _SPARSE_ATTENTION_WORDS):
            raise section.unsupported(key, f"sparse attention other than by {K31}'s text_config.dsa_config")


def _max_positions(text: ConfigSection) -> int:
    if not text.has("max_position_embeddings") and text.has("model_max_length"):
        return text.size("model_max_length")
    return text.size("max_position_embeddings")


def _layer_kinds(count: int, linear: ConfigSection) -> tuple[LayerKind, ...]:
    mla, kda = linear.sizes("full_attn_layers"), linear.sizes("kda_layers")
    if len(mla) + len(kda) != count or sorted(mla + kda) != list(range(1, count + 1)):
        raise LaunchError(
            f"{linear.path}full_attn_layers and kda_layers must between them name each layer "
            f"from 1 to {count} (num_hidden_layers) once"
        )
    return tuple("mla" if number in mla else "kda" for number in range(1, count + 1))


def _situ_caps(text: ConfigSection) -> tuple[float, float] | None:
    match text.values.get("hidden_act"):
        case "silu":
            return None
        case "situ":
            return text.number("activation_situ_beta"), text.number("activation_situ_linear_beta")
    raise text.unsupported("hidden_act", "an activation other than silu or situ")


def _kda(linear: ConfigSection) -> KdaConfig:
    return KdaConfig(
        num_heads=linear.size("num_heads"),
        head_dim=linear.size("head_dim"),
        short_conv_kernel_size=linear.size("short_conv_kernel_size", least=2),
        gate_lower_bound=linear.number("gate_lower_bound", -1) if linear.has("gate_lower_bound") else None,
        use_full_rank_gate=linear.flag("use_full_rank_gate"),
    )


def _mla(text: ConfigSection) -> MlaConfig:
    if not text.flag("mla_use_nope"):
        raise text.unsupported("mla_use_nope", "rotary MLA")
    return MlaConfig.read(text)


def _dsa(text: ConfigSection) -> DsaConfig:
    dsa = text.section("dsa_config")
    for key, (ours, feature) in _FIXED_DSA_SETTINGS.items():
        if key not in dsa.values:
            raise dsa.wrong(key, json.dumps(ours))
        if type(dsa.values[key]) is not type(ours) or dsa.values[key] != ours:
            raise dsa.unsupported(key, feature)
    sizes = [field.name for field in fields(DsaConfig)]
    if unknown := dsa.values.keys() - {*sizes, *_FIXED_DSA_SETTINGS, *_UNUSED_DSA_SETTINGS, "dsa_layers"}:
        raise dsa.unsupported(min(unknown), "an indexer with this setting")
    if sorted(dsa.sizes("dsa_layers")) != sorted(text.section("linear_attn_config").sizes("full_attn_layers")):
        raise dsa.unsupported("dsa_layers", "an indexer on other layers than all of full_attn_layers")
    if not text.has("q_lora_rank"):
        raise text.wrong("q_lora_rank", "a whole number, since the indexer's queries come from that projection")
    if dsa.size("index_topk") > (positions := _max_positions(text)):
        raise dsa.wrong("index_topk", f"at most the model's {positions:,} positions")
    return DsaConfig(**{key: dsa.size(key) for key in sizes})


def _moe(text: ConfigSection) -> MoeConfig:
    experts, chosen = text.size("num_experts"), text.size("num_experts_per_token")
    if chosen > experts:
        raise text.wrong("num_experts_per_token", f"at most num_experts ({experts})")
    latent = text.optional_size("routed_expert_hidden_size")
    return MoeConfig(
        num_experts=experts,
        num_experts_per_token=chosen,
        moe_intermediate_size=text.size("moe_intermediate_size"),
        num_shared_experts=text.size("num_shared_experts", least=0),
        routed_expert_hidden_size=latent,
        latent_moe_use_norm=latent is not None and text.flag("latent_moe_use_norm"),
        moe_renormalize=text.flag("moe_renormalize", required=True),
        routed_scaling_factor=text.number("routed_scaling_factor"),
    )


def _vision(top: ConfigSection) -> VisionConfig:
    vision = top.section("vision_config")
    for key, ours in _FIXED_VISION_SETTINGS.items():
        if vision.has(key) and vision.values[key] != ours:
            raise vision.unsupported(key, "another design of vision tower")
    heads, merge = vision.size("vt_num_attention_heads"), vision.sizes("merge_kernel_size")
    if vision.size("qkv_hidden_size") % (4 * heads):  # a head turns pairs by column and by row
        raise vision.wrong("qkv_hidden_size", f"a multiple of 4 for each of the {heads} heads")
    if len(merge) != 2 or not 0 < merge[0] == merge[1]:
        raise vision.wrong("merge_kernel_size", "the two equal sides of a square")
    return VisionConfig(
        vt_num_hidden_layers=vision.size("vt_num_hidden_layers"),
        vt_hidden_size=vision.size("vt_hidden_size"),
        vt_num_attention_heads=heads,
        qkv_hidden_size=vision.size("qkv_hidden_size"),
        vt_intermediate_size=vision.size("vt_intermediate_size"),
        patch_size=vision.size("patch_size"),
        position_grid=(vision.size("init_pos_emb_height"), vision.size("init_pos_emb_width")),
        merge_kernel_size=merge[0],
        projector_ln_eps=vision.number("projector_ln_eps") if vision.has("projector_ln_eps") else 1e-5,
        media_placeholder_token_id=top.size("media_placeholder_token_id", least=0),
    )
