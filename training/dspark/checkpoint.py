"""The drafter's folder is written and read in DSpark's published format."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from kimi_launch.workers.spec.weights.checkpoint import LONE_FILE
from training.dspark.model import CONFIDENCE_BIAS, TrainableDSpark
from training.dspark.shape import drafter_config
from training.export import write_json, write_tensors
from training.model import TrainableK3


@torch.no_grad()
def write_drafter(drafter: TrainableDSpark, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    write_json(drafter_config(), folder / "config.json")
    tensors = drafter.parameters | {"embed_tokens": drafter.embedding}
    write_tensors({_stored_name(name): tensor.bfloat16() for name, tensor in tensors.items()}, folder)


@torch.no_grad()
def read_drafter(folder: Path, target: TrainableK3) -> TrainableDSpark:
    drafter, tensors = TrainableDSpark(target, seed=0), load_file(folder / LONE_FILE)
    for name, parameter in drafter.parameters.items():
        parameter.copy_(tensors[_stored_name(name)])
    return drafter


def _stored_name(name: str) -> str:
    return name if name == CONFIDENCE_BIAS else f"{name}.weight"
