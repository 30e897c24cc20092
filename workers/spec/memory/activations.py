"""These allowances bound a step's activation memory. Tests hold them above the peaks traced on `meta` tensors.

Sizes follow the layers' own temporaries; `item` is the model dtype's bytes, and 4 is FP32's.
"""

from dataclasses import replace

from kimi_launch.kernels.registry.mla_prefill_plan import MIN_PART_ROWS, PARTS_PER_SM, QUERY_TILE
from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS, TORCH_PREFILL_ROWS
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.graph_sizes import prefill_graph_rows, with_tapes
from kimi_launch.workers.spec.memory.feed_forward import feed_forward_bytes, moe_bytes
from kimi_launch.workers.spec.memory.kv_cache import mla_page_arrays
from kimi_launch.workers.spec.memory.sizing import MAX_DEFERRED_ROWS, SCORED_ROWS, TOWER_PIECE_PATCHES, image_rows
from kimi_launch.workers.spec.memory.sparse_attention import (
    indexer_input_width,
    sparse_decode_bytes,
    sparse_prefill_bytes,
)
from kimi_launch.workers.spec.model_config import MlaConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES

FRAGMENTATION = 1.25  # the caching allocator reserves more than is live
GRAPH_BYTES = 64 * 2**20  # of the driver's, for each graph
CUBLAS_WORKSPACE_BYTES = 32 * 2**20  # torch keeps one for each stream, and graphs are captured on their own
MOST_SMS = 160  # no GPU has more multiprocessors
KDA_CHUNK = 64  # the most padding that a span can bring
# For each logit of a rank's share of the vocabulary:
PENALTY_BYTES = 32  # itself, its adjusted copy, and the penalties' terms
DRAFTING_BYTES = 32  # itself and 64-bit noise
SCORING_BYTES = 20  # itself, the last piece's, and their normalising
# For each logit of the whole vocabulary, which top-k and top-p need:
GATHERED_BYTES = 8  # as gathered, and laid out by row
TORCH_DRAW_BYTES = 56  # those, 64-bit noise and a sort


def step_bytes(settings: EngineSettings, tokens: int) -> int:
    """Returns the peak of a step of `tokens`, beyond the buffer of block residuals."""
    model, item = settings.model, DTYPE_BYTES[settings.dtype]
    stream = 4 * tokens * model.hidden_size * item  # the running sum, a block's input, and two blocks' outputs
    blocks = [
        _attention_bytes(settings, tokens) + attention_workspace_bytes(settings, tokens),
        feed_forward_bytes(settings, tokens, model.intermediate_size if model.first_k_dense_replace else 0),
        moe_bytes(settings, tokens),
        _sampling_bytes(settings, _decode_rows(settings, tokens)),
        SCORED_ROWS * _vocabulary_share(settings) * SCORING_BYTES,
    ]
    if settings.kernels.backends()["residual_mix"] == "torch":
        blocks.append((model.num_block_residuals + 3) * tokens * model.hidden_size * (item + 4))  # the mix, unfused
    if settings.drafter:
        # Auxiliary hidden states, with earlier steps'.
        stream += (tokens + MAX_DEFERRED_ROWS) * model.hidden_size * item
        # One layer's term of the auxiliary hidden states is in flight, or else their norm.
        blocks.append(2 * (tokens + MAX_DEFERRED_ROWS) * model.hidden_size * max(item, 4))
        blocks.append(_drafting_bytes(settings, settings.drafter, min(tokens, settings.max_batch_size)))
    return int(FRAGMENTATION * (stream + max(blocks) + _sent_bytes(settings, tokens)))


def image_step_bytes(settings: EngineSettings) -> int:
    """Returns what the largest image adds to the fullest step's peak. The tower ends before the first layer starts."""
    if (vision := settings.model.vision) is None or not settings.stage.is_first:
        return 0
    item, hidden, tokens = DTYPE_BYTES[settings.dtype], settings.model.hidden_size, settings.max_num_tokens
    patches, patch_values = image_rows(settings) * vision.merged_patches, 3 * vision.patch_size**2
    piece = min(patches, TOWER_PIECE_PATCHES)
    throughout = patches * (
        patch_values + vision.vt_hidden_size * item + vision.qkv_hidden_size // vision.vt_num_attention_heads * 4
    )
    embedding = patches * (patch_values + 2 * vision.vt_hidden_size * 4)
    attention = patches * (4 * vision.qkv_hidden_size * item + 4 * vision.vt_num_attention_heads)
    widest = max(
        vision.qkv_hidden_size * (3 * item + 16), 2 * vision.vt_intermediate_size * item, 12 * patch_values, 4 * hidden
    )
    tower = throughout + max(embedding, attention) + piece * (widest + 12 * vision.vt_hidden_size)
    step_rows = tokens * (hidden * item + 8)
    return step_rows + max(int(FRAGMENTATION * tower) - step_bytes(settings, tokens), 0)


def graph_bytes(settings: EngineSettings) -> int:
    """Returns the bytes of all CUDA graphs, the drafter's included, with the pool of activations that they share."""
    batches = settings.cuda_graph_batch_sizes
    if not batches or not settings.kernels.capability:
        return 0
    count = len(batches) * (2 if settings.drafter else 1) + len(settings.verify_graph_rows)
    count += len(prefill_graph_rows(settings))  # The pieces of one have about as many kernels as a decode graph.
    return count * GRAPH_BYTES + CUBLAS_WORKSPACE_BYTES + graph_pool_bytes(settings)


def tape_bytes(settings: EngineSettings) -> int:
    """Returns the size of the pool that a CPU's tapes share. It rounds blocks up, and keeps collectives' buffers."""
    if not settings.cpu_graphs:
        return 0
    largest = replace(settings, cuda_graph_batch_sizes=with_tapes(settings).cuda_graph_batch_sizes[-1:])
    rows, ranks = max(largest.cuda_graph_batch_sizes + largest.verify_graph_rows), settings.parallel_config.tp_size
    a_layer = 4 * (1 + ranks) * rows * settings.model.hidden_size * DTYPE_BYTES[settings.dtype]
    return 2 * (graph_pool_bytes(replace(largest, max_seq_len=1)) + len(settings.stage.layers) * a_layer)


def graph_pool_bytes(settings: EngineSettings) -> int:
    """Returns the size of that pool, with the buffers of the attention that runs in a prefill graph's breaks."""
    mla, item, prefill_rows = settings.model.mla, DTYPE_BYTES[settings.dtype], prefill_graph_rows(settings)
    decode_rows = settings.cuda_graph_batch_sizes + settings.verify_graph_rows
    rows, tokens = max(decode_rows), max(prefill_rows, default=0)
    decode = _target_decode_bytes(settings, rows)
    blocks = [
        _attention_bytes(settings, rows) + decode + _exchanged_bytes(settings, rows) + moe_bytes(settings, rows),
        _attention_bytes(settings, tokens) + _recurrence_bytes(settings, tokens),
        moe_bytes(settings, tokens) if tokens else 0,
        feed_forward_bytes(settings, max(rows, tokens), settings.model.intermediate_size),
    ]
    if settings.drafter:
        blocks.append(_drafting_bytes(settings, settings.drafter, settings.cuda_graph_batch_sizes[-1]))
    # These are a step's four tensors and the auxiliary hidden states.
    stream = 5 * max(rows, tokens) * settings.model.hidden_size * item
    # Every graph keeps its result: the output that is sent on, or else the hidden states, and a decode's logits.
    if settings.stage.is_last:
        results = sum(decode_rows + prefill_rows) * settings.model.hidden_size * item
        results += sum(decode_rows) * _vocabulary_share(settings) * 4
        if settings.kernels.backends()["draw"] == "torch":
            blocks.append(rows * _vocabulary_share(settings) * DRAFTING_BYTES)
    else:
        kept_rows = sum(map(settings.stream_rows, decode_rows + prefill_rows))
        results = settings.stage.num_vectors_sent * kept_rows * settings.model.hidden_size * item
    head_width = mla.qk_nope_head_dim + mla.qk_rope_head_dim + 2 * mla.v_head_dim
    buffers = tokens * settings.parallel_config.own_heads(mla.num_attention_heads) * head_width * item
    buffers += tokens * indexer_input_width(settings.model) * item
    return buffers + int(FRAGMENTATION * (stream + results + max(blocks)))


def attention_workspace_bytes(settings: EngineSettings, tokens: int | None = None) -> int:
    """Returns the attention kernels' scratch memory, which a step with no cache metadata never asks for."""
    tokens = tokens or settings.max_num_tokens
    decodes, dsa = _decode_rows(settings, tokens), settings.model.dsa
    prefill = sparse_prefill_bytes(settings, dsa, tokens) if dsa else _dense_prefill_bytes(settings, tokens)
    mla = prefill + _target_decode_bytes(settings, decodes) + _dcp_bytes(settings, decodes)
    return max(_recurrence_bytes(settings, tokens), mla)


def _dense_prefill_bytes(settings: EngineSettings, tokens: int) -> int:
    mla, item = settings.model.mla, DTYPE_BYTES[settings.dtype]
    rows = min(
        TORCH_PREFILL_ROWS if settings.kernels.backends()["mla_prefill"] == "torch" else MLA_PREFILL_ROWS,
        min(tokens, settings.max_batch_size) * settings.max_seq_len,
    )
    heads = settings.parallel_config.own_heads(mla.num_attention_heads)
    prefill = rows * (heads * (mla.qk_nope_head_dim + mla.v_head_dim) + 2 * mla.row_width) * item
    prefill += tokens * heads * (mla.v_head_dim + 1) * (4 + item)
    if "torch" in settings.kernels.backends().values():
        return prefill + 4 * (prefill + tokens * heads * mla.qk_nope_head_dim)
    split_tiles = min(rows // MIN_PART_ROWS * tokens * heads, PARTS_PER_SM * MOST_SMS * QUERY_TILE)
    return prefill + split_tiles * (mla.v_head_dim + 1) * 4


def _target_decode_bytes(settings: EngineSettings, rows: int) -> int:
    mla, dsa = settings.model.mla, settings.model.dsa
    if dsa:
        return sparse_decode_bytes(settings, dsa, rows)
    return _decode_bytes(settings, mla, rows, settings.parallel_config.decode_heads(mla.num_attention_heads))


def _recurrence_bytes(settings: EngineSettings, tokens: int) -> int:
    kda, sequences = settings.model.kda, min(tokens, settings.max_batch_size)
    heads = settings.parallel_config.own_heads(kda.num_heads)
    values = (tokens + KDA_CHUNK * sequences) * heads * (kda.head_dim + KDA_CHUNK // 2)
    if "torch" in settings.kernels.backends().values():
        return 4 * (20 * values + 2 * sequences * heads * kda.head_dim**2)
    return 9 * values * DTYPE_BYTES[settings.dtype]


def _sent_bytes(settings: EngineSettings, tokens: int) -> int:
    """Returns the size of a stage's output, for this step and for each that the next stage may have yet to take."""
    vector_bytes = settings.model.hidden_size * DTYPE_BYTES[settings.dtype]
    rows = min(tokens, settings.max_stream_rows)
    return (1 + settings.max_steps_in_flight) * settings.stage.num_vectors_sent * rows * vector_bytes


def _decode_rows(settings: EngineSettings, tokens: int) -> int:
    """Each verified draft is a row of the MLA decode kernel's, and of the sampler's."""
    return min(tokens, settings.max_batch_size * (1 + settings.max_draft_len))


def _vocabulary_share(settings: EngineSettings) -> int:
    return -(-settings.model.vocab_size // settings.parallel_config.attn_tp_size)


def _sampling_bytes(settings: EngineSettings, rows: int) -> int:
    vocab = settings.model.vocab_size
    if settings.kernels.backends()["draw"] == "torch":
        return rows * vocab * TORCH_DRAW_BYTES
    return rows * (_vocabulary_share(settings) * PENALTY_BYTES + vocab * GATHERED_BYTES)


def _decode_bytes(settings: EngineSettings, mla: MlaConfig, rows: int, heads: int) -> int:
    # Split-context partial results: a few hundred programs' worth, or one for each row.
    # FlashInfer's verification pads each run's queries to 128 heads.
    padded_runs = 2 * 128 * min(rows, settings.max_batch_size) if settings.max_draft_len else 0
    partial = (2**14 + max(4 * rows * heads, padded_runs)) * mla.row_width * 4
    tables = 2 * rows * settings.pages_for(settings.max_seq_len) * 4
    if "torch" not in settings.kernels.backends().values():
        return partial + tables
    return (
        partial
        + tables
        + min(2**16, rows * settings.max_seq_len) * 2 * (mla.row_width + max(heads, mla.num_attention_heads)) * 4
    )


def _drafting_bytes(settings: EngineSettings, drafter: DrafterConfig, sequences: int) -> int:
    """Returns the drafter's peak. Each sequence's block reaches the decode kernel as further heads of one row."""
    mla, parallel_config, item = drafter.mla, settings.parallel_config, DTYPE_BYTES[settings.dtype]
    tokens, heads = (
        sequences * settings.max_draft_len,
        settings.max_draft_len * parallel_config.decode_heads(mla.num_attention_heads),
    )
    attention = _decode_bytes(settings, mla, sequences, heads) + sequences * heads * mla.row_width * (4 * item + 4)
    # The block attends to itself in FP32.
    attention += tokens * parallel_config.own_heads(mla.num_attention_heads) * mla.row_width * 8
    feed_forward = tokens * -(-drafter.intermediate_size // parallel_config.attn_tp_size) * 4 * item
    layers = tokens * 5 * drafter.hidden_size * item + max(attention, feed_forward)
    return max(layers, tokens * _vocabulary_share(settings) * DRAFTING_BYTES)


def _dcp_bytes(settings: EngineSettings, decodes: int) -> int:
    """Returns what DCP adds: a prefill's gathered pages or, before them, the neighbours' decode queries and outputs."""
    if settings.parallel_config.dcp_size == 1:
        return 0
    gathered = settings.pages_for(settings.max_seq_len) * sum(array.nbytes for array in mla_page_arrays(settings))
    return max(gathered, _exchanged_bytes(settings, decodes))


def _exchanged_bytes(settings: EngineSettings, decodes: int) -> int:
    mla, parallel_config, item = settings.model.mla, settings.parallel_config, DTYPE_BYTES[settings.dtype]
    queries = decodes * parallel_config.decode_heads(mla.num_attention_heads) if parallel_config.dcp_size > 1 else 0
    return queries * mla.row_width * (4 * item + 4)


def _attention_bytes(settings: EngineSettings, tokens: int) -> int:
    """Returns the bytes of the projections on either side of the attention kernels."""
    kda, mla, parallel_config = settings.model.kda, settings.model.mla, settings.parallel_config
    recurrent = 7 * parallel_config.own_heads(kda.num_heads) * kda.head_dim + 2 * kda.head_dim
    latent = parallel_config.own_heads(mla.num_attention_heads) * (
        mla.qk_nope_head_dim + mla.qk_rope_head_dim + 4 * mla.v_head_dim
    )
    latent += 2 * (mla.q_lora_rank or 0) + 3 * mla.row_width
    if dsa := settings.model.dsa:  # The keys' norm may work in FP32.
        latent += dsa.index_num_heads + 9 * dsa.index_head_dim
    return tokens * max(recurrent, latent) * DTYPE_BYTES[settings.dtype]
