"""These types describe one step's prefills as the kernels see them. A span is one sequence's part of the step."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload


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
