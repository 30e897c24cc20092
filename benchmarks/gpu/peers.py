"""Other libraries' kernels on a call's own inputs, where they are installed.

flash-linear-attention's do less than ours: no convolution, no gated norm, and states that lie in batch order.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu.calls import Call
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.registry.attention_kernels import MLA_DECODE_KERNELS, MlaDecodeShape
from kimi_launch.kernels.registry.candidate import BLACKWELL
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module, missing_for
from kimi_launch.workers.startup.stopwatch import Work

HOPPER = (9, 0)
WORKSPACE_BYTES = 128 << 20  # as FlashInfer advises
RENORMALIZED_ROUTING = 1  # with ids and weights given, this only picks the kernel that sorts them
UNUSED_BY_EXPERTS = (  # FlashInfer gives these no default
    *("routing_bias", "n_group", "topk_group", "routed_scaling_factor", "hidden_states_scale"),
    *("gemm1_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gemm2_bias"),
    *("output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar"),
)


class Unavailable(Exception):
    pass


def _fla(function: str, call: Call, **options: Any) -> Work:
    """Written against fla-core 0.6.2, whose tensors are [sequences, tokens, heads, ...]."""
    if find_spec("fla") is None:
        raise Unavailable("flash-linear-attention is not installed")
    inputs, weights, state, slots = (call.arguments[name] for name in ("inputs", "weights", "state", "slots"))
    _, heads, dim, _ = state.shape

    def by_head(x: Tensor) -> Tensor:
        return x.contiguous().view(len(slots), -1, heads, dim)

    return partial(
        getattr(import_module("fla.ops.kda"), function),
        *map(by_head, (*inputs.qkv.chunk(3, dim=1), inputs.decay)),
        inputs.beta.contiguous().view(len(slots), -1, heads),
        A_log=weights.a_log,
        dt_bias=weights.dt_bias,
        lower_bound=weights.gate_lower_bound,
        initial_state=state.index_select(0, slots),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        **options,
    )


def _flashinfer(backend: str, call: Call) -> Work:
    """Through the engine's own wrapper, whose guards are part of what serving would pay."""
    query, pages, latent = (call.arguments[name] for name in ("query", "pages", "latent"))
    _require_blackwell(backend, query)
    _, heads, row_width = query.shape
    shape = MlaDecodeShape(heads, latent, row_width - latent, pages.shape[1], "bfloat16", pages.dtype == FP8)
    if reason := MLA_DECODE_KERNELS[backend].misfit(shape):
        raise Unavailable(reason)
    module = import_module(f"kimi_launch.kernels.mla.decode.{backend.replace('-', '_')}_impl")
    return partial(module.mla_decode, **call.arguments)


def _flashinfer_planned(call: Call) -> Work:
    """Its kernels for the other GPUs. The plan, which a step makes once on the host, is not timed."""
    query, pages, table, lengths = (call.arguments[name] for name in ("query", "pages", "page_table", "seq_lens"))
    if find_spec("flashinfer") is None:
        raise Unavailable("FlashInfer is not installed")
    if pages.dtype == FP8:
        raise Unavailable("it is timed on BF16 pages only")
    mla, latent, tokens_per_block = flashinfer_module("mla"), call.arguments["latent"], pages.shape[1]
    sequences, heads, row_width = query.shape
    held = torch.arange(table.shape[1], device=table.device) * tokens_per_block < lengths[:, None]
    first_pages = F.pad(held.sum(dim=1).cumsum(0), (1, 0)).int()
    first_queries = torch.arange(sequences + 1, dtype=torch.int32, device=table.device)
    backend = "fa3" if torch.cuda.get_device_capability(query.device) == HOPPER else "fa2"
    wrapper = mla.BatchMLAPagedAttentionWrapper(pages.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8), backend=backend)
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(first_queries, first_pages, table[held], lengths.contiguous()),
        num_heads=heads,
        head_dim_ckv=latent,
        head_dim_kpe=row_width - latent,
        page_size=tokens_per_block,
        causal=False,
        sm_scale=call.arguments["scale"],
        q_data_type=query.dtype,
        kv_data_type=pages.dtype,
    )
    return partial(wrapper.run, query=query.contiguous(), kv_cache=pages)


def _flashinfer_experts(call: Call) -> Work:
    """trtllm-gen's MXFP4 experts on BF16 tokens, autotuned.

    It gets our weights unshuffled, and its default SwiGLU: the answers are wrong, but the bytes and FLOPs are the same.
    """
    x, ids, weights, gate_up, down, first = (
        call.arguments[name] for name in ("x", "expert_ids", "weights", "gate_up", "down", "first")
    )
    _require_blackwell("trtllm-gen", x)
    if down.scales is None:
        raise Unavailable("it is timed on MXFP4 experts only")
    held = len(down.values)
    work = partial(
        flashinfer_module("fused_moe.core").trtllm_fp4_block_scale_routed_moe,
        topk_ids=(ids.contiguous(), weights.contiguous()),
        hidden_states=x.contiguous(),
        gemm1_weights=gate_up.values,
        gemm1_weights_scale=gate_up.scales.view(FP8),  # it takes the exponents' bytes under this dtype
        gemm2_weights=down.values,
        gemm2_weights_scale=down.scales.view(FP8),
        num_experts=(max(int(ids.max()), first) // held + 1) * held,  # whole ranks, up to the last that is chosen
        top_k=ids.shape[1],
        intermediate_size=gate_up.values.shape[1] // 2,
        local_expert_offset=first,
        local_num_experts=held,
        routing_method_type=RENORMALIZED_ROUTING,
        tune_max_num_tokens=len(x),
        **dict.fromkeys(UNUSED_BY_EXPERTS),
    )
    with flashinfer_module("autotuner").autotune():
        work()
    return work


def _require_blackwell(backend: str, on: Tensor) -> None:
    capability = torch.cuda.get_device_capability(on.device) if on.is_cuda else None
    if capability not in BLACKWELL:
        raise Unavailable(f"{backend} runs only on sm_100 and sm_103")
    if reason := missing_for(MLA_DECODE_KERNELS[backend], capability):
        raise Unavailable(reason)


PEERS: dict[str, dict[str, Callable[[Call], Work]]] = {
    "kda_decode": {"fla fused_recurrent_kda": partial(_fla, "fused_recurrent_kda")},
    "kda_prefill": {"fla chunk_kda": partial(_fla, "chunk_kda", safe_gate=True)},
    "mla_decode": {
        **{f"flashinfer {name}": partial(_flashinfer, name) for name in ("trtllm-gen", "cute-dsl")},
        "flashinfer fa2/fa3": _flashinfer_planned,
    },
    "experts": {"flashinfer trtllm-gen": _flashinfer_experts},
}
