"""These functions count DSpark's work on one rank, as `workers/model/dspark.py` does it, mostly in torch's kernels."""

from collections.abc import Sequence

from kimi_launch.orchestrator.simulator.cost import blocks
from kimi_launch.orchestrator.simulator.cost.attention import attend_at_owners
from kimi_launch.orchestrator.simulator.cost.collectives import all_reduce
from kimi_launch.orchestrator.simulator.cost.dense import projections
from kimi_launch.orchestrator.simulator.cost.operators import FP32, MlaHeads, product
from kimi_launch.orchestrator.simulator.cost.rank import Held, Rank
from kimi_launch.orchestrator.simulator.cost.work import Counts, Work, repeated, torch_kernels
from kimi_launch.workers.spec.drafter_config import DrafterConfig


def context_kv(rank: Rank, config: DrafterConfig, rows: int) -> Counts:
    """Counts what the drafter adds to the target's step: it projects the tapped layers, and caches its own rows."""
    stage, stream_rows = rank.stage, rank.settings.stream_rows(rows)
    tap, stream_bytes = (
        Held.matrix(config.hidden_size, config.target_hidden_size, rank.value_bytes),
        stream_rows * rank.hidden_bytes,
    )
    yield from repeated(len(stage.taps), [product(stream_rows, tap, rank.value_bytes)])
    # A tap adds the last block's output to the stream, unless the stage before has, and its product to the taps' sum.
    adds = sum(layer in stage.layers for layer in stage.taps) + max(len(stage.taps) + stage.receives_taps - 1, 0)
    yield torch_kernels(adds, 3 * adds * stream_bytes)
    if not stage.is_last:
        return
    yield torch_kernels(4, 2 * rows * rank.hidden_bytes)  # the sum's norm and RoPE's angles
    row_proj = Held.matrix(config.mla.row_width, config.hidden_size, rank.value_bytes)
    store_launches = 3 + _rotation(rank) + 2 * rank.settings.fp8_cache
    store = torch_kernels(store_launches, 6 * rows * config.mla.row_width * rank.value_bytes)
    yield from repeated(config.num_hidden_layers, [product(rows, row_proj, rank.value_bytes), store])


def draft(rank: Rank, config: DrafterConfig, sequences: int) -> Counts:
    """Counts a run of the draft model, apart from its attention to the context."""
    block, value_bytes = rank.settings.max_draft_len, rank.value_bytes
    rows = sequences * block
    # The upload, the page table, RoPE's angles, the last norm and the results.
    yield torch_kernels(10 + 3 * bool(config.mla.sliding_window))
    yield torch_kernels(
        14 + 2 * bool(config.mla.sliding_window)
    )  # The anchors come from the slots, and the drafts go there.
    yield blocks.embedding(rank, rows)
    yield from all_reduce(rank, rows * rank.hidden_bytes, staged=False)
    yield from repeated(config.num_hidden_layers, _attention(rank, config, sequences, block))
    yield from repeated(config.num_hidden_layers, _mlp(rank, rows))
    yield product(rows, rank.lm_head, value_bytes, result_bytes=FP32)
    vocab = rank.lm_head.shape[0]
    markov = product(sequences, Held.matrix(vocab, config.markov_rank, value_bytes), value_bytes)
    added = torch_kernels(2, sequences * vocab * (2 * FP32 + value_bytes))
    yield from repeated(block, [markov, added, *blocks.pick(rank, sequences)])
    if confidence := rank.drafter.get("confidence_head.proj.weight"):
        inputs = confidence.shape[1]
        yield Work("gemm", "gemm", 1, ((rows + 1) * (inputs + 1)) * FP32, 2 * rows * inputs)
        yield torch_kernels(2 + 3 * rank.casts + 2 * (config.confidence == "with_markov"))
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
    yield from projections(rank, rank.drafter_attention, rows, "in_proj", "query_up", "out_proj")
    yield _batched_product(heads, rows, mla.qk_nope_head_dim, latent, value_bytes)
    yield _batched_product(sequences, block * heads, mla.row_width, block, FP32)
    yield _batched_product(sequences, block * heads, block, latent, FP32, adds=True)
    yield _batched_product(heads, rows, latent, mla.v_head_dim, value_bytes)
    yield from attend_at_owners(rank, sequences, block * heads, mla.row_width, latent)
    norms = 2 + bool(mla.q_lora_rank)
    moved = rows * (5 * rank.hidden_bytes + heads * latent * (6 * value_bytes + 4 * rank.casts * FP32))
    yield torch_kernels(norms + 2 * _rotation(rank) + 10 + 3 * rank.casts, moved)
    yield from all_reduce(rank, rows * rank.hidden_bytes, staged=False)


def _mlp(rank: Rank, rows: int) -> Counts:
    yield from projections(rank, rank.drafter_mlp, rows, "gate_up", "down")
    width_bytes = rank.drafter_mlp.weights["down"].shape[1] * rank.value_bytes
    yield torch_kernels(4, 5 * rows * (rank.hidden_bytes + width_bytes))
    yield from all_reduce(rank, rows * rank.hidden_bytes, staged=False)


def _rotation(rank: Rank) -> int:
    """Counts RoPE's launches: a copy in FP32, the product, and a cast back."""
    return 2 + rank.casts


def _batched_product(
    matrices: int, rows: int, inputs: int, outputs: int, value_bytes: int, *, adds: bool = False
) -> Work:
    one = product(rows, Held.matrix(outputs, inputs, value_bytes), value_bytes, adds=adds)
    return one._replace(bytes=matrices * one.bytes, flops=matrices * one.flops)
