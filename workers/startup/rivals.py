"""An operator's rivals are its kernels that are checked and timed side by side, on the checkpoint's layout."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from kimi_launch.kernels import suite
from kimi_launch.kernels.moe.fused_moe.layouts import arranged_copies
from kimi_launch.kernels.registry.dispatch import Kernel
from kimi_launch.kernels.registry.support import weight_layout

Rivals = Mapping[str, Mapping[str, Kernel]]  # by operator, and by backend in order of preference


def load_rivals(backends: Mapping[str, Sequence[str]], device: torch.device) -> Rivals:
    return {
        operator: {backend: suite.load_kernel(operator, backend, device) for backend in names}
        for operator, names in backends.items()
    }


def plain_backends(candidates: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Returns each operator's first backend that reads the checkpoint's layout, with which a trial's steps go on."""
    return {
        operator: next((backend for backend in backends if not weight_layout(operator, backend)), "torch")
        for operator, backends in candidates.items()
    }


def in_own_layout(operator: str, backend: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Returns a call's positional arguments, with copies of any weights that this backend reads in another order."""
    if (layout := weight_layout(operator, backend)) is None:
        return args
    x, expert_ids, weights, gate_up, down, *rest = args  # only the experts have such backends
    return x, expert_ids, weights, *arranged_copies(layout, gate_up, down), *rest
