"""A read plan says which bytes of the shards a node reads, and in what order.

The spans that the node's ranks need are merged, and laid end to end to form one stream. That stream is cut into
blocks of one size, which the ranks read in turn. Reads begin and end on page boundaries, as O_DIRECT requires.
"""

import mmap
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

# Reading through a gap of this size costs less than another request to a file server.
MAX_GAP_BYTES = 256 * 1024

Span = tuple[int, int]  # a start and an end, in bytes from the start of a shard
Needs = Mapping[Path, list[Span]]


class Read(NamedTuple):
    """A read brings one range of a shard's bytes to its position in the stream."""

    position: int  # in the stream
    path: Path
    offset: int  # in the shard
    size: int  # in bytes, without the rest of the last page


def whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Returns sorted spans that start on a page boundary, and have wide gaps between them."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start - merged[-1][1] <= MAX_GAP_BYTES:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start - start % mmap.PAGESIZE, end))
    return merged


class ReadPlan:
    """A read plan lays the bytes that a node's ranks need end to end, and cuts them into blocks."""

    def __init__(self, needs: Iterable[Needs], block_bytes: int) -> None:
        """`needs` has an item for each rank of the node."""
        spans: dict[Path, list[Span]] = defaultdict(list)
        for of_rank in needs:
            for path, own in of_rank.items():
                spans[path] += own
        self.block_bytes = block_bytes
        self.stream_bytes = 0
        self._extents: list[Read] = []
        for path in sorted(spans):
            for start, end in merge_spans(spans[path]):
                self._extents.append(Read(self.stream_bytes, path, start, end - start))
                self.stream_bytes += whole_pages(end - start)
        self._extents_of: dict[Path, list[Read]] = defaultdict(list)
        for extent in self._extents:
            self._extents_of[extent.path].append(extent)

    def position(self, path: Path, offset: int) -> int:
        """Returns the place in the stream of a byte that some rank needs."""
        extents = self._extents_of[path]
        extent = extents[bisect_right(extents, offset, key=lambda each: each.offset) - 1]
        return extent.position + offset - extent.offset

    def reads(self, block: int) -> Iterator[Read]:
        """Yields the reads that fill one block, which are none for a block past the stream's end."""
        position = block * self.block_bytes
        end = min(position + self.block_bytes, self.stream_bytes)
        while position < end:
            extent = self._extents[bisect_right(self._extents, position, key=lambda each: each.position) - 1]
            skipped = position - extent.position
            size = min(extent.size - skipped, end - position)
            yield Read(position, extent.path, extent.offset + skipped, size)
            position += whole_pages(size)
