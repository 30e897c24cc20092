"""This version of the fused MoE runs FlashInfer's trtllm-gen kernels, on weights in `trtllm_gen_layout`.

FlashInfer's own choice of tiles takes every pair for this rank's. So its autotuner runs whenever a call is larger than
all before it, which ends with the warm-up's largest step.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache, partial

import torch
from torch import Tensor

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, SortedPairs
from kimi_launch.kernels.moe.fused_moe.flashinfer_pieces import in_pieces
from kimi_launch.kernels.registry.expert_kernels import TRTLLM_GEN
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module

logger = logging.getLogger(__name__)

SCALE_DTYPE = torch.float8_e4m3fn  # under which it takes the exponents' bytes
UNUSED = (  # FlashInfer gives these no default
    *("routing_bias", "n_group", "topk_group", "routed_scaling_factor", "gemm1_bias", "gemm1_clamp_limit"),
    *("gemm2_bias", "output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar"),
)

_tuned_tokens = Counter[Hashable]()  # for each shape, the most that the autotuner has covered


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
    assert gate_up.format == "mxfp4", "trtllm-gen is offered only for MXFP4"
    assert gate_up.scales is not None
    assert down.scales is not None
    enums, held = flashinfer_module("tllm_enums"), len(down.values)
    gate_cap, up_cap = _caps(activation, held, x.device)
    moe = partial(
        flashinfer_module("fused_moe.core").trtllm_fp4_block_scale_routed_moe,
        gemm1_weights=gate_up.values,
        gemm1_weights_scale=gate_up.scales.view(SCALE_DTYPE),
        gemm2_weights=down.values,
        gemm2_weights_scale=down.scales.view(SCALE_DTYPE),
        activation_type=(enums.ActivationType.Situ if activation.soft_caps else enums.ActivationType.Swiglu).value,
        gemm1_alpha=gate_cap,
        gemm1_beta=up_cap,
        num_experts=num_experts or first + held,
        top_k=expert_ids.shape[1],
        intermediate_size=gate_up.values.shape[1] // 2,
        local_expert_offset=first,
        local_num_experts=held,
        # With the ids and the weights given, this only picks the kernel that sorts them.
        routing_method_type=enums.RoutingMethodType.Renormalize.value,
        hidden_states_scale_layout=enums.SfLayout.layout_linear if fp8_activations else None,
        **dict.fromkeys(UNUSED),
    )
    shape = (gate_up.values.shape, num_experts, expert_ids.shape[1], activation, fp8_activations)

    def launch(rows: Tensor, ids: Tensor, shares: Tensor, sums: Tensor) -> None:
        values, scales = _in_mxfp8(rows) if fp8_activations else (rows, None)
        call = partial(moe, topk_ids=(ids, shares), hidden_states=values, hidden_states_scale=scales, output=sums)
        _autotune(call, shape, len(rows))
        call(tune_max_num_tokens=_tuned_tokens[shape])

    return in_pieces(launch, TRTLLM_GEN.most_tokens, x, expert_ids, weights, out)


@cache
def _caps(activation: Activation, held: int, device: torch.device) -> tuple[Tensor | None, ...]:
    """Returns SiTU's two caps for each expert. Left out, both would be 1."""
    if activation.soft_caps is None:
        return None, None
    return tuple(torch.full((held,), cap, dtype=torch.float32, device=device) for cap in activation.soft_caps)


def _in_mxfp8(rows: Tensor) -> tuple[Tensor, Tensor]:
    quantize = flashinfer_module("quantization.fp8_quantization").mxfp8_quantize
    values, scales = quantize(rows, is_sf_swizzled_layout=False)
    return values, scales.view(SCALE_DTYPE).view(len(rows), -1)


def _autotune(call: Callable[..., object], shape: Hashable, tokens: int) -> None:
    if tokens > _tuned_tokens[shape]:
        most = 1 << (tokens - 1).bit_length()
        logger.info("Autotuning %s's experts for up to %d tokens", TRTLLM_GEN.name, most)
        with flashinfer_module("autotuner").autotune():
            call(tune_max_num_tokens=most)
        _tuned_tokens[shape] = most
