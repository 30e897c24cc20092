"""A checkpoint's `config.json`, read strictly: no shape is guessed, and other designs are refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from kimi_launch.kernels.registry.support import MXFP4_GROUP
from kimi_launch.workers.spec.config_file import ConfigSection, parse_config_file
from kimi_launch.workers.spec.errors import LaunchError

K3 = "KimiK3ForConditionalGeneration"
KIMI_LINEAR = "KimiLinearForCausalLM"
MXFP4_FORMAT = "mxfp4-pack-quantized"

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
_SPARSE_ATTENTION_WORDS = ("index_", "indexer", "sparse_att", "dsa_")


@dataclass(frozen=True, kw_only=True)
class KdaConfig:
    heads: int
    head_dim: int
    conv_taps: int
    gate_lower_bound: float | None
    full_rank_gate: bool


@dataclass(frozen=True, kw_only=True)
class MlaConfig:
    heads: int
    query_rank: int | None
    latent: int
    nope_dim: int
    rope_dim: int
    value_dim: int
    output_gate: bool
    window: int | None = None  # tokens that a query looks back over; None: all
    non_causal_multi_token_decode: bool = False  # a step's tokens all see each other, as a parallel drafter's do

    @property
    def row_width(self) -> int:
        return self.latent + self.rope_dim

    @staticmethod
    def read(text: ConfigSection) -> "MlaConfig":
        heads = text.size("num_attention_heads")
        if text.optional_size("num_key_value_heads") not in (None, heads):
            raise text.unsupported("num_key_value_heads", "grouped-query attention")
        return MlaConfig(
            heads=heads,
            query_rank=text.optional_size("q_lora_rank"),
            latent=text.size("kv_lora_rank"),
            nope_dim=text.size("qk_nope_head_dim"),
            rope_dim=text.size("qk_rope_head_dim"),
            value_dim=text.size("v_head_dim"),
            output_gate=text.flag("mla_use_output_gate"),
        )


@dataclass(frozen=True, kw_only=True)
class MoeConfig:
    experts: int
    chosen: int
    width: int
    shared_experts: int
    latent: int | None  # the narrower space that the routed experts work in
    latent_norm: bool
    renormalize: bool
    scaling: float
    mxfp4: bool


@dataclass(frozen=True, kw_only=True)
class VisionConfig:
    layers: int
    hidden: int
    heads: int
    qkv_width: int
    mlp_width: int
    patch_size: int
    position_grid: tuple[int, int]
    merge: int  # patches along each side of a token
    projector_eps: float
    pad_id: int  # the token that holds a feature's place in a prompt

    @property
    def merged_patches(self) -> int:
        return self.merge**2

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.merge * self.patch_size


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    dtype: str | None
    hidden: int
    vocab: int
    max_positions: int
    eps: float
    layers: tuple[LayerKind, ...]
    dense_layers: int
    dense_width: int
    situ_caps: tuple[float, float] | None  # None: SiLU
    residual_block: int | None  # layers between attention-residual snapshots
    kda: KdaConfig
    mla: MlaConfig
    moe: MoeConfig
    vision: VisionConfig | None

    @property
    def tensor_prefix(self) -> str:
        return "language_model." if self.architecture == K3 else ""

    @property
    def expert_hidden(self) -> int:
        return self.moe.latent or self.hidden

    @property
    def bank_rows(self) -> int:
        return math.ceil(len(self.layers) / self.residual_block) if self.residual_block else 0

    def first_layers(self, count: int | None) -> "ModelConfig":
        return replace(self, layers=self.layers[:count])


def read_config(folder: Path) -> ModelConfig:
    return parse_config_file(folder, lambda top: parse_config(top.values))


def parse_config(values: Mapping[str, Any]) -> ModelConfig:
    top = ConfigSection(values)
    if values.get("architectures") not in ([K3], [KIMI_LINEAR]):
        raise top.unsupported("architectures", f"an architecture other than {K3} or {KIMI_LINEAR}")
    architecture = values["architectures"][0]
    text = top.section("text_config") if architecture == K3 else top
    linear = text.section("linear_attn_config")
    for section in (top, text, linear):
        _refuse_other_designs(section)
    dtypes = (section.values.get(key) for section in (text, top) for key in ("dtype", "torch_dtype"))
    config = ModelConfig(
        architecture=architecture,
        dtype=next(filter(None, dtypes), None),
        hidden=text.size("hidden_size"),
        vocab=text.size("vocab_size"),
        max_positions=_max_positions(text),
        eps=text.number("rms_norm_eps"),
        layers=_layer_kinds(text.size("num_hidden_layers"), linear),
        dense_layers=text.size("first_k_dense_replace", least=0),
        dense_width=text.size("intermediate_size"),
        situ_caps=_situ_caps(text),
        residual_block=text.optional_size("attn_res_block_size"),
        kda=_kda(linear),
        mla=_mla(text),
        moe=_moe(text, mxfp4=_is_mxfp4(text) | _is_mxfp4(top)),
        vision=_vision(top) if top.has("vision_config") else None,
    )
    if config.moe.mxfp4 and (config.moe.width % MXFP4_GROUP or config.expert_hidden % MXFP4_GROUP):
        raise LaunchError(
            f"MXFP4 experts are {config.expert_hidden} by {config.moe.width} (moe_intermediate_size); "
            f"both must be multiples of {MXFP4_GROUP}"
        )
    return config


def _refuse_other_designs(section: ConfigSection) -> None:
    for key, value in section.values.items():
        if key in _FIXED_SETTINGS and value not in _FIXED_SETTINGS[key][0]:
            raise section.unsupported(key, _FIXED_SETTINGS[key][1])
        if value and any(word in key for word in _SPARSE_ATTENTION_WORDS):
            raise section.unsupported(key, "sparse attention")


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
        heads=linear.size("num_heads"),
        head_dim=linear.size("head_dim"),
        conv_taps=linear.size("short_conv_kernel_size", least=2),
        gate_lower_bound=linear.number("gate_lower_bound", -1) if linear.has("gate_lower_bound") else None,
        full_rank_gate=linear.flag("use_full_rank_gate"),
    )


def _mla(text: ConfigSection) -> MlaConfig:
    if not text.flag("mla_use_nope"):
        raise text.unsupported("mla_use_nope", "rotary MLA")
    return MlaConfig.read(text)


def _moe(text: ConfigSection, *, mxfp4: bool) -> MoeConfig:
    experts, chosen = text.size("num_experts"), text.size("num_experts_per_token")
    if chosen > experts:
        raise text.wrong("num_experts_per_token", f"at most num_experts ({experts})")
    latent = text.optional_size("routed_expert_hidden_size")
    return MoeConfig(
        experts=experts,
        chosen=chosen,
        width=text.size("moe_intermediate_size"),
        shared_experts=text.size("num_shared_experts", least=0),
        latent=latent,
        latent_norm=latent is not None and text.flag("latent_moe_use_norm"),
        renormalize=text.flag("moe_renormalize", required=True),
        scaling=text.number("routed_scaling_factor"),
        mxfp4=mxfp4,
    )


def _is_mxfp4(parent: ConfigSection) -> bool:
    if not parent.has("quantization_config"):
        return False
    quantization = parent.section("quantization_config")
    if quantization.values.get("format") != MXFP4_FORMAT:
        key = next((key for key in ("format", "quant_algo", "quant_method") if quantization.has(key)), "format")
        raise quantization.unsupported(key, f"quantisation other than {MXFP4_FORMAT}")
    if quantization.has("config_groups"):
        groups = quantization.section("config_groups")
        for name in groups.values:
            weights = groups.section(name).section("weights")
            for key, ours in (("group_size", MXFP4_GROUP), ("num_bits", 4)):
                if weights.values.get(key, ours) != ours:
                    raise weights.unsupported(key, f"MXFP4 with a {key} other than {ours}")
    return True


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
        layers=vision.size("vt_num_hidden_layers"),
        hidden=vision.size("vt_hidden_size"),
        heads=heads,
        qkv_width=vision.size("qkv_hidden_size"),
        mlp_width=vision.size("vt_intermediate_size"),
        patch_size=vision.size("patch_size"),
        position_grid=(vision.size("init_pos_emb_height"), vision.size("init_pos_emb_width")),
        merge=merge[0],
        projector_eps=vision.number("projector_ln_eps") if vision.has("projector_ln_eps") else 1e-5,
        pad_id=top.size("media_placeholder_token_id", least=0),
    )
