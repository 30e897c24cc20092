"""Checkpoints in other weight formats: random ones, and `mini-k3` recoded as NVIDIA's converter would recode it."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

LAYERS = "language_model.model.layers."
KDA = ("q_proj", "k_proj", "v_proj", "g_proj", "g_a_proj", "g_b_proj", "b_proj", "f_a_proj", "o_proj")
ATTENTION = (*KDA, "f_b_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj")
SHARED = tuple(f"block_sparse_moe.shared_experts.{name}_proj" for name in ("gate", "up", "down"))
COMPRESSED_NVFP4 = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "config_groups": {
        "group_0": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 16, "strategy": "tensor_group"}}
    },
}
FORMATS = ("block FP8", "MXFP8", "compressed-tensors")


def manifest(config, projections=None):
    """ModelOpt's `quantization`, with its aliases. `projections` is "block FP8" as for K3, or "MXFP8" as for K3.1."""
    text, algorithms = config["text_config"], {}
    for index in range(text["num_hidden_layers"]):
        modules = {}
        if index >= text["first_k_dense_replace"]:
            modules["block_sparse_moe.experts"] = modules["mlp.experts"] = "NVFP4"
            modules |= dict.fromkeys(SHARED if projections == "MXFP8" else (), "MXFP8")
        if projections == "block FP8":
            modules |= {f"self_attn.{name}": "FP8_PB_WO" for name in (*ATTENTION, "fused_qkv_a_proj")}
        elif projections == "MXFP8" and index + 1 in text["linear_attn_config"]["kda_layers"]:
            modules |= {f"self_attn.{name}": "MXFP8" for name in (*KDA, "in_proj_qkvgfab")}
        for prefix in (LAYERS, "model.layers.", "layers."):
            algorithms |= {f"{prefix}{index}.{module}": algorithm for module, algorithm in modules.items()}
    return {
        "quant_algo": "MIXED_PRECISION",
        "kv_cache_quant_algo": None,
        "group_size": 16,
        "quantized_layers": {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()},
        "exclude_modules": ["*block_sparse_moe.gate*", "*layernorm*", "language_model.lm_head", "vision_tower*"],
    }


def unquantised(config):
    text = {key: value for key, value in config["text_config"].items() if key != "quantization_config"}
    return {key: value for key, value in config.items() if key != "quantization_config"} | {"text_config": text}


def in_format(config, name):
    """Returns a K3 or K3.1 config for `write_random_checkpoint`, with NVFP4 experts, in one of `FORMATS`."""
    declared = COMPRESSED_NVFP4 if name == "compressed-tensors" else manifest(config, name)
    return unquantised(config) | {"quantization_config": declared}


def in_random_format(chance, config):
    """Leaves half of the configs, and all of Kimi-Linear's, as they are."""
    name = chance.choice([None] * len(FORMATS) + list(FORMATS))
    return in_format(config, name) if name and "text_config" in config else config


def recode_to_nvfp4(source, folder, *, compressed_tensors=False):
    """Writes an MXFP4 checkpoint's own values as NVFP4. ModelOpt's declares that only in `hf_quant_config.json`."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    tensors = {name: t for path in source.glob("*.safetensors") for name, t in load_file(path).items()}
    for expert in [name.removesuffix("w1.weight_packed") for name in tensors if name.endswith("w1.weight_packed")]:
        for matrices in (("w1", "w3"), ("w2",)):
            exponents = {expert + name: tensors[f"{expert}{name}.weight_scale"].double() - 127 for name in matrices}
            largest = max(each.max() for each in exponents.values())
            for module, own in exponents.items():
                assert largest - own.min() <= 17, "the converter would requantise this block"
                scales = (2 ** (own - largest + 8)).repeat_interleave(2, dim=1)
                tensors[f"{module}.weight_scale"] = scales.to(torch.float8_e4m3fn)
                if compressed_tensors:
                    tensors[f"{module}.weight_global_scale"] = (2 ** (8 - largest)).float().reshape(1)
                    tensors[f"{module}.input_global_scale"] = torch.ones(1)
                else:
                    tensors[f"{module}.weight"] = tensors.pop(f"{module}.weight_packed")
                    tensors[f"{module}.weight_scale_2"] = (2 ** (largest - 8)).float()
                    tensors[f"{module}.input_scale"] = torch.ones(())
    save_file(tensors, folder / "model.safetensors")
    config = unquantised(json.loads((source / "config.json").read_text()))
    if compressed_tensors:
        config["text_config"]["quantization_config"] = COMPRESSED_NVFP4
    else:
        declared = {"producer": {"name": "modelopt"}, "quantization": manifest(config)}
        (folder / "hf_quant_config.json").write_text(json.dumps(declared))
    (folder / "config.json").write_text(json.dumps(config))
    return folder
