"""FlashInfer's kernel of KDA prefill, for `pretended_flashinfer`. Its stand-in is the package's own torch reference."""

import sys
from functools import partial
from importlib import import_module
from unittest.mock import MagicMock

import torch

from tests.support.gpu.seen_as_cuda import seeing_cuda

EMPTY_PACKAGES = ("kda_kernels",)


def kda_prefill_kernel(record):
    sys.modules["flashinfer.kda_decode"] = MagicMock()  # A prefill never gets there, and its kernels import slowly.
    kernel, front = import_module("flashinfer.kda_kernels.kda_chunked_bt16"), import_module("flashinfer.kda")

    def compile_kernel(_, *arguments, options):
        _safe_gate, gate_scale_log2, _threads, mode, _gate_dtype = arguments[-5:]
        record.variants.append(mode)
        return partial(launch, gate_scale_log2 / kernel.LOG2_E)

    def launch(lower_bound, q, k, v, gate, a_log, dt_bias, beta, bounds, order, *rest):
        """Arguments come in the order of `host_unified`, whose compiled form checks their layouts as here."""
        record.launches.append("cute-dsl")
        (state, out, final_state), scale = rest[9:12], rest[18]
        with torch._C.DisableTorchFunction():
            assert all(tensor.data_ptr() % 16 == 0 for tensor in (q, k, v, gate, a_log, dt_bias, beta, state, out))
            assert bounds.data_ptr() % 8 == order.data_ptr() % 8 == 0
            assert sorted(order.tolist()) == list(range(len(state)))
            assert (bounds[0], bounds[-1]) == (0, q.shape[1])
            readout, advanced = kernel.kda_chunked_mma_reference(
                *(tensor.transpose(1, 2) for tensor in (q, k, v, gate, beta)),
                kernel._state_vk_to_kv(state),
                scale,
                torch.bfloat16,
                a_log,
                dt_bias,
                gate_lower_bound=lower_bound,
                cu_seqlens=bounds,
            )
            out.copy_(readout.transpose(1, 2))
            final_state.copy_(kernel._state_kv_to_vk(advanced))

    kernel.cute.compile = compile_kernel
    import_module("flashinfer.cute_dsl.availability").is_cute_dsl_experimental_available = lambda: True
    front.recurrent_kda = seeing_cuda(front.recurrent_kda)
