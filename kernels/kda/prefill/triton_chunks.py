"""This part of the chunked delta rule needs no state, and so runs for all chunks at once.

With `D(j, i)` the decay over tokens `j + 1` to `i`, a chunk needs `q_i . D(j, i) k_j` and
`k_i . D(j, i) k_j` for every `j < i`. Each such pair lies in the two halves of exactly one aligned
block of 2, 4, 8, ... tokens, and `D` factors at the border between those halves. That makes one matrix
product for each block size. Decays are only ever multiplied, so no gate can overflow or cancel.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.spans import KdaSpans, PaddedSpans
from kimi_launch.kernels.common.triton_common import (
    ChunkTable,
    await_inputs,
    chunk_table,
    dot,
    heads_per_program,
    load_chunk,
    operand_type,
    padded,
    program_heads,
    widened,
)
from kimi_launch.kernels.kda.triton_delta_rule import inverse_length, kda_decay
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights
from kimi_launch.kernels.registry.tuning import launch_config


class ChunkTerms(NamedTuple):
    """These terms are all that the recurrence needs of each chunk. One that starts from state `S` gives

    writes  = solver @ (values - read_keys @ S)
    outputs = queries @ S + scores @ writes
    next S  = decay * S + write_keys.T @ writes
    """

    queries: Tensor  # [tokens, heads, dim], decayed from the chunk's start
    read_keys: Tensor  # [tokens, heads, dim], decayed from the chunk's start
    write_keys: Tensor  # [tokens, heads, dim], decayed to the chunk's end
    solver: Tensor  # [tokens, heads, chunk size]
    scores: Tensor  # [tokens, heads, chunk size]
    decay: Tensor  # FP32 [chunks, heads, dim]


def chunks_of(spans: KdaSpans, size: int) -> ChunkTable:
    """Returns a table of chunks of at most `size` tokens."""
    if not isinstance(spans, PaddedSpans):
        return chunk_table(spans, size)
    assert spans.chunk_size <= size
    return ChunkTable(spans.chunks, spans.bounds)


def new_output(like: Tensor, spans: KdaSpans) -> Tensor:
    return like.new_zeros(like.shape) if isinstance(spans, PaddedSpans) else like.new_empty(like.shape)


def prepare_chunks(inputs: KdaInputs, weights: KdaWeights, chunks: Tensor, size: int) -> ChunkTerms:
    qkv = inputs.qkv
    (tokens, heads), dim = inputs.beta.shape, len(weights.norm)
    terms = ChunkTerms._make(
        [qkv.new_empty(tokens, heads, width) for width in (dim, dim, dim, size, size)]
        + [qkv.new_empty(len(chunks), heads, dim, dtype=torch.float32)]
    )
    block_h = heads_per_program(heads)
    config = launch_config("kda_prepare", (heads, dim, qkv.element_size()), tokens, slice=32, warps=8)
    _prepare_kernel[len(chunks), heads // block_h](
        qkv,
        inputs.decay,
        inputs.beta,
        weights.a_log,
        weights.dt_bias,
        chunks,
        *terms,
        qkv.stride(0),
        inputs.decay.stride(0),
        inputs.beta.stride(0),
        LOWER_BOUND=weights.gate_lower_bound,
        QUERY_SCALE=dim**-0.5,
        HEADS=heads,
        DIM=dim,
        LEVELS=size.bit_length() - 1,
        BLOCK_H=block_h,
        BLOCK_D=padded(dim),
        SLICE=min(padded(dim), widened(config["slice"])),
        OPERAND=operand_type(qkv.dtype),
        SOLVER_PRECISION="ieee" if qkv.dtype == torch.float32 else "tf32",
        num_warps=config["warps"],
        num_stages=1,
        launch_pdl=True,
    )
    return terms


@triton.jit
def _invert(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Returns the inverse of `I + lower`, by merging inverted diagonal blocks two at a time.

    Unlike a power series, this forms only parts of the answer, which stay small when keys repeat.
    """
    distance = tl.arange(0, 1 << LEVELS)[:, None] ^ tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        coupling = tl.where(distance >> level == 1, lower, 0.0)
        coupling = tl.dot(inverse, coupling, input_precision=PRECISION)
        inverse -= tl.dot(coupling, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["beta_ptr"])
def _prepare_kernel(
    qkv_ptr: tl.tensor,
    z_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    a_log_ptr: tl.tensor,
    dt_bias_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    read_keys_ptr: tl.tensor,
    write_keys_ptr: tl.tensor,
    solver_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    qkv_stride: int,
    z_stride: int,
    beta_stride: int,
    LOWER_BOUND: tl.constexpr,
    QUERY_SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    SLICE: tl.constexpr,
    OPERAND: tl.constexpr,
    SOLVER_PRECISION: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = 1 << LEVELS
    chunk = tl.program_id(0).to(tl.int64)
    head = program_heads(1, BLOCK_H)
    await_inputs()
    _span, start, length, _snapshot_slot = load_chunk(chunks_ptr, chunk)
    if length == 0:
        return
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    token = start + i
    in_chunk = i < length
    q_ptrs = qkv_ptr + token * qkv_stride + head * DIM
    k_ptrs = q_ptrs + HEADS * DIM
    term_row = token * HEADS + head

    whole = tl.arange(0, BLOCK_D)[None, :]
    in_head = in_chunk & (whole < DIM)
    q_scale = inverse_length(tl.load(q_ptrs + whole, in_head, 0.0).to(tl.float32)) * QUERY_SCALE
    k_scale = inverse_length(tl.load(k_ptrs + whole, in_head, 0.0).to(tl.float32))
    a_log = tl.load(a_log_ptr + head)

    scores = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    overlaps = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
    for first in range(0, DIM, SLICE):  # a slice of the key channels at a time, to stay in registers
        column = first + tl.arange(0, SLICE)[None, :]
        mask = in_chunk & (column < DIM)
        q = tl.load(q_ptrs + column, mask, 0.0).to(tl.float32) * q_scale
        k = tl.load(k_ptrs + column, mask, 0.0).to(tl.float32) * k_scale
        z = tl.load(z_ptr + token * z_stride + head * DIM + column, mask, 0.0).to(tl.float32)
        z += tl.load(dt_bias_ptr + head * DIM + column, column < DIM, 0.0)
        scores += tl.where(i == j, tl.sum(q * k, -1, keep_dims=True), 0.0)

        # The decay within a token's block, which doubles at each level: through the token, and after it.
        through = tl.where(mask, kda_decay(z, a_log, LOWER_BOUND), 1.0)
        after = tl.full(through.shape, 1.0, tl.float32)
        for level in range(LEVELS):
            in_right_half = (i >> level) & 1 == 1
            to_border = tl.where(in_right_half, through, after)
            keys = (k * to_border).to(OPERAND)
            across = in_right_half & ((i ^ j) >> level == 1)
            scores += tl.where(across, dot(q * to_border, tl.trans(keys), None, OPERAND), 0.0)
            overlaps += tl.where(across, dot(keys, tl.trans(keys), None, OPERAND), 0.0)

            own_half, sibling = tl.broadcast(through * after, i ^ (1 << level))
            other_half = tl.gather(own_half, sibling, -2)
            through = tl.where(in_right_half, through * other_half, through)
            after = tl.where(in_right_half, after, after * other_half)

        tl.store(queries_ptr + term_row * DIM + column, q * through, mask)
        tl.store(read_keys_ptr + term_row * DIM + column, k * through, mask)
        tl.store(write_keys_ptr + term_row * DIM + column, k * after, mask)
        decay = tl.min(through, -2, keep_dims=True)  # the last token's
        tl.store(decay_ptr + (chunk * HEADS + head) * DIM + column, decay, column < DIM)

    tl.store(scores_ptr + term_row * CHUNK + j, scores, in_chunk)
    beta = tl.sigmoid(tl.load(beta_ptr + token * beta_stride + head, in_chunk, 0.0).to(tl.float32))
    solver = _invert(beta * overlaps, LEVELS, SOLVER_PRECISION) * tl.trans(beta)
    tl.store(solver_ptr + term_row * CHUNK + j, solver, in_chunk)
