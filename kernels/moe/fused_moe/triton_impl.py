"""The Triton version of the fused MoE sorts the pairs, runs two grouped GEMMs, and sums each token's rows.

In a small step the second GEMM does that sum.

Every pair could be this rank's, though few are. So the workspace has room for somewhat more than the rank's share, and
one more launch takes whatever a lopsided routing brings beyond that.
"""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, SortedPairs
from kimi_launch.kernels.moe.fused_moe.triton_combine import combine, combining_gemm
from kimi_launch.kernels.moe.fused_moe.triton_gemm import choose_tiling, grouped_gemm
from kimi_launch.kernels.moe.fused_moe.triton_mxfp8 import Rows, quantise
from kimi_launch.kernels.moe.fused_moe.triton_overflow import add_overflow
from kimi_launch.kernels.moe.fused_moe.triton_sort import sort_pairs
from kimi_launch.kernels.registry.support import expert_workspace_rows
from kimi_launch.kernels.registry.tuning_file import MAX_COMBINED_TOKENS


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
    tokens, hidden = x.shape
    out = x.new_empty(tokens, hidden) if out is None else out
    if tokens == 0:
        return out
    held, width = len(gate_up.values), gate_up.values.shape[1] // 2
    pairs = expert_ids.numel()
    order = order or sort_pairs(expert_ids, held, first)

    rows = expert_workspace_rows(pairs, held, num_experts or held)
    inputs = quantise(x) if fp8_activations else Rows(x)
    activated, results = Rows.empty(x, rows, width, mxfp8=fp8_activations), x.new_empty(rows, hidden)
    tiling = choose_tiling(tokens, gate_up, inputs.values.dtype)
    grouped_gemm(inputs, gate_up, order, activated, tiling, activation)
    if tokens <= MAX_COMBINED_TOKENS:
        combining_gemm(activated, down, results, expert_ids, weights, order, first, out, tiling)
    else:
        grouped_gemm(activated, down, order, Rows(results), tiling)
        combine(results, expert_ids, weights, order, first, out)
    if rows < pairs:
        add_overflow(inputs, expert_ids, weights, gate_up, down, activation, order, first, activated, out, tiling)
    return out
