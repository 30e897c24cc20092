"""The judge's reading of a checkpoint's matrices, in FP64. It goes by the tensors alone, and reads no config."""

import re

import torch
from safetensors.torch import load_file

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
# Every e4m3 magnitude: the subnormals, then eight to each power of two. The last code is NaN.
FP8_VALUES = torch.tensor(
    [m * 2.0**-9 for m in range(8)] + [(8 + m) * 2.0 ** (e - 9) for e in range(15) for m in range(8)][:-1],
    dtype=torch.float64,
)
# What `fp8_weights` rounds, stated apart from the inventory, by the checkpoint's names.
ROUNDED = re.compile(
    r"layers\.\d+\.(self_attn\.(?!kv_b|indexer)|mlp\.|block_sparse_moe\.(shared|routed)_).*_proj\w*\.weight$"
)


def nearest_fp8(x):
    """Saturates at 448."""
    borders = ((FP8_VALUES[1:] + FP8_VALUES[:-1]) / 2).to(x.device)
    magnitude = x.double().abs().contiguous()
    below, above = torch.bucketize(magnitude, borders), torch.bucketize(magnitude, borders, right=True)
    return x.sign() * FP8_VALUES.to(x.device)[torch.where(below % 2 == 0, below, above)]  # a tie goes to the even code


def dequantised(matrix):
    scales = matrix.float().abs().amax(1, keepdim=True) / 448
    return (nearest_fp8(matrix.float() / scales) * scales).float()


def read_tensors(folder, fp8_weights=False):
    """Returns the tensors by their names without `language_model.`. `fp8_weights` leaves block FP8 as it is."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= {name.removeprefix("language_model."): t for name, t in load_file(path).items()}
    for name in filter(ROUNDED.search, list(tensors) if fp8_weights else []):
        if f"{name}_scale" not in tensors or tensors[f"{name}_scale"].dtype != torch.float32:
            tensors[name] = dequantised(read_weight(tensors, name.removesuffix(".weight")))
            tensors.pop(f"{name}_scale", None)
    return tensors


def read_weight(tensors, module):
    stored = tensors.get(f"{module}.weight_packed", tensors.get(f"{module}.weight"))
    if (scales := tensors.get(f"{module}.weight_scale")) is None:
        return tensors[f"{module}.weight"].double()
    if stored.dtype == torch.uint8:
        values = torch.stack([FP4_VALUES[stored.long() & 15], FP4_VALUES[stored.long() >> 4]], dim=2).flatten(1)
    else:
        values = stored.double()
    rows, columns = torch.arange(values.shape[0])[:, None], torch.arange(values.shape[1])
    if scales.dtype == torch.float32:  # block FP8
        return values * scales.double().view(-1, (len(columns) + 127) // 128)[rows // 128, columns // 128]
    if scales.dtype != torch.float8_e4m3fn:  # MXFP4 and MXFP8
        return values * 2 ** (scales.view(torch.uint8).double()[rows, columns // 32] - 127)
    values = values * scales.double()[rows, columns // 16]
    if f"{module}.weight_global_scale" in tensors:
        return values / tensors[f"{module}.weight_global_scale"].double()
    return values * tensors[f"{module}.weight_scale_2"].double()
