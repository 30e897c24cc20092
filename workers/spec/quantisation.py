"""This module reads how a checkpoint is quantised, from compressed-tensors' or ModelOpt's declaration."""

import fnmatch
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kimi_launch.workers.spec.config_file import ConfigSection
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.weight_formats import (
    BLOCK_FP8,
    COMPRESSED_NVFP4,
    MODELOPT_NVFP4,
    MXFP4,
    MXFP8,
    PLAIN,
    ExpertFormat,
    Fp8Format,
    LayerFormats,
)

QUANT_CONFIG_FILE = "hf_quant_config.json"

_COMPRESSED_FORMATS = {"mxfp4-pack-quantized": MXFP4, "nvfp4-pack-quantized": COMPRESSED_NVFP4}
_MIXED = "MIXED_PRECISION"
_EXPERT_ALGORITHMS = dict.fromkeys(("NVFP4", "W4A16_NVFP4"), MODELOPT_NVFP4)  # They differ only in activations.
_PROJECTION_ALGORITHMS = {each.name: each for each in (BLOCK_FP8, MXFP8)}

# A manifest also has engines' aliases and fused names, which match no tensor and none of these.
_EXPERTS = re.compile(r"block_sparse_moe\.experts(\.\d+\.w[123])?")
_PROJECTION = re.compile(
    r"self_attn\.(([qkvgob]|[fgq]_[ab]|kv_b)_proj|kv_a_proj_with_mqa|indexer\.(wq_b|wk|weights_proj))"
    r"|(mlp|block_sparse_moe\.shared_experts)\.(gate|up|down)_proj"
    r"|block_sparse_moe\.(gate|routed_expert_(up|down)_proj)"
)
_OUTSIDE_LAYERS = re.compile(r"(language_model\.)?(lm_head|model\.embed_tokens)|(vision_tower|mm_projector)\..*")


class Quantisation(NamedTuple):
    """A quantisation gives the format of all routed experts, and those of each layer's projections."""

    experts: ExpertFormat = PLAIN
    projections: tuple[LayerFormats, ...] = ()  # empty if none is quantised


class Layers(NamedTuple):
    """These are the layers that a manifest may name."""

    prefix: str  # of their tensors' names, up to the layer's number
    total: int
    first_with_experts: int


def read_quantisation(declarations: Sequence[ConfigSection], layers: Layers) -> Quantisation:
    """Returns the first declaration that quantises anything, since converters may leave their source's behind."""
    found = [_modelopt(each, layers) if "quant_algo" in each.values else _compressed(each) for each in declarations]
    return next((each for each in found if each != Quantisation()), Quantisation())


def declaration_of(quantisation: Quantisation, prefix: str) -> dict[str, Any] | None:
    """Returns a `quantization_config` that reads as `quantisation`. `prefix` is that of `Layers`."""
    if quantisation == Quantisation():
        return None
    for name, experts in _COMPRESSED_FORMATS.items():
        if experts == quantisation.experts:
            return {"format": name}
    modules = {
        f"{prefix}{index}.{module}": each.name
        for index, formats in enumerate(quantisation.projections)
        for module, each in formats
    }
    if quantisation.experts == MODELOPT_NVFP4:
        modules[f"{prefix}*.block_sparse_moe.experts"] = "NVFP4"
    return {"quant_algo": _MIXED, "quantized_layers": {name: {"quant_algo": modules[name]} for name in sorted(modules)}}


def _compressed(declared: ConfigSection) -> Quantisation:
    """Takes it that only the routed experts are quantised. Verifying the checkpoint names any other."""
    groups = declared.section("config_groups") if declared.has("config_groups") else ConfigSection({})
    sections = [groups.section(name) for name in groups.values]
    naming = [each for each in (declared, *sections) if each.values.get("format") not in (None, "mixed-precision")]
    if not naming:
        key = "format" if declared.has("format") or not declared.has("quant_method") else "quant_method"
        raise declared.unsupported(key, "quantisation other than MXFP4 or NVFP4")
    for each in naming:
        if str(each.values["format"]) not in _COMPRESSED_FORMATS:
            raise each.unsupported("format", f"quantisation other than {' or '.join(_COMPRESSED_FORMATS)}")
        if each.values["format"] != naming[0].values["format"]:
            raise each.unsupported("format", f"a second format beside {naming[0].values['format']}")
    if declared.has("transform_config") and declared.values["transform_config"]:
        raise declared.unsupported("transform_config", "a transform of the weights, such as a rotation,")
    experts = _COMPRESSED_FORMATS[naming[0].values["format"]]
    for weights in (each.section("weights") for each in sections if each.has("weights")):
        for key, ours in (("group_size", experts.granule), ("num_bits", 4)):
            if weights.values.get(key, ours) != ours:
                raise weights.unsupported(key, f"{experts.name.upper()} with a {key} other than {ours}")
    return Quantisation(experts)


def _modelopt(declared: ConfigSection, layers: Layers) -> Quantisation:
    if not declared.has("quant_algo"):  # Only the KV cache has scales.
        return Quantisation()
    if declared.values["quant_algo"] != _MIXED:
        return Quantisation(_expert_format(declared))
    experts: dict[int, ExpertFormat] = {}
    projections: list[dict[str, Fp8Format]] = [{} for _ in range(layers.total)]
    for index, module, entry in _entries(declared, layers):
        if _EXPERTS.fullmatch(module):
            experts[index] = _expert_format(entry)
        elif _PROJECTION.fullmatch(module):
            projections[index][module] = _projection_format(entry)
    if experts and (plain := set(range(layers.first_with_experts, layers.total)) - experts.keys()):
        raise LaunchError(
            f"{declared.path}quantized_layers leaves out {layers.prefix}{min(plain)}.block_sparse_moe.experts; "
            "the routed experts of all layers must have one format"
        )
    if not experts and not any(projections):
        raise declared.wrong("quantized_layers", f"an object that names modules under {layers.prefix}")
    return Quantisation(
        next(iter(experts.values()), PLAIN),
        tuple(tuple(sorted(each.items())) for each in projections) if any(projections) else (),
    )


def _entries(declared: ConfigSection, layers: Layers) -> Iterator[tuple[int, str, ConfigSection]]:
    """Yields the layer, the name within it and the entry of each module that is listed and not excluded.

    In place of a layer's number, `*` stands for all. It keeps the package's copies of published configs short.
    """
    listed, excluded = declared.section("quantized_layers"), _exclusions(declared)
    in_layer = re.compile(rf"{re.escape(layers.prefix)}(\*|\d{{1,6}})\.(.*)")
    for name in listed.values:
        if _OUTSIDE_LAYERS.fullmatch(name) and not excluded.match(name):
            raise listed.unsupported(name, "a quantised embedding, LM head or vision tower")
        if match := in_layer.fullmatch(name):
            number, module = match.groups()
            for index in range(layers.total) if number == "*" else [int(number)]:
                if index < layers.total and not excluded.match(f"{layers.prefix}{index}.{module}"):
                    yield index, module, listed.section(name)


def _exclusions(declared: ConfigSection) -> re.Pattern[str]:
    """`hf_quant_config.json` has these globs as `exclude_modules`, and `config.json` as `ignore`."""
    key = "exclude_modules" if declared.has("exclude_modules") else "ignore"
    globs = declared.values.get(key) or []
    if not isinstance(globs, list) or not all(isinstance(glob, str) for glob in globs):
        raise declared.wrong(key, "a list of names")
    return re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")


def _expert_format(entry: ConfigSection) -> ExpertFormat:
    if (found := _EXPERT_ALGORITHMS.get(str(entry.values.get("quant_algo")))) is None:
        raise entry.unsupported("quant_algo", "quantisation of the routed experts other than NVFP4")
    _require_group_size(entry, found.granule)
    return found


def _projection_format(entry: ConfigSection) -> Fp8Format:
    if (found := _PROJECTION_ALGORITHMS.get(str(entry.values.get("quant_algo")))) is None:
        raise entry.unsupported(
            "quant_algo", f"quantisation of a projection other than {' or '.join(_PROJECTION_ALGORITHMS)}"
        )
    _require_group_size(entry, found.tile[1])
    return found


def _require_group_size(entry: ConfigSection, ours: int) -> None:
    if entry.values.get("group_size") not in (None, ours):
        raise entry.unsupported("group_size", f"{entry.values['quant_algo']} with a group_size other than {ours}")
