"""Other libraries' kernels that the engine cannot serve with run on a call's own inputs, if they are installed.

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
from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.moe.fused_moe import trtllm_gen_impl
from kimi_launch.kernels.registry.expert_kernels import TRTLLM_GEN
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module, missing_for
from kimi_launch.workers.startup.stopwatch import Work

HOPPER = (9, 0)
WORKSPACE_BYTES = 128 << 20  # as FlashInfer advises


class Unavailable(Exception):
    pass


def _fla(function: str, call: Call, **options: Any) -> Work:
    """This is written against fla-core 0.6.2, whose tensors are [sequences, tokens, heads, ...]."""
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


def _flashinfer_planned(call: Call) -> Work:
    """These are its kernels for the other GPUs. The plan, which a step makes once on the host, is not timed."""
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


def _flashinfer_swiglu(call: Call) -> Work:
    """These are trtllm-gen's MXFP4 experts on BF16 tokens, for which it has no SiTU.

    It gets our weights unshuffled, and SwiGLU: the answers are wrong, but the bytes and FLOPs are the same.
    """
    x = call.arguments["x"]
    capability = torch.cuda.get_device_capability(x.device) if x.is_cuda else None
    if capability != (10, 0) or call.arguments.get("fp8_activations"):
        raise Unavailable("it is timed on sm_100, with BF16 tokens")
    if reason := missing_for(TRTLLM_GEN, capability):
        raise Unavailable(reason)
    return partial(trtllm_gen_impl.experts, **call.arguments | {"activation": Activation()})


PEERS: dict[str, dict[str, Callable[[Call], Work]]] = {
    "kda_decode": {"fla fused_recurrent_kda": partial(_fla, "fused_recurrent_kda")},
    "kda_prefill": {"fla chunk_kda": partial(_fla, "chunk_kda", safe_gate=True)},
    "mla_decode": {"flashinfer fa2/fa3": _flashinfer_planned},
    "experts": {"flashinfer trtllm-gen with SwiGLU": _flashinfer_swiglu},
}
