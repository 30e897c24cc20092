"""These functions count the `LayerCommunicator`'s collectives around a block."""

from kimi_launch.kernels.registry.support import UNROLLED_RANKS
from kimi_launch.orchestrator.simulator.cost.rank import Rank
from kimi_launch.orchestrator.simulator.cost.work import Collective, Counts, torch_kernels
from kimi_launch.workers.spec.memory.sizing import SYMMETRIC_BUFFER_BYTES


def gather(rank: Rank, rows: int) -> Counts:
    """Counts `LayerCommunicator.gather`."""
    if rank.settings.is_sequence_parallel(rows):
        ranks = rank.layout.attn_tp_size
        yield Collective("all_gather", ranks, ranks * rank.layout.own_rows(rows) * rank.hidden_bytes)


def reduce(rank: Rank, rows: int, *, staged: bool = True) -> Counts:
    """Counts `LayerCommunicator.reduce`."""
    if rank.settings.is_sequence_parallel(rows):
        ranks = rank.layout.attn_tp_size
        yield Collective("reduce_scatter", ranks, ranks * rank.layout.own_rows(rows) * rank.hidden_bytes)
    else:
        yield from all_reduce(rank, rows * rank.hidden_bytes, staged=staged)


def all_reduce(rank: Rank, message_bytes: int, *, staged: bool = True) -> Counts:
    """A message that is `staged` was computed in the symmetric buffer, and needs no copy into it or out of it."""
    if (ranks := rank.layout.attn_tp_size) == 1:
        return
    if not rank.symmetric or message_bytes > SYMMETRIC_BUFFER_BYTES:
        yield Collective("all_reduce", ranks, message_bytes)
        return
    if rank.one_shot:
        yield Collective("one_shot_all_reduce", ranks, message_bytes)
        return
    yield Collective("symmetric_all_reduce", ranks, message_bytes)
    if copies := (not staged) * (1 + (ranks not in UNROLLED_RANKS)):
        yield torch_kernels(copies, 2 * copies * message_bytes)
