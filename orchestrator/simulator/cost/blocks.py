"""These functions count the target model's work on one rank. Each mirrors a layer in `workers/model/layers/`.

A test holds them to the real step on `meta` tensors, so a change to a layer or a kernel needs one here.
"""

from kimi_launch.kernels.registry.support import DRAW_TILE, DRAW_UNSPLIT_TILES
from kimi_launch.orchestrator.simulator.cost.attention import kda, mla
from kimi_launch.orchestrator.simulator.cost.batch import Batch
from kimi_launch.orchestrator.simulator.cost.collectives import gather, reduce
from kimi_launch.orchestrator.simulator.cost.dense import gated_activation, projections
from kimi_launch.orchestrator.simulator.cost.moe import moe
from kimi_launch.orchestrator.simulator.cost.operators import (
    FP32,
    product,
)
from kimi_launch.orchestrator.simulator.cost.rank import Rank
from kimi_launch.orchestrator.simulator.cost.runner import inputs, kept_tokens, replays
from kimi_launch.orchestrator.simulator.cost.work import Collective, Counts, Work, repeated, torch_kernels

INT64 = 8  # bytes


def forward(rank: Rank, batch: Batch) -> Counts:
    """Counts all of a step that depends neither on its contexts nor on its routing."""
    yield from inputs(batch)
    yield from stage_input(rank, batch.rows)
    yield from residual_stream(rank, rank.settings.stream_rows(batch.rows))
    yield from repeated(rank.kda.layers, kda(rank, batch))
    yield from repeated(rank.mla.layers, mla(rank, batch))
    yield from repeated(rank.mlp.layers, mlp(rank, batch.rows))
    yield from repeated(rank.moe.layers, moe(rank, batch.rows))
    yield from stage_output(rank, batch)
    if batch.sampled:
        yield product(batch.sampled, rank.lm_head, rank.value_bytes, result_bytes=FP32)
        yield torch_kernels(1 + 2 * batch.offsets)  # the upload of the noise, or the copy of a graph's tokens
        yield from pick(rank, batch.sampled)
        yield from kept_tokens(rank, batch)


def stage_input(rank: Rank, rows: int) -> Counts:
    """Counts how the residual stream begins. The stage that receives it is the one that waits for it."""
    stage, stream_bytes = rank.stage, rank.settings.stream_rows(rows) * rank.hidden_bytes
    is_padded = rank.settings.is_sequence_parallel(rows) and rows % rank.layout.attn_tp_size > 0
    yield torch_kernels(is_padded)
    if stage.is_first:
        yield embedding(rank, rows)
        yield torch_kernels(is_padded, is_padded * 2 * rows * rank.hidden_bytes)
        yield from reduce(rank, rows, staged=False)
    else:
        yield Collective("receive", 2, stage.num_vectors_received * stream_bytes, stride=rank.stage_stride)
        yield torch_kernels(stage.receives_taps, stage.receives_taps * 2 * stream_bytes)


def stage_output(rank: Rank, batch: Batch) -> Counts:
    if rank.stage.is_last:
        yield from gather(rank, batch.rows)
        return
    copies, stream_bytes = 1 + batch.in_graph, rank.settings.stream_rows(batch.rows) * rank.hidden_bytes
    yield torch_kernels(1 + copies, (3 + 2 * copies * rank.stage.num_vectors_sent) * stream_bytes)
    yield from replays(rank, batch.plain_runs, batch.plain_runs)


def embedding(rank: Rank, rows: int) -> Work:
    split = rank.layout.attn_tp_size > 1
    return torch_kernels(1 + 4 * split, 2 * (1 + split) * rows * rank.hidden_bytes)


def residual_stream(rank: Rank, rows: int) -> Counts:
    for (residuals, adds), times in rank.stream_reads.items():
        vectors = rows * (2 + 2 * adds + residuals) + (3 if residuals else 1)
        yield Work("residual_mix", "elementwise", 1, vectors * rank.hidden_bytes, times=times)
    yield from repeated(
        rank.stage.num_block_residuals - rank.stage.num_block_residuals_received,
        [torch_kernels(2, 5 * rows * rank.hidden_bytes)],
    )


def mlp(rank: Rank, rows: int) -> Counts:
    yield from gather(rank, rows)
    yield from projections(rank, rank.mlp, rows, "gate_up", "down")
    yield gated_activation(rank, rows, rank.mlp.weights["down"].shape[1])
    yield from reduce(rank, rows)


def pick(rank: Rank, rows: int) -> Counts:
    """Counts a draw with a temperature but no top-k, top-p or penalty, for which ranks exchange only their best."""
    ranks, width = rank.layout.attn_tp_size, rank.lm_head.shape[0]
    yield Work(
        "draw", "elementwise", 1 + (width > DRAW_TILE * DRAW_UNSPLIT_TILES), rows * ((width + 1) * FP32 + 2 * INT64)
    )
    yield torch_kernels(8 + (ranks > 1))
    if ranks > 1:
        yield Collective("all_gather", ranks, ranks * rows * INT64)
