"""These types describe one step's prefills as the kernels see them. A span is one sequence's part of the step."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload

KDA_CHUNK = 64  # tokens, at most


class StateSnapshot(NamedTuple):
    """A state snapshot asks for a copy of a sequence's KDA state as it stands part-way through its span."""

    span: int
    tokens: int  # how many of the span's tokens the state has seen: 1 to its length
    slot: int  # receives the copy; no span of the step runs in it


class Chunk(NamedTuple):
    """A chunk is a run of one span's tokens that the chunked recurrence takes at once."""

    start: int  # in the flat batch
    length: int
    snapshot_slot: int  # receives the state after this chunk; -1 for none


@dataclass(frozen=True)
class PrefillMetadata:
    """This metadata describes a step's spans: runs of tokens from different sequences, laid end to end.

    This is host data and hashes by value, so a kernel can cache the tables that it derives from it
    and build them once a step, not once a layer.
    """

    lengths: tuple[int, ...]
    prefix_lens: tuple[int, ...]  # tokens of each sequence that earlier steps have cached
    device: torch.device
    snapshots: tuple[StateSnapshot, ...] = ()

    @cached_property
    def starts(self) -> tuple[int, ...]:
        """Returns each span's first row. With the total after them, these are the field's `cu_seqlens`."""
        return tuple(accumulate(self.lengths[:-1], initial=0))

    @cached_property
    def table(self) -> Tensor:
        """Returns int32 [3, spans] on the device: the starts, the lengths and the prefix lengths."""
        return upload([self.starts, self.lengths, self.prefix_lens], torch.int32, self.device)

    def chunks(self, size: int) -> list[list[Chunk]]:
        """Returns each span cut into chunks of at most `size` tokens, and again at each of its state snapshots."""
        cuts = [{length: -1} for length in self.lengths]
        for snapshot in self.snapshots:
            cuts[snapshot.span][snapshot.tokens] = snapshot.slot
        spans = []
        for start, slot_at in zip(self.starts, cuts, strict=True):
            chunks, done = [], 0
            for cut in sorted(slot_at):
                while done < cut:
                    end = min(done + size, cut)
                    chunks.append(Chunk(start + done, end - done, slot_at.get(end, -1)))
                    done = end
            spans.append(chunks)
        return spans


@dataclass(frozen=True, eq=False)
class PaddedSpans:
    """These tables describe a step's spans on the device alone, in shapes that a CUDA graph can capture.

    The spans lie end to end from any row on, and empty ones follow them. A kernel gives zeros for the other rows.
    """

    table: Tensor  # int32 [3, spans], as in `PrefillMetadata`
    chunks: Tensor  # int32 [chunks, 4]: a span, and a `Chunk` of it; the last ones are empty
    bounds: Tensor  # int32 [spans + 1]: each span's first chunk
    chunk_size: int

    @staticmethod
    def arrays(spans: PrefillMetadata, first_row: int, size: int, shape: tuple[int, int]) -> list[np.ndarray]:
        """Returns the three tables on the host, for chunks of `size`. `shape` has the numbers of spans and chunks."""
        count, by_span = len(spans.lengths), spans.chunks(size) if spans.lengths else []
        table, chunks = np.zeros((3, shape[0]), np.int32), np.tile(np.array([0, 0, 0, -1], np.int32), (shape[1], 1))
        if count:
            rows = [(span, first_row + start, *rest) for span, own in enumerate(by_span) for start, *rest in own]
            table[:, :count] = [first_row + start for start in spans.starts], spans.lengths, spans.prefix_lens
            chunks[: len(rows)] = rows
        return [table, chunks, np.cumsum([0, *map(len, by_span), *[0] * (shape[0] - count)], dtype=np.int32)]

    def read(self) -> tuple[slice, PrefillMetadata]:
        """Returns the spans' rows and their description. It waits for the device, so no graph can capture it."""
        starts, lengths, prefix_lens = self.table.cpu().tolist()
        count = sum(map(bool, lengths))
        snapshots = tuple(
            StateSnapshot(span, start + length - starts[span], slot)
            for span, start, length, slot in self.chunks.cpu().tolist()
            if slot >= 0
        )
        spans = PrefillMetadata(tuple(lengths[:count]), tuple(prefix_lens[:count]), self.table.device, snapshots)
        return slice(starts[0], starts[0] + sum(lengths)), spans


KdaSpans = PrefillMetadata | PaddedSpans


def kda_chunk_size(dim: int, value_bytes: int) -> int:
    """Returns the tokens in a chunk of Triton's KDA prefill, whose terms fill shared memory."""
    return KDA_CHUNK if dim * value_bytes <= 256 else KDA_CHUNK // 2
