"""The Numba version of the fused MoE sorts the pairs by expert, and reads plain or MXFP4 weights as they lie."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.cpu.tape import on_host
from kimi_launch.kernels.common.jit.language import WIDE, Pointer, full_wide, load_wide, row, store
from kimi_launch.kernels.common.jit.launch import Kernel
from kimi_launch.kernels.common.numba_product import GROUP_ROWS, as_operands, product
from kimi_launch.kernels.dense.gated_activation.numba_impl import gated_activation
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, SortedPairs, torch_impl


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
    if fp8_activations or down.format == "nvfp4":
        inputs = x, expert_ids, weights, gate_up, down, activation
        return on_host(torch_impl.experts, *inputs, first=first, out=out, fp8_activations=fp8_activations)
    (tokens, top_k), held = expert_ids.shape, down.values.shape[0]
    rows = tokens * min(top_k, held)  # at most, since a token has each expert once
    groups = expert_ids.new_empty(min(rows, held) + rows // GROUP_ROWS, 3)
    token_of_row, row_of_pair = expert_ids.new_empty(rows), expert_ids.new_empty(tokens, top_k)
    tables = expert_ids.new_empty(held), groups, token_of_row, row_of_pair
    _sort_pairs(1, expert_ids, *tables, tokens, top_k, first, held, groups.shape[0], rows)

    hidden = _grouped_product(as_operands(x, token_of_row), gate_up, groups, x.dtype)
    hidden = as_operands(gated_activation(hidden, activation, token_of_row))
    results = _grouped_product(hidden, down, groups, x.dtype)
    out = x.new_empty(x.shape) if out is None else out
    _combine(tokens, results, row_of_pair, weights, out, top_k, x.shape[1])
    return out


def _grouped_product(rows: Tensor, matrices: ExpertMatrices, groups: Tensor, dtype: torch.dtype) -> Tensor:
    out = rows.new_empty(rows.shape[0], matrices.values.shape[1], dtype=dtype)
    scales = None if matrices.scales is None else matrices.scales.flatten(0, 1)
    return product(rows, matrices.values.flatten(0, 1), out, scales=scales, groups=groups, dtype=dtype)


@Kernel
def _sort_pairs(
    task: int,
    expert_ids: Pointer,
    places: Pointer,
    groups: Pointer,
    token_of_row: Pointer,
    row_of_pair: Pointer,
    tokens: int,
    top_k: int,
    first: int,
    held: int,
    most_groups: int,
    most_rows: int,
) -> None:
    """This is a counting sort. Spare groups are empty, and spare rows and other ranks' pairs get -1."""
    for expert in range(held):
        places[expert] = 0
    for token in range(tokens):
        for choice in range(top_k):
            expert = row(expert_ids, token)[choice] - first
            if 0 <= expert < held:
                places[expert] += 1
    used_groups = used_rows = 0
    for expert in range(held):
        end = min(used_rows + places[expert], most_rows)
        for start in range(used_rows, end, GROUP_ROWS):
            group = row(groups, used_groups)
            group[0], group[1], group[2] = expert, start, min(GROUP_ROWS, end - start)
            used_groups += 1
        places[expert], used_rows = used_rows, end
    for spare in range(used_groups, most_groups):
        row(groups, spare)[2] = 0
    for spare in range(used_rows, most_rows):
        token_of_row[spare] = -1
    for token in range(tokens):
        for choice in range(top_k):
            expert, place = row(expert_ids, token)[choice] - first, -1
            if 0 <= expert < held and places[expert] < most_rows:
                place = places[expert]
                token_of_row[place], places[expert] = token, place + 1
            row(row_of_pair, token)[choice] = place


@Kernel
def _combine(
    token: int, results: Pointer, row_of_pair: Pointer, weights: Pointer, out: Pointer, top_k: int, hidden: int
) -> None:
    for at in range(0, hidden, WIDE):
        sums = full_wide(0.0)
        for choice in range(top_k):
            place = row(row_of_pair, token)[choice]
            if place >= 0:
                sums = sums + load_wide(row(results, place) + at, hidden - at) * row(weights, token)[choice]
        store(row(out, token) + at, sums, hidden - at)
