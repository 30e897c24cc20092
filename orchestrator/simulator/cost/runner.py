"""These functions count what the model runner does before and after the model."""

from kimi_launch.orchestrator.simulator.cost.attention import kda_heads
from kimi_launch.orchestrator.simulator.cost.batch import Batch
from kimi_launch.orchestrator.simulator.cost.rank import Rank
from kimi_launch.orchestrator.simulator.cost.work import Counts, torch_kernels


def inputs(batch: Batch) -> Counts:
    """Counts the uploads and the look-ups that make a step's inputs."""
    runs = bool(batch.runs) and (batch.in_pieces or not batch.in_graph)
    yield torch_kernels(1 + runs + bool(batch.decodes) + 2 * batch.last_rows)
    yield torch_kernels(batch.ahead * (3 + 2 * bool(batch.runs)) + 10 * batch.offsets)


def kept_tokens(rank: Rank, batch: Batch) -> Counts:
    """Counts what leaves a step's tokens in their slots. A replay is counted as if every draft were accepted."""
    yield torch_kernels(4 * batch.lone_tokens)
    if not batch.runs:
        return
    yield torch_kernels(16 + 3 * (batch.longest_run > 1) + 2 * batch.offsets)  # rejection sampling
    if rank.kda.layers:
        yield torch_kernels(2 + 8 * batch.snapshots)
        yield kda_heads(rank).replay(rank.kda.layers, batch.runs, batch.run_tokens)._replace(times=1 + batch.snapshots)


def replays(rank: Rank, orders: int, tokens: int) -> Counts:
    """Counts a stage's replay of the tokens that the host says were kept."""
    if rank.kda.layers and orders:
        yield torch_kernels(1)
        yield kda_heads(rank).replay(rank.kda.layers, orders, tokens)
