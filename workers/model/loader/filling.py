"""A share is filled from its stored rows, which arrive in pieces that need not end where a row does."""

import math

import torch

from kimi_launch.workers.model.loader.plan import Span
from kimi_launch.workers.model.loader.quantising import fill_in_fp8
from kimi_launch.workers.model.weights import WeightShard
from kimi_launch.workers.spec.weights.checkpoint import Entry

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "U8": torch.uint8}


class Filler:
    """A filler copies one weight shard to the device, as the bytes of its checkpoint tensor arrive.

    It takes whole rows even for a share of the columns, whose runs are too short to be read one by one.
    """

    def __init__(self, share: WeightShard, entry: Entry) -> None:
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
        if self._shape != self._share.target.shape:
            self._share.target.zero_()
            if self._share.row_scales is not None:
                self._share.row_scales.fill_(1.0)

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
        if share.row_scales is not None:
            first = share.bounds[0].start + held.start
            part = share._replace(bounds=(slice(first, first + rows), share.bounds[1]), target=share.target[held])
            fill_in_fp8(part, share.row_scales[held], lambda slab: values[slab.start - first : slab.stop - first])
        elif values.shape == self._shape == share.target.shape:  # the usual case, spared the cost of slicing
            share.target.copy_(values, non_blocking=True)
        else:
            own = values[(slice(None), *share.bounds[1:])]
            share.target[(held, *map(slice, self._shape[1:]))].copy_(own, non_blocking=True)
        self._rows_done = held.stop
