"""This module loads the set of operators that a model is built with."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from kimi_launch.kernels.dense.attn_res import ResidualMix
from kimi_launch.kernels.dense.dense_linear import DenseLinear
from kimi_launch.kernels.dense.fp8_linear import Fp8Linear
from kimi_launch.kernels.dense.gated_activation import GatedActivation
from kimi_launch.kernels.dense.rms_norm import RowNorm
from kimi_launch.kernels.dense.sliced_linear import SlicedLinear
from kimi_launch.kernels.draft.block_attention import BlockAttention
from kimi_launch.kernels.draft.markov_draw import MarkovDraw
from kimi_launch.kernels.dsa.attention import SparseMla
from kimi_launch.kernels.dsa.decode import IndexerDecode
from kimi_launch.kernels.dsa.merge import IndexerMerge
from kimi_launch.kernels.dsa.prefill import IndexerPrefill
from kimi_launch.kernels.dsa.store import IndexerStore
from kimi_launch.kernels.kda.decode import KdaDecode
from kimi_launch.kernels.kda.prefill import KdaPrefill
from kimi_launch.kernels.kda.replay import KdaReplay
from kimi_launch.kernels.kda.short_conv import ShortConv
from kimi_launch.kernels.kda.verify import KdaVerify
from kimi_launch.kernels.mla.absorb_bmm import HeadProduct
from kimi_launch.kernels.mla.decode import MlaDecode
from kimi_launch.kernels.mla.prefill import MlaPrefill
from kimi_launch.kernels.mla.store import MlaStore
from kimi_launch.kernels.moe.fused_moe import GroupedExperts
from kimi_launch.kernels.moe.topk import Route
from kimi_launch.kernels.registry.operators import ALL_PACKAGES, DENSE_LINEAR
from kimi_launch.kernels.sampling import Draw


@dataclass(frozen=True)
class Kernels:
    """The suite holds one loaded version of each operator. Each field's type is that operator's contract."""

    short_conv: ShortConv
    kda_prefill: KdaPrefill
    kda_decode: KdaDecode
    kda_verify: KdaVerify
    kda_replay: KdaReplay
    mla_store: MlaStore
    head_product: HeadProduct
    mla_prefill: MlaPrefill
    mla_decode: MlaDecode
    indexer_store: IndexerStore
    indexer_prefill: IndexerPrefill
    indexer_decode: IndexerDecode
    indexer_merge: IndexerMerge
    sparse_mla: SparseMla
    route: Route
    experts: GroupedExperts
    gated_activation: GatedActivation
    row_norm: RowNorm
    residual_mix: ResidualMix
    fp8_linear: Fp8Linear
    sliced_linear: SlicedLinear
    draw: Draw
    block_attention: BlockAttention
    markov_draw: MarkovDraw


@dataclass(frozen=True)
class CpuKernels(Kernels):
    """On a CPU with Numba, the suite also has the product with plain matrices. No weight is then re-ordered."""

    dense_linear: DenseLinear


def load_kernels(backends: Mapping[str, str], device: torch.device) -> Kernels:
    suite = CpuKernels if DENSE_LINEAR in backends else Kernels
    return suite(**{operator: load_kernel(operator, backend, device) for operator, backend in backends.items()})


def load_kernel(operator: str, backend: str, device: torch.device) -> Callable[..., Any]:
    """Imports one version of an operator: the function of its own name in `<backend>_impl`."""
    if device.type == "cpu" and backend == "triton":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported
    module = import_module(f"kimi_launch.kernels.{ALL_PACKAGES[operator]}.{backend.replace('-', '_')}_impl")
    kernel: Callable[..., Any] = getattr(module, operator)
    return kernel
