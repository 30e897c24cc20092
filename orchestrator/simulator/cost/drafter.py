"""These functions count DSpark's work on one rank, as `workers/model/dspark.py` does it."""

from collections.abc import Sequence

from kimi_launch.orchestrator.simulator.cost import blocks
from kimi_launch.orchestrator.simulator.cost.attention import attend_at_owners
from kimi_launch.orchestrator.simulator.cost.collectives import all_reduce, gather
from kimi_launch.orchestrator.simulator.cost.dense import gated_activation, own_inputs, projections, row_norm
from kimi_launch.orchestrator.simulator.cost.operators import FP32, MlaHeads, product
from kimi_launch.orchestrator.simulator.cost.rank import Held, Rank
from kimi_launch.orchestrator.simulator.cost.work import Collective, Counts, Work, repeated, torch_kernels
from kimi_launch.workers.spec.drafter_config import DrafterConfig

_ROTATION_LAUNCHES = 3  # of `Rope.rotations`


def context_kv(rank: Rank, config: DrafterConfig, rows: int) -> Counts:
    """Counts what the drafter adds to the target's step: it projects the tapped layers, and caches its own rows."""
    stage, stream_rows, value_bytes = rank.stage, rank.settings.stream_rows(rows), rank.value_bytes
    is_sliced = rank.layout.pp_size == 1 and rank.splits_projections(rows)
    inputs = own_inputs(rank, config.target_hidden_size) if is_sliced else config.target_hidden_size
    tap = product(stream_rows, Held.matrix(config.hidden_size, inputs, value_bytes), value_bytes)
    yield from repeated(len(stage.taps), [tap])
    # A tap adds the last block's output to the stream, unless the stage before has, and its product to the taps' sum.
    adds = sum(layer in stage.layers for layer in stage.taps) + max(len(stage.taps) + stage.receives_taps - 1, 0)
    yield torch_kernels(adds, 3 * adds * stream_rows * rank.hidden_bytes)
    if not stage.is_last:
        return
    yield from all_reduce(rank, rows * rank.hidden_bytes, staged=False) if is_sliced else gather(rank, rows)
    yield row_norm(rank, rows, config.hidden_size)
    yield torch_kernels(_ROTATION_LAUNCHES)
    row_proj = product(rows, Held.matrix(config.mla.row_width, config.hidden_size, value_bytes), value_bytes)
    store = Work("mla_store", "elementwise", 1, rows * config.mla.row_width * (value_bytes + rank.cached_value_bytes))
    yield from repeated(config.num_hidden_layers, [row_proj, store])


def draft(rank: Rank, config: DrafterConfig, sequences: int) -> Counts:
    """Counts a run of the draft model, apart from its attention to the context."""
    block, value_bytes, is_windowed = rank.settings.max_draft_len, rank.value_bytes, bool(config.mla.sliding_window)
    rows = sequences * block
    yield torch_kernels(5 + _ROTATION_LAUNCHES + 3 * is_windowed)  # the upload, two tables, and the results
    yield torch_kernels(14 + 2 * is_windowed)  # The anchors come from the slots, and the drafts go there.
    yield blocks.embedding(rank, rows)
    yield from all_reduce(rank, rows * rank.hidden_bytes, staged=False)
    for adds, times in ((False, 1), (True, 2 * config.num_hidden_layers)):
        yield Work("residual_mix", "elementwise", 1, (rows * (2 + 2 * adds) + 1) * rank.hidden_bytes, times=times)
    yield from repeated(config.num_hidden_layers, _attention(rank, config, sequences, block))
    yield from repeated(config.num_hidden_layers, _mlp(rank, rows))
    yield product(rows, rank.lm_head, value_bytes, result_bytes=FP32)
    yield torch_kernels(6)  # The chain of packed tokens is begun, and read.
    yield from repeated(block, _markov_draw(rank, config, sequences))
    if confidence := rank.drafter.get("confidence_head.proj.weight"):
        yield product(rows, confidence, value_bytes, result_bytes=FP32)
        yield torch_kernels(2 + 2 * (config.confidence == "with_markov"))
    else:
        yield torch_kernels(1)


def context_attention(rank: Rank, config: DrafterConfig, sequences: int, contexts: Sequence[int]) -> Work:
    """A block's tokens go to the kernel as further heads. A window begins at the start of a page."""
    window, page = config.mla.sliding_window, rank.settings.tokens_per_block
    seen = [length - max(length - window, 0) // page * page for length in contexts] if window else contexts
    heads = rank.layout.decode_heads(config.mla.num_attention_heads) * rank.settings.max_draft_len
    context = (sum(seen) + sequences - len(contexts)) / rank.layout.dcp_size
    work = MlaHeads(heads, config.mla, rank.value_bytes, rank.cached_value_bytes).decode(sequences, context)
    return work._replace(times=config.num_hidden_layers)


def _attention(rank: Rank, config: DrafterConfig, sequences: int, block: int) -> Counts:
    mla, rows, value_bytes = config.mla, sequences * block, rank.value_bytes
    heads, latent = rank.layout.own_heads(mla.num_attention_heads), mla.kv_lora_rank
    queries, query_width = rows * heads, mla.qk_nope_head_dim + mla.qk_rope_head_dim
    yield from projections(rank, rank.drafter_attention, rows, "in_proj", "query_up", "out_proj")
    stored = 2 * rows * ((mla.q_lora_rank or heads * query_width) + mla.row_width) * value_bytes
    yield Work("mla_store", "elementwise", 1, stored)
    into, out_of = (heads * width * latent for width in (mla.qk_nope_head_dim, mla.v_head_dim))
    folded = (into + queries * (query_width + mla.row_width)) * value_bytes + rows * mla.qk_rope_head_dim * FP32
    yield Work("head_product", "gemm", 1, folded, 2 * rows * into)
    yield from attend_at_owners(rank, sequences, block * heads, mla.row_width, latent)
    moved = ((queries + rows) * mla.row_width + 2 * queries * latent) * value_bytes
    moved += rank.layout.dcp_size * queries * FP32
    yield Work("block_attention", "elementwise", 1, moved, 2 * block * queries * (mla.row_width + latent))
    yield Work(
        "head_product", "gemm", 1, (out_of + queries * (latent + mla.v_head_dim)) * value_bytes, 2 * rows * out_of
    )
    yield from all_reduce(rank, rows * rank.hidden_bytes)


def _mlp(rank: Rank, rows: int) -> Counts:
    yield from projections(rank, rank.drafter_mlp, rows, "gate_up", "down")
    yield gated_activation(rank, rows, rank.drafter_mlp.weights["down"].shape[1])
    yield from all_reduce(rank, rows * rank.hidden_bytes)


def _markov_draw(rank: Rank, config: DrafterConfig, sequences: int) -> Counts:
    ranks, tokens = rank.layout.attn_tp_size, rank.lm_head.shape[0]
    moved = sequences * tokens * FP32 + (tokens + sequences) * config.markov_rank * rank.value_bytes
    yield Work("markov_draw", "gemm", 1, moved, 2 * sequences * tokens * config.markov_rank)
    if ranks > 1:
        yield Collective("all_gather", ranks, ranks * sequences * blocks.INT64)
