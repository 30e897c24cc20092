"""This module runs large BF16 experts on a CPU that holds them as `panels`."""

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.cpu import panels
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices

# The library generates BF16 code for each new row count, so a long run is padded to a multiple of this.
ROW_STEP = 8 if panels.CPU_HAS_BF16 else 1
SUMMED_RUN = 7 if panels.CPU_HAS_BF16 else 12  # rows of one expert, up to which a call of its own would cost more


def arrange_in_panels(gate_up: ExpertMatrices, down: ExpertMatrices) -> None:
    """Re-orders the matrices in place, where it pays. Only the torch version of `experts` can read the result."""
    if gate_up.values.dim() == 3:
        first, second = panels.panel_width(gate_up.values), panels.panel_width(down.values)
        if first and second:
            panels.into_panels(gate_up.values, first)
            panels.into_panels(down.values, second)


def in_panels(
    x: Tensor, expert_ids: np.ndarray, weights: Tensor, gate_up: Tensor, down: Tensor, activation: Activation
) -> Tensor:
    """Computes what `experts` does, with ids counted from this rank's first expert."""
    (tokens, top_k), held = expert_ids.shape, down.shape[0]
    ids = expert_ids.ravel()
    here = (ids >= 0) & (ids < held)
    if tokens == 1 and here.all():
        hidden = activation(panels.chosen_products(x, gate_up, ids))
        return weights @ panels.chosen_products(hidden, down, ids).float()
    if not here.any():
        return torch.zeros_like(x)

    # The short runs come first, each expert's together so that its panels are still in the cache.
    pairs, ids = here.nonzero()[0], ids[here]
    counts = np.bincount(ids)
    long = counts > SUMMED_RUN
    sizes = np.where(long, -(-counts // ROW_STEP) * ROW_STEP, counts)
    sequence = long.argsort(kind="stable")
    expert_of_row = sequence.repeat(sizes[sequence])
    order = (ids + held * long[ids]).argsort(kind="stable")
    padding = (sizes - counts)[sequence]
    row_of_pair = np.empty_like(pairs)
    row_of_pair[order] = np.arange(len(pairs)) + (padding.cumsum() - padding).repeat(counts[sequence])
    token_of_row = np.zeros_like(expert_of_row)
    token_of_row[row_of_pair] = pairs // top_k
    summed = expert_of_row[: counts[~long].sum()]
    long_runs = [(int(expert), int(sizes[expert])) for expert in long.nonzero()[0]]

    rows = x.index_select(0, torch.from_numpy(token_of_row))
    results = _products(activation(_products(rows, gate_up, summed, long_runs)), down, summed, long_runs)
    bounds = torch.from_numpy(np.searchsorted(pairs, np.arange(tokens + 1) * top_k))
    shares = torch.from_numpy(weights.numpy().ravel()[pairs])
    return panels.sum_rows(results.float(), torch.from_numpy(row_of_pair), bounds, shares)


def _products(rows: Tensor, matrices: Tensor, summed: np.ndarray, long_runs: list[tuple[int, int]]) -> Tensor:
    if not long_runs:
        return panels.chosen_products(rows, matrices, summed)
    out, done = rows.new_empty(len(rows), matrices.shape[1] * matrices.shape[3]), len(summed)
    if done:
        out[:done] = panels.chosen_products(rows[:done], matrices, summed)
    for expert, size in long_runs:
        panels.product(rows[done : done + size], matrices[expert], out[done : done + size])
        done += size
    return out
