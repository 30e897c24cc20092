"""These functions cut and join the runs of bytes that pages and state snapshots take in the host buffers."""

from collections.abc import Iterable

from kimi_launch.workers.step import Extents, HostCopy


def cut(extents: Extents, size: int) -> tuple[Extents, Extents]:
    """Returns the runs of the first `size` bytes, and those of the rest."""
    for index, (offset, length) in enumerate(extents):
        if not size:
            return extents[:index], extents[index:]
        if size < length:
            return (*extents[:index], (offset, size)), ((offset + size, length - size), *extents[index + 1 :])
        size -= length
    return extents, ()


def joined(parts: Iterable[Extents]) -> Extents:
    """Returns the runs of one part after another, with neighbours made one."""
    runs: list[tuple[int, int]] = []
    for extents in parts:
        if runs and extents and sum(runs[-1]) == extents[0][0]:
            runs[-1] = runs[-1][0], runs[-1][1] + extents[0][1]
            runs += extents[1:]
        else:
            runs += extents
    return tuple(runs)


def joined_copies(copies: Iterable[HostCopy]) -> HostCopy:
    return tuple(map(joined, zip(*copies, strict=True)))
