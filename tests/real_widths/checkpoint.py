"""Writes the checkpoint: one layer of each kind, with seeded random weights, in shards with an index."""

import json
import shutil
import sys

import torch
from safetensors.torch import save_file

from kimi_launch.workers.model.loader.random_weights import random_tensor
from kimi_launch.workers.spec.model_config import parse_config
from kimi_launch.workers.spec.weights.checkpoint import INDEX_FILE
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights
from tests.support.configs import golden_config, layer_pattern
from tests.support.golden import K3_SHAPES, MODELS

SMALL_FILES = ("generation_config.json", "preprocessor_config.json", "tiktoken.model", "tokenizer_config.json")


def two_layers(**text):
    """Returns mini-k3's config with `text` in it, cut to a dense KDA layer and an MLA layer with experts."""
    config = golden_config("mini-k3", **text)
    text = config["text_config"]
    text |= layer_pattern("km", **text["linear_attn_config"])
    config["vision_config"]["text_hidden_size"] = text["hidden_size"]
    return config


def real_width_config(experts):
    """Only the depth, the number of experts, the vocabulary and the vision tower are smaller than K3's."""
    k3 = json.loads((K3_SHAPES / "config.json").read_text())["text_config"]
    del k3["vocab_size"], k3["quantization_config"]  # mini-k3's are those of its tokenizer, and the published form
    k3 |= {"num_experts": experts, "num_experts_per_token": min(k3["num_experts_per_token"], experts // 2)}
    return two_layers(**k3, num_key_value_heads=k3["num_attention_heads"])


def holds_checkpoint(folder, config):
    """The index is written last, so a folder that has one is whole."""
    return (folder / INDEX_FILE).exists() and json.loads((folder / "config.json").read_text()) == config


def write_checkpoint(config, folder):
    """Each part of the model gets a shard, so that only one of them is in memory at a time."""
    parts, index, total_size = {}, {}, 0
    for weight in checkpoint_weights(parse_config(config)):
        parts.setdefault(weight.part, {}).update(weight.stored_tensors())
    folder.mkdir(parents=True, exist_ok=True)
    for number, stored in enumerate(parts.values(), 1):
        print(f"writing shard {number} of {len(parts)}", file=sys.stderr)
        file = f"model-{number:05}-of-{len(parts):06}.safetensors"
        tensors = {name: random_tensor(name, each, torch.device("cpu")) for name, each in stored.items()}
        save_file(tensors, folder / file, metadata={"format": "pt"})
        index |= dict.fromkeys(tensors, file)
        total_size += sum(tensor.nbytes for tensor in tensors.values())
    for name in SMALL_FILES:
        shutil.copyfile(MODELS["mini-k3"] / name, folder / name)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": total_size}, "weight_map": index}))
