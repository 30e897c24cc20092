"""A share is filled from its stored rows, which arrive in pieces that need not end where a row does."""

import math

import torch
from torch import Tensor

from kimi_launch.workers.model.loader.fp8_formats import Fp8Rows, fill_from_fp8
from kimi_launch.workers.model.loader.plan import Span
from kimi_launch.workers.model.loader.quantising import fill_in_fp8
from kimi_launch.workers.model.loader.shard import read_range
from kimi_launch.workers.model.weights import WeightShard
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.weights.checkpoint import Entry

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,
}


class Filler:
    """A filler copies one weight shard to the device, as the bytes of its checkpoint tensor arrive.

    It takes whole rows even for a share of the columns, whose runs are too short to be read one by one. The
    scales of a quantised projection may lie anywhere in the stream, so it reads those that it needs by itself.
    """

    def __init__(self, share: WeightShard, entry: Entry, tile_scales: Entry | None = None) -> None:
        self._tile_scales = tile_scales
        self._share, self._dtype = share, _DTYPES[entry.dtype]
        self._shape = tuple(bound.stop - bound.start for bound in share.bounds)  # without padding
        self._row_bytes = math.prod(share.stored.shape[1:]) * self._dtype.itemsize
        self._rows_done = 0
        self._part_row = bytearray()
        self.path = entry.path
        self.start = entry.offset + share.bounds[0].start * self._row_bytes  # in the shard's file
        self.size = self._shape[0] * self._row_bytes if all(self._shape) else 0

    @property
    def span(self) -> Span:
        return self.start, self.start + self.size

    @property
    def filled_bytes(self) -> int:
        """Returns the part of the share's `nbytes` that is in place."""
        return self._share.nbytes * self._rows_done // self._shape[0] if self.size else self._share.nbytes

    def fill_padding(self) -> None:
        self._share.fill_padding()

    def feed(self, data: memoryview) -> None:
        """Takes the span's next bytes. They may be overwritten once the device has done the work that is queued."""
        if self._part_row:
            missing = self._row_bytes - len(self._part_row)
            row, data, self._part_row = self._part_row + data[:missing], data[missing:], bytearray()
            self.feed(memoryview(row))
        rows, rest = divmod(len(data), self._row_bytes)
        if rows:
            self._fill_rows(data[: rows * self._row_bytes], rows)
        if rest:
            self._part_row = bytearray(data[-rest:])

    def _fill_rows(self, data: memoryview, rows: int) -> None:
        share, held = self._share, slice(self._rows_done, self._rows_done + rows)
        if self.start % self._dtype.itemsize:  # the format allows a tensor to begin at any byte
            data = memoryview(bytearray(data))
        values = torch.frombuffer(data, dtype=self._dtype).view(rows, *share.stored.shape[1:])
        first = share.bounds[0].start + held.start
        if share.stored.format:
            scales = self._read_tile_scales(first, rows, share.stored.format.tile[0])
            fill_from_fp8(share.of_rows(held), Fp8Rows(share.stored.format, first, values, scales))
        elif share.row_scales is not None:
            part = share.of_rows(held)
            fill_in_fp8(part, share.row_scales[held], lambda slab: values[slab.start - first : slab.stop - first])
        elif share.stored.encoding in ("global scale", "global divisor"):
            self._fill_global_scale(values.float())
        elif values.shape == self._shape == share.target.shape:  # the usual case, spared the cost of slicing
            share.target.copy_(values, non_blocking=True)
        else:
            own = values[(slice(None), *share.bounds[1:])]
            share.target[(held, *map(slice, self._shape[1:]))].copy_(own, non_blocking=True)
        self._rows_done = held.stop

    def _read_tile_scales(self, first_row: int, rows: int, tile_rows: int) -> Tensor:
        entry = self._tile_scales
        assert entry is not None
        first, end = first_row // tile_rows, -(-(first_row + rows) // tile_rows)
        row_bytes = entry.size // entry.shape[0]
        data = read_range(entry.path, entry.offset + first * row_bytes, (end - first) * row_bytes)
        return torch.frombuffer(data, dtype=_DTYPES[entry.dtype]).view(end - first, -1)

    def _fill_global_scale(self, scale: Tensor) -> None:
        """A matrix of zeros may have a factor of 0."""
        factor = float(scale.reciprocal() if self._share.stored.encoding == "global divisor" else scale)
        if not 0 <= factor < math.inf:
            raise LaunchError(
                f"tensor {self._share.name} in {self.path.name} is {float(scale):g}, which is no valid scale; "
                "the checkpoint is damaged: fetch it again"
            )
        self._share.target.fill_(factor)
