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

from kimi_launch.kernels.registry.expert_kernels import NVFP4_GROUP
from kimi_launch.kernels.registry.support import MXFP4_GROUP
from kimi_launch.workers.model.loader import ProgressCallback
from kimi_launch.workers.model.loader.fp8_formats import Fp8Rows, fill_from_fp8
from kimi_launch.workers.model.loader.quantising import fill_in_fp8
from kimi_launch.workers.model.weights import Weights, WeightShard, torch_dtype
from kimi_launch.workers.spec.model_config import parse_config
from kimi_launch.workers.spec.weights.checkpoint import LONE_FILE
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights
from kimi_launch.workers.spec.weights.tensors import CheckpointTensor

_FP4_RMS = 2.9  # of the 16 values that a nibble can mean
_E4M3_SHIFT = 6  # Values in e4m3 are drawn larger by this power of two, and their scales take it back.
_BLOCK_OUTPUTS = (".o_proj.weight", ".down_proj.weight", ".w2.weight", ".routed_expert_up_proj.weight")


def random_tensor(name: str, stored: CheckpointTensor, device: torch.device) -> Tensor:
    """Returns a checkpoint tensor's values, scaled so that activations keep their size from layer to layer."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    dtype = torch_dtype(stored.dtype)
    drawn_in = torch.bfloat16 if dtype == torch.float8_e4m3fn else dtype
    values = torch.empty(stored.stored_shape, dtype=drawn_in, device=device)
    gain = 2.0**_E4M3_SHIFT
    match stored.encoding:
        case "float":
            return _draw_plain(name, stored, values, generator)
        case "fp4 pairs":
            return values.random_(0, 256, generator=generator)
        case "mxfp4 exponents":
            exponent = 127 - round(math.log2(_FP4_RMS * math.sqrt(stored.shape[1] * MXFP4_GROUP)))
            return values.random_(exponent - 1, exponent + 2, generator=generator)
        case "mxfp8 exponents":
            return values.random_(126 - _E4M3_SHIFT, 129 - _E4M3_SHIFT, generator=generator)
        case "fp8 values":
            return values.normal_(0.0, gain * stored.shape[1] ** -0.5, generator=generator).to(dtype)
        case "nvfp4 scales":
            size = gain / (_FP4_RMS * math.sqrt(stored.shape[1] * NVFP4_GROUP))
        case "fp8 scales" | "global scale":
            size = 1 / gain
        case "global divisor":
            size = gain
    return values.uniform_(size / 2, 3 * size / 2, generator=generator).to(dtype)


def _draw_plain(name: str, stored: CheckpointTensor, values: Tensor, generator: torch.Generator) -> Tensor:
    if name.endswith("dt_bias"):
        return values.normal_(-3.0, 1.0, generator=generator)  # so that states remember tens of tokens
    if len(stored.shape) == 1:
        return values.normal_(1.0 if name.endswith(".weight") else 0.0, 0.1, generator=generator)
    spread = 1.0 if "embed_tokens" in name else math.prod(stored.shape[1:]) ** -0.5
    return values.normal_(0.0, spread, generator=generator)


def fill_randomly(weights: Weights, progress: ProgressCallback) -> None:
    for share in weights.shares():
        fill_share_randomly(share)
        progress(share.nbytes)
    for _, target in weights.scales():
        progress(target.fill_(1.0).nbytes)


def fill_share_randomly(share: WeightShard) -> None:
    stored, device = share.stored, share.target.device
    if any(bound.start == bound.stop for bound in share.bounds):
        share.fill_padding()
        return
    whole = random_tensor(share.name, stored, device)
    if stored.format and (tiles := stored.tile_scales):
        rows, scales = share.bounds[0], random_tensor(tiles.name, tiles, device).view(tiles.shape)
        share.fill_padding()
        own_scales = scales[rows.start // stored.format.tile[0] :]
        fill_from_fp8(share, Fp8Rows(stored.format, rows.start, whole[rows], own_scales))
    elif share.row_scales is not None:
        fill_in_fp8(share, share.row_scales, lambda rows: whole[rows])
    else:
        share.fill((whole if stored.published_shape is None else whole.flatten())[share.bounds])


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
        tensors |= {
            name: (each.float() * damping).to(each.dtype)
            for name, each in tensors.items()
            if name.endswith(_BLOCK_OUTPUTS) and each.is_floating_point()
        }
        tensors |= {name: 2.0 * bias.argsort() for name, bias in tensors.items() if name.endswith("correction_bias")}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    save_file(tensors, folder / LONE_FILE, metadata={"format": "pt"})
