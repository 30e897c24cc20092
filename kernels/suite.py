"""The set of operators that a model is built with."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch

from kimi_launch.kernels.draw import Draw
from kimi_launch.kernels.experts import GroupedExperts
from kimi_launch.kernels.fp8_linear import Fp8Linear
from kimi_launch.kernels.gated_activation import GatedActivation
from kimi_launch.kernels.head_product import HeadProduct
from kimi_launch.kernels.kda_decode import KdaDecode
from kimi_launch.kernels.kda_prefill import KdaPrefill
from kimi_launch.kernels.kda_replay import KdaReplay
from kimi_launch.kernels.kda_verify import KdaVerify
from kimi_launch.kernels.mla_decode import MlaDecode
from kimi_launch.kernels.mla_prefill import MlaPrefill
from kimi_launch.kernels.mla_store import MlaStore
from kimi_launch.kernels.residual_mix import ResidualMix
from kimi_launch.kernels.route import Route
from kimi_launch.kernels.row_norm import RowNorm
from kimi_launch.kernels.short_conv import ShortConv


@dataclass(frozen=True)
class Kernels:
    short_conv: ShortConv
    kda_prefill: KdaPrefill
    kda_decode: KdaDecode
    kda_verify: KdaVerify
    kda_replay: KdaReplay
    mla_store: MlaStore
    head_product: HeadProduct
    mla_prefill: MlaPrefill
    mla_decode: MlaDecode
    route: Route
    experts: GroupedExperts
    gated_activation: GatedActivation
    row_norm: RowNorm
    residual_mix: ResidualMix
    fp8_linear: Fp8Linear
    draw: Draw


def load_kernels(backends: Mapping[str, str], device: torch.device) -> Kernels:
    return Kernels(**{operator: load_kernel(operator, backend, device) for operator, backend in backends.items()})


def load_kernel(operator: str, backend: str, device: torch.device) -> Callable[..., Any]:
    """Imports one version of an operator: the function of its own name in `<backend>_impl`."""
    if device.type == "cpu" and backend == "triton":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported
    kernel: Callable[..., Any] = getattr(
        import_module(f"{__package__}.{operator}.{backend.replace('-', '_')}_impl"), operator
    )
    return kernel
