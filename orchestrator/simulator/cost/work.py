"""These are the units in which a step is counted: work on one device, and collectives between ranks."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple


class Work(NamedTuple):
    """Work is one call of an operator. Its bytes are those of its inputs and its results, each moved once."""

    operator: str  # one of the engine's `OPERATORS`, "gemm" for a library's product, or "torch" for its other kernels
    family: str  # the coefficients that price it
    launches: float
    bytes: float
    flops: float = 0
    serial: float = 0  # steps in series, however idle the device is: one program's tokens, or a message's chunks
    peers: int = 0  # of a collective
    times: int = 1
    on_aux_stream: bool = False


class Collective(NamedTuple):
    """A collective is one call of a process group."""

    kind: Literal[
        "all_reduce",
        "symmetric_all_reduce",
        "one_shot_all_reduce",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
        "broadcast",
        "receive",
    ]
    ranks: int
    bytes: float  # of its largest tensor
    stride: int = 1  # between the numbers of the ranks that take part
    times: int = 1
    on_aux_stream: bool = False


Count = Work | Collective
Counts = Iterator[Count]


def repeated(times: int, counts: Iterable[Count]) -> Counts:
    """Yields the counts of so many layers that are alike."""
    if times:
        for count in counts:
            yield count._replace(times=count.times * times)


def on_aux_stream(counts: Iterable[Count]) -> Counts:
    """Yields the counts of work that runs beside the main stream's."""
    return (count._replace(on_aux_stream=True) for count in counts)


def torch_kernels(launches: int, moved_bytes: float = 0) -> Work:
    """Returns the work of torch's small kernels between the operators: copies, casts, indexing and uploads."""
    return Work("torch", "elementwise", launches, moved_bytes)
