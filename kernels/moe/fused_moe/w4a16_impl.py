"""This version of the fused MoE runs FlashInfer's kernel for 56 of K3's experts on Hopper, on the checkpoint's layout.

The kernel has SiTU's caps built in, and adds each token's results with atomics, in no fixed order.
"""

from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, SortedPairs
from kimi_launch.kernels.moe.fused_moe.flashinfer_pieces import in_pieces
from kimi_launch.kernels.registry.expert_kernels import W4A16
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module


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
    moe = flashinfer_module("fused_moe.w4a16_mxfp4_moe").w4a16_mxfp4_latent_routed_moe
    matrices = gate_up.values, gate_up.scales, down.values, down.scales

    def launch(rows: Tensor, ids: Tensor, shares: Tensor, sums: Tensor) -> None:
        # It skips any id outside 0 to 55. Its default backend would turn to a slow one in torch, and say nothing.
        moe(rows, *matrices, ids - first, shares, out=sums, backend="specialized")

    return in_pieces(launch, W4A16.most_tokens, x, expert_ids, weights, out)
