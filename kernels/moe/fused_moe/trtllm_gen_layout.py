"""trtllm-gen reads MXFP4 experts in an order of its own, which has the checkpoint's shapes and size."""

import torch
from torch import Tensor

from kimi_launch.kernels.moe.fused_moe import ExpertMatrices


def arrange(gate_up: ExpertMatrices, down: ExpertMatrices) -> None:
    """Re-orders the matrices in place, with room for one at a time. Only trtllm-gen can read the result."""
    device = down.values.device
    gate, up = torch.arange(gate_up.values.shape[1], device=device).chunk(2)
    _reorder(gate_up, torch.stack([up, gate], dim=1).flatten())  # each row of `up` comes just before its gate's
    _reorder(down, torch.arange(down.values.shape[1], device=device))


def _reorder(matrices: ExpertMatrices, rows: Tensor) -> None:
    assert matrices.format == "mxfp4", "trtllm-gen is offered only for MXFP4"
    assert matrices.scales is not None
    rows = rows.view(-1, 8, 4).mT.flatten()  # Each 32 rows are transposed, as the kernel's epilogue wants them.
    for values, scales in zip(matrices.values, matrices.scales, strict=True):
        values.copy_(values.index_select(0, rows))
        scales.view(-1).copy_(_in_tiles(scales.index_select(0, rows)))


def _in_tiles(scales: Tensor) -> Tensor:
    """Returns tiles of 128 rows by 4 scales, in which rows that are 32 apart lie together, as the MMA reads them."""
    rows, columns = scales.shape
    return scales.view(rows // 128, 4, 32, columns // 4, 4).permute(0, 3, 2, 1, 4).flatten()
