"""A kernel may read the experts' weights in a layout of its own, which then bears that kernel's name."""

from collections.abc import Callable
from copy import deepcopy

from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, trtllm_gen_layout

_ARRANGERS: dict[str, Callable[[ExpertMatrices, ExpertMatrices], None]] = {"trtllm-gen": trtllm_gen_layout.arrange}


def arrange(layout: str, gate_up: ExpertMatrices, down: ExpertMatrices) -> None:
    """Turns the checkpoint's layout into that one, in place."""
    _ARRANGERS[layout](gate_up, down)


def arranged_copies(layout: str, gate_up: ExpertMatrices, down: ExpertMatrices) -> tuple[ExpertMatrices, ...]:
    """Returns both in that layout, for a trial beside kernels that read the originals."""
    copies = deepcopy((gate_up, down))
    arrange(layout, *copies)
    return copies
