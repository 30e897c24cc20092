"""The loader finds a rank's shares in the shards' headers, and fills them as the node's stream goes by."""

import gc
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.model.loader.filling import Filler
from kimi_launch.workers.model.loader.node import join_node
from kimi_launch.workers.model.loader.plan import Needs, ReadPlan, Span, merge_spans
from kimi_launch.workers.model.loader.shard import drop_from_page_cache
from kimi_launch.workers.model.loader.staging import stream
from kimi_launch.workers.model.weights import Weights, WeightShard
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.sizing import load_block_bytes
from kimi_launch.workers.spec.weights.checkpoint import (
    INDEX_FILE,
    Entry,
    read_header,
    read_scale,
    shard_paths,
    tensor_fault,
)
from kimi_launch.workers.spec.weights.tensors import CheckpointTensor

ProgressCallback = Callable[[int], None]  # it is told of each further number of bytes that are in place

_HEADER_READERS = 8


def load_checkpoint(
    weights: Weights, folder: Path, layers: int, progress: ProgressCallback, parallel_state: ParallelState | None = None
) -> None:
    """Fills `weights` from the checkpoint in `folder`.

    All ranks of `parallel_state` call this at once. Without one, the rank reads for itself.
    """
    with _collector_paused(), join_node(parallel_state.cpu_group if parallel_state else Group()) as node:
        with node.step():
            paths, shares = shard_paths(folder, layers), list(weights.shares())
            scale_names = {name for scale, _ in weights.scales() for name in (scale.name, *scale.other_names)}
            scale_names |= {scales.name for share in shares if (scales := share.stored.tile_scales)}
            entries = _find_entries(paths, scale_names | {share.name for share in shares})
            fillers = make_fillers(shares, entries)
            _fill_scales(weights, entries, progress)
            for filler in fillers:
                filler.fill_padding()
                progress(filler.filled_bytes)  # all of a share that is nothing but padding
        if node.group.rank == 0:  # the node's ranks have read the headers through one copy in the page cache
            for path in (folder / INDEX_FILE, *paths):
                drop_from_page_cache(path)
        (sizes,) = node.group.gather_numbers(weights.nbytes)  # Stages that share a node differ.
        plan = ReadPlan(node.group.gather_objects(needs_of(fillers)), load_block_bytes(max(sizes)))
        placed = [(plan.position(filler.path, filler.start), filler) for filler in fillers if filler.size]
        unfilled = deque(sorted(placed, key=lambda pair: pair[0]))
        stream(node, plan, weights.device, partial(_fill_from_window, unfilled, progress))


def make_fillers(shares: Iterable[WeightShard], entries: Mapping[str, Entry]) -> list[Filler]:
    def checked(name: str, stored: CheckpointTensor) -> Entry:
        if fault := tensor_fault(name, stored, entries.get(name)):
            raise LaunchError(f"{fault}; do all nodes see the same checkpoint?")
        return entries[name]

    fillers = []
    for share in shares:
        entry, scales = checked(share.name, share.stored), share.stored.tile_scales
        fillers.append(Filler(share, entry, checked(scales.name, scales) if scales else None))
    return fillers


def needs_of(fillers: Iterable[Filler]) -> Needs:
    spans: dict[Path, list[Span]] = defaultdict(list)
    for filler in fillers:
        if filler.size:
            spans[filler.path].append(filler.span)
    return {path: merge_spans(own) for path, own in spans.items()}


@contextmanager
def _collector_paused() -> Iterator[None]:
    """K3's headers make millions of objects, which the garbage collector would walk again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _find_entries(paths: Iterable[Path], names: set[str]) -> dict[str, Entry]:
    with ThreadPoolExecutor(_HEADER_READERS) as readers:
        headers = readers.map(partial(read_header, only=names), paths)
        return {name: entry for header in headers for name, entry in header.items()}


def _fill_scales(weights: Weights, entries: Mapping[str, Entry], progress: ProgressCallback) -> None:
    for scale, target in weights.scales():
        spelling = scale.name_in(entries)
        target.fill_(read_scale(spelling, entries[spelling]) if spelling else 1.0)
        progress(target.nbytes)


def _fill_from_window(
    unfilled: deque[tuple[int, Filler]], progress: ProgressCallback, position: int, window: memoryview
) -> None:
    """`unfilled` has the fillers that still lack bytes, each with its position in the stream, in that order."""
    end, unfinished = position + len(window), []
    while unfilled and unfilled[0][0] < end:
        start, filler = unfilled.popleft()
        before = filler.filled_bytes
        filler.feed(window[max(start - position, 0) : start + filler.size - position])
        progress(filler.filled_bytes - before)
        if start + filler.size > end:
            unfinished.append((start, filler))
    unfilled.extendleft(reversed(unfinished))
