"""trtllm-gen's MXFP4 experts and the MXFP8 quantiser, done in torch, for `pretended_flashinfer`.

The launcher's arguments, checks and layout are restated from its C++. The rows' order comes from FlashInfer's Python.
"""

from collections import namedtuple
from contextlib import nullcontext
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import torch

from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from kimi_launch.kernels.moe.fused_moe.mxfp8 import round_to_mxfp8
from kimi_launch.kernels.moe.fused_moe.torch_impl import unpack

FP8 = torch.float8_e4m3fn
UNPACKED_IDS, SWIGLU, SITU, EPILOGUE_ROWS = 2, 3, 10, 128

Launch = namedtuple(
    "Launch",
    "mode logits ids weights routing_bias x x_scales w1 s1 b1 lora alpha beta limit w2 s2 b2 out1_scale gate_scale "
    "out2_scale token_scales num_experts top_k shared groups top_groups width first held scaling routing finalize pdl "
    "activation out",
)


def experts_kernels(record):
    """The autotuner needs a GPU, so each use of it only leaves a mark among the launches."""

    def launch(*arguments):
        record.launches.append("trtllm-gen")
        _experts(Launch(*arguments[: len(Launch._fields)]))
        return [arguments[len(Launch._fields) - 1]]

    core = import_module("flashinfer.fused_moe.core")
    native = Mock(trtllm_fp4_block_scale_moe=launch)
    operators = core._build_trtllm_moe_namespace(SimpleNamespace(build_and_load=lambda: native, get_library_paths=list))
    core.get_trtllm_moe_sm100_module = lambda: operators
    import_module("flashinfer.autotuner").autotune = lambda: nullcontext(record.launches.append("autotune"))
    quantization = import_module("flashinfer.quantization.fp8_quantization")
    quantization.get_mxfp8_quantization_sm100_module = lambda: SimpleNamespace(mxfp8_quantize_sm100=_quantize)


def _quantize(x, layout, alignment, pdl):
    assert (layout.name, x.dtype, x.is_contiguous()) == ("layout_linear", torch.bfloat16, True)
    runs = x.float().view(-1, 32)
    exponents = (runs.abs().amax(dim=1) / 448).log2().ceil().clamp(min=-127)
    return (runs / exponents.exp2()[:, None]).to(FP8).view(x.shape), (exponents + 127).to(torch.uint8)


def _experts(call):
    assert all(each.is_contiguous() for each in call if isinstance(each, torch.Tensor)), "it reads bare pointers"
    assert (call.mode, call.finalize) == (UNPACKED_IDS, True)
    assert (call.ids.dtype, call.weights.dtype, call.out.dtype) == (torch.int32, torch.float32, torch.bfloat16)
    assert call.ids.shape == call.weights.shape == (len(call.x), call.top_k)
    assert (call.w1.dtype, call.s1.dtype, call.w2.dtype, call.s2.dtype) == (torch.uint8, FP8, torch.uint8, FP8)
    assert call.first + call.held <= call.num_experts
    assert call.s1.numel() * 32 == call.held * 2 * call.width * call.x.shape[1]
    x, total = call.x.float(), torch.zeros(call.out.shape)
    if call.x.dtype == FP8:
        x = (x.view(-1, 32) * (call.x_scales.view(torch.uint8).view(-1, 1) - 127.0).exp2()).view(x.shape)
    core = import_module("flashinfer.fused_moe.core")
    for expert in range(call.held):
        rows, choices = (call.ids == call.first + expert).nonzero(as_tuple=True)
        up_gate = _plain(call.w1[expert], call.s1[expert], core._maybe_get_cached_w3_w1_permute_indices)
        down = _plain(call.w2[expert], call.s2[expert], core.get_w2_permute_indices_with_cache)
        up, gate = (x[rows] @ up_gate.T).chunk(2, dim=1)
        if call.activation == SITU:
            alpha, beta = (1.0 if cap is None else cap[expert] for cap in (call.alpha, call.beta))
            activated = beta * (up / beta).tanh() * alpha * (gate / alpha).tanh() * gate.sigmoid()
        else:
            assert (call.activation, call.alpha, call.beta) == (SWIGLU, None, None)
            activated = up * gate * gate.sigmoid()
        activated = round_to_mxfp8(activated) if call.x.dtype == FP8 else activated.bfloat16().float()
        total[rows] += (activated @ down.T).bfloat16() * call.weights[rows, choices, None]
    call.out.copy_(total)


def _plain(values, scales, row_order):
    """Undoes the shuffle, and the scales' tiling as `computeSFIndex` has it."""
    row, column = torch.arange(len(scales))[:, None], torch.arange(scales.shape[1])
    place = column % 4 + column // 4 * 512 + row % 32 * 16 + row % 128 // 32 * 4 + row // 128 * 128 * len(column)
    back = row_order({}, values, EPILOGUE_ROWS).argsort()
    matrices = ExpertMatrices(values[back][None], scales.view(torch.uint8).flatten()[place][back][None], "mxfp4")
    return unpack(matrices, torch.tensor([0]), torch.float32)[0]
