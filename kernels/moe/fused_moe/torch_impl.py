"""The torch version of the fused MoE unpacks FP4 a few experts at a time, and never keeps the result."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.dense.linear import linear
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, SortedPairs
from kimi_launch.kernels.moe.fused_moe.cpu_panels import in_panels
from kimi_launch.kernels.moe.fused_moe.mxfp8 import round_to_mxfp8

UNPACKED_VALUES = 2**18  # at a time on a CPU, or one expert's, so that they are used while in its cache
UNROUTED_EXPERTS = 8  # at a time on other devices


def experts(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: ExpertMatrices,
    down: ExpertMatrices,
    activation: Activation,
    *,
    first: int = 0,
    num_experts: int | None = None,
    order: SortedPairs | None = None,
    out: Tensor | None = None,
    fp8_activations: bool = False,
) -> Tensor:
    def activate(both: Tensor) -> Tensor:
        return round_to_mxfp8(activation(both)) if fp8_activations else activation(both)

    rows = round_to_mxfp8(x) if fp8_activations else x
    if down.values.dim() == 4:
        total = in_panels(x, expert_ids.numpy() - first, weights, gate_up.values, down.values, activation)
    elif x.is_cpu:
        total = _routed_rows(rows, expert_ids, weights, gate_up, down, activate, first)
    else:
        total = _every_expert_on_every_token(rows, expert_ids - first, weights, gate_up, down, activate)
    return total.to(x.dtype) if out is None else out.copy_(total)


def _routed_rows(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: ExpertMatrices,
    down: ExpertMatrices,
    activation: Callable[[Tensor], Tensor],
    first: int,
) -> Tensor:
    # The routing is small, and numpy's calls cost a fraction of torch's.
    ids = expert_ids.numpy() - first
    here = (ids >= 0) & (ids < down.values.shape[0])
    if not here.any():
        return torch.zeros_like(x)
    order = ids[here].argsort(kind="stable")
    counts = np.bincount(ids[here])
    active, runs = counts.nonzero()[0].tolist(), counts[counts > 0].tolist()

    rows = x.index_select(0, torch.from_numpy(here.nonzero()[0][order]))
    hidden = activation(_grouped_linear(rows, gate_up, active, runs))
    results = _grouped_linear(hidden, down, active, runs).float()
    rows_of_token, taken = torch.from_numpy(order.argsort()), here.sum(axis=1)
    firsts, shares = torch.from_numpy(taken.cumsum() - taken), torch.from_numpy(weights.numpy()[here])
    return F.embedding_bag(rows_of_token, results, firsts, mode="sum", per_sample_weights=shares)


def _grouped_linear(rows: Tensor, matrices: ExpertMatrices, active: list[int], runs: list[int]) -> Tensor:
    """Multiplies each run of rows by its `active` expert's matrix."""
    if matrices.format == "plain":
        chosen = (matrices.values[expert] for expert in active)
    else:
        batches = torch.tensor(active).split(max(1, UNPACKED_VALUES // (2 * matrices.values[0].numel())))
        chosen = (matrix for batch in batches for matrix in unpack(matrices, batch, rows.dtype))
    products = zip(rows.split_with_sizes(runs), chosen, active, strict=True)
    return torch.cat([_scaled(linear(run, matrix), matrices, expert) for run, matrix, expert in products])


def _every_expert_on_every_token(
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: ExpertMatrices,
    down: ExpertMatrices,
    activation: Callable[[Tensor], Tensor],
) -> Tensor:
    """Spends arithmetic so as not to read the routing back from the device."""
    out = x.new_zeros(x.shape, dtype=torch.float32)
    for batch in torch.arange(len(down.values), device=x.device).split(UNROUTED_EXPERTS):
        shares = ((expert_ids == batch[:, None, None]) * weights).sum(dim=-1, keepdim=True)
        hidden = activation(_scaled(x @ unpack(gate_up, batch, x.dtype).mT, gate_up, batch))
        out += (_scaled(hidden @ unpack(down, batch, x.dtype).mT, down, batch) * shares).sum(dim=0)
    return out


def unpack(matrices: ExpertMatrices, which: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns some experts' [experts, out, in], without any global scale, so that BF16 holds them exactly."""
    values = matrices.values.index_select(0, which)
    if matrices.format == "plain":
        return values
    assert matrices.scales is not None
    pairs = _value_pairs(dtype, values.device).index_select(0, values.flatten().int())
    codes = matrices.scales.view(torch.uint8).index_select(0, which)
    scales = (codes.float() - 127).exp2_() if matrices.format == "mxfp4" else codes.view(torch.float8_e4m3fn)
    return pairs.view(dtype).view(*scales.shape, -1).mul_(scales.to(dtype)[..., None]).flatten(-2)


def _scaled(products: Tensor, matrices: ExpertMatrices, which: Tensor | int) -> Tensor:
    """Applies NVFP4's global scales in place, to one expert's [rows, out] or to [experts, rows, out]."""
    if matrices.format == "nvfp4":
        assert matrices.global_scales is not None
        scales = matrices.global_scales[which]
        products.unflatten(-1, (scales.shape[-1], -1)).mul_(scales[..., None, :, None])
    return products


@cache
def _value_pairs(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns each byte's two values packed in one integer, which makes the look-up a flat gather."""
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=dtype)
    nibbles, byte = torch.cat([magnitudes, -magnitudes]), torch.arange(256)
    pairs = torch.stack([nibbles[byte % 16], nibbles[byte // 16]], dim=1)
    return pairs.view(torch.int64 if dtype.itemsize == 4 else torch.int32).squeeze(1).to(device)
