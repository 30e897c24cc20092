"""This module reads an exported checkpoint back into the trainable model."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from kimi_launch.workers.spec.model_config import read_config
from kimi_launch.workers.spec.weights.checkpoint import LONE_FILE
from training import mxfp4
from training.model import TrainableK3


@torch.no_grad()
def read_model(folder: Path, dtype: torch.dtype) -> TrainableK3:
    model = TrainableK3(read_config(folder), dtype, seed=0)
    tensors = {
        name.removeprefix(model.config.tensor_prefix).removesuffix(".weight"): tensor
        for name, tensor in load_file(folder / LONE_FILE).items()
    }
    for name, parameter in model.parameters.items():
        block, stacked, matrix = name.partition(".experts.")
        if not stacked:
            parameter.copy_(tensors[name])
            continue
        for expert, weight in enumerate(parameter):
            module = f"{block}.experts.{expert}.{matrix}"
            weight.copy_(mxfp4.unpack(tensors[f"{module}.weight_packed"], tensors[f"{module}.weight_scale"]))
    return model
