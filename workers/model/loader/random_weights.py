"""This module makes seeded random weights, for `load_format: dummy` and for generated checkpoints.

A tensor's values depend on its name alone, so every layout holds the same model.
"""

import json
import math
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from kimi_launch.kernels.registry.support import MXFP4_GROUP
from kimi_launch.workers.model.loader import ProgressCallback
from kimi_launch.workers.model.loader.quantising import fill_in_fp8
from kimi_launch.workers.model.weights import Weights, WeightShard, torch_dtype
from kimi_launch.workers.spec.model_config import parse_config
from kimi_launch.workers.spec.weights.checkpoint import LONE_FILE
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights
from kimi_launch.workers.spec.weights.tensors import CheckpointTensor

_MXFP4_RMS = 2.9  # of the 16 values that a nibble can mean
_BLOCK_OUTPUTS = (".o_proj.weight", ".down_proj.weight", ".w2.weight", ".routed_expert_up_proj.weight")


def random_tensor(name: str, stored: CheckpointTensor, device: torch.device) -> Tensor:
    """Returns a checkpoint tensor's values, scaled so that activations keep their size from layer to layer."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.empty(stored.stored_shape, dtype=torch_dtype(stored.dtype), device=device)
    if name.endswith("weight_packed"):
        return values.random_(0, 256, generator=generator)
    if name.endswith("weight_scale"):
        exponent = 127 - round(math.log2(_MXFP4_RMS * math.sqrt(stored.shape[1] * MXFP4_GROUP)))
        return values.random_(exponent - 1, exponent + 2, generator=generator)
    if name.endswith("dt_bias"):
        return values.normal_(-3.0, 1.0, generator=generator)  # so that states remember tens of tokens
    if len(stored.shape) == 1:
        return values.normal_(1.0 if name.endswith(".weight") else 0.0, 0.1, generator=generator)
    spread = 1.0 if "embed_tokens" in name else math.prod(stored.shape[1:]) ** -0.5
    return values.normal_(0.0, spread, generator=generator)


def fill_randomly(weights: Weights, progress: ProgressCallback) -> None:
    for share in weights.shares():
        _fill_share(share)
        progress(share.nbytes)
    for _, target in weights.scales():
        progress(target.fill_(1.0).nbytes)


def _fill_share(share: WeightShard) -> None:
    whole = random_tensor(share.name, share.stored, share.target.device)
    if share.row_scales is None:
        share.fill((whole.flatten() if share.stored.published_shape else whole)[share.bounds])
    else:
        fill_in_fp8(share, share.row_scales, lambda rows: whole[rows])


def write_random_checkpoint(config: Mapping[str, Any], folder: Path, *, calm: bool = False) -> None:
    """Writes a small model in the published on-disk format, from the contents of its `config.json`.

    A deep random model turns any change of rounding into another answer. In a `calm` one, each router's biases
    are further apart than its scores can be, and each block's output is damped by the root of the depth. A
    fault recurs in every layer, and so keeps its size.
    """
    model = parse_config(config)
    tensors = {
        name: random_tensor(name, stored, torch.device("cpu"))
        for weight in checkpoint_weights(model)
        for name, stored in weight.stored_tensors()
    }
    if calm:
        damping = len(model.layer_types) ** -0.5
        tensors |= {name: weight * damping for name, weight in tensors.items() if name.endswith(_BLOCK_OUTPUTS)}
        tensors |= {name: 2.0 * bias.argsort() for name, bias in tensors.items() if name.endswith("correction_bias")}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    save_file(tensors, folder / LONE_FILE, metadata={"format": "pt"})
