"""A projection that is stored in FP8 is kept so, with its scales spread by row, or is widened a slab at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.workers.model.loader.quantising import fill_in_fp8
from kimi_launch.workers.model.weights import WeightShard
from kimi_launch.workers.spec.weight_formats import Fp8Format


class Fp8Rows(NamedTuple):
    """These are some whole rows of a stored matrix, with the scales of the tiles that they touch."""

    format: Fp8Format
    first: int  # in the whole matrix
    values: Tensor  # e4m3 [rows, in]
    scales: Tensor  # as stored, [rows of tiles, tiles in a row]

    def scales_by_row(self, rows: slice, device: torch.device) -> Tensor:
        """Returns FP32 [rows, tiles in a row] for these rows of the whole matrix."""
        height = self.format.tile[0]
        tiles = torch.arange(rows.start, rows.stop, device=self.scales.device) // height - self.first // height
        scales = self.scales[tiles].to(device).float()
        return scales.sub_(127).exp2_() if self.format.scale_encoding == "mxfp8 exponents" else scales

    def widened(self, rows: slice, device: torch.device) -> Tensor:
        values = self.values[rows.start - self.first : rows.stop - self.first].to(device).float()
        scales = self.scales_by_row(rows, device).repeat_interleave(self.format.tile[1], dim=1)
        return values.mul_(scales[:, : values.shape[1]])


def fill_from_fp8(share: WeightShard, stored: Fp8Rows) -> None:
    """Fills all but the padding of a share whose rows are those of `stored`."""
    (rows, columns), device = share.bounds, share.target.device
    target = share.target[: rows.stop - rows.start, : columns.stop - columns.start]
    if share.block_scales is not None:
        width = stored.format.tile[1]
        scales = stored.scales_by_row(rows, device)[:, columns.start // width : -(-columns.stop // width)]
        share.block_scales[: len(scales), : scales.shape[1]] = scales
        target.copy_(stored.values[:, columns], non_blocking=True)
    elif share.row_scales is not None:
        fill_in_fp8(share, share.row_scales, lambda slab: stored.widened(slab, device))
    else:
        step = share.stored.slab_rows
        for first, slab in zip(range(rows.start, rows.stop, step), target.split(step), strict=True):
            slab.copy_(stored.widened(slice(first, first + len(slab)), device)[:, columns])
