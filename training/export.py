"""This module writes a checkpoint in K3's published format."""

import base64
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from kimi_launch.orchestrator.tokenizer.vocabulary import NAMES_FILE, RANKS_FILE
from kimi_launch.workers.model.loader.random_weights import random_tensor
from kimi_launch.workers.model.weights import torch_dtype
from kimi_launch.workers.spec.weights.checkpoint import LONE_FILE
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights
from training import mxfp4
from training.model import TrainableK3
from training.shape import nano_config, read_template, special_id


def write_tokenizer(ordinary: list[bytes], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(ordinary))
    (folder / RANKS_FILE).write_text("".join(lines))
    names = read_template(NAMES_FILE)
    added = names["added_tokens_decoder"]
    names["added_tokens_decoder"] = {str(special_id(int(token))): entry for token, entry in added.items()}
    write_json(names, folder / NAMES_FILE)


@torch.no_grad()
def write_model(model: TrainableK3, folder: Path) -> None:
    """The vision tower and its projector get seeded random weights."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(nano_config(), folder / "config.json")
    for name in ("generation_config.json", "preprocessor_config.json"):
        write_json(read_template(name), folder / name)
    trained = _trained_tensors(model)
    tensors = {
        name: random_tensor(name, stored, torch.device("cpu"))
        if weight.part == "vision"
        else trained[name.removeprefix(model.config.tensor_prefix).removesuffix(".weight")].to(
            torch_dtype(stored.dtype)
        )
        for weight in checkpoint_weights(model.config)
        for name, stored in weight.stored_tensors()
    }
    write_tensors(tensors, folder)


def write_tensors(tensors: dict[str, Tensor], folder: Path) -> None:
    # A server that has the old file mapped keeps reading it.
    draft = folder / f"{LONE_FILE}.partial"
    save_file(tensors, draft, metadata={"format": "pt"})
    draft.chmod(0o644)
    draft.replace(folder / LONE_FILE)


def _trained_tensors(model: TrainableK3) -> dict[str, Tensor]:
    tensors = {"lm_head": model.head()}
    for name, parameter in model.parameters.items():
        block, stacked, matrix = name.partition(".experts.")
        if not stacked:
            tensors[name] = parameter
            continue
        for expert, weight in enumerate(parameter):
            module = f"{block}.experts.{expert}.{matrix}"
            tensors[f"{module}.weight_packed"], tensors[f"{module}.weight_scale"] = mxfp4.pack(weight)
    return tensors


def write_json(document: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(document, indent=1) + "\n")
