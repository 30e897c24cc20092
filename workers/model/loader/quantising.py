"""With `fp8_weights`, a matrix is rounded to e4m3 as it loads, a slab of rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from kimi_launch.workers.model.weights import WeightShard
from kimi_launch.workers.spec.errors import LaunchError

_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_LEAST_SCALE = torch.finfo(torch.float32).tiny  # so that a row of zeros is not divided by zero


def fill_in_fp8(share: WeightShard, scales: Tensor, read_rows: Callable[[slice], Tensor]) -> None:
    """Fills an FP8 share and its row scales.

    `read_rows` gives the stored matrix's whole rows, since a scale of one rank's columns would vary with the layout.
    """
    (rows, columns), step = share.bounds, share.stored.slab_rows
    share.target.zero_()
    scales.fill_(1.0)
    for first in range(rows.start, rows.stop, step):
        end = min(first + step, rows.stop)
        held = slice(first - rows.start, end - rows.start)
        _round(read_rows(slice(first, end)).to(scales.device), columns, share.target[held], scales[held])
    if not (finite := scales.isfinite()).all():
        row = rows.start + int(finite.int().argmin())
        raise LaunchError(
            f"row {row} of tensor {share.name} holds NaN or infinity, so fp8_weights cannot scale it; "
            "the checkpoint is damaged: fetch it again"
        )


def _round(slab: Tensor, columns: slice, target: Tensor, scales: Tensor) -> None:
    largest = torch.maximum(slab.amax(1), -slab.amin(1))
    scales.copy_(largest).div_(_FP8_MAX).clamp_(min=_LEAST_SCALE)
    own = slab[:, columns].to(torch.float32, copy=True)
    target[:, : own.shape[1]] = own.div_(scales[:, None])
