"""The Triton version of KDA prefill prepares every chunk, carries the state through them, then norms and gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kimi_launch.kernels.common.spans import KdaSpans, kda_chunk_size
from kimi_launch.kernels.common.triton_common import (
    await_inputs,
    cdiv,
    dot,
    has_ample_shared_memory,
    heads_per_program,
    inverse_rms,
    load_chunk,
    only_if,
    operand_type,
    padded,
    program_heads,
    widened,
)
from kimi_launch.kernels.kda.prefill.triton_chunks import chunks_of, new_output, prepare_chunks
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights
from kimi_launch.kernels.registry.tuning import launch_config

NORM_TILE = 4096  # elements


def kda_prefill(inputs: KdaInputs, weights: KdaWeights, state: Tensor, slots: Tensor, spans: KdaSpans) -> Tensor:
    _, heads, dim, _ = state.shape
    qkv = inputs.qkv
    is_fp32 = qkv.dtype == torch.float32
    block_h, block_d = heads_per_program(heads), padded(dim)
    chunk_size = kda_chunk_size(dim, qkv.element_size())
    table = chunks_of(spans, chunk_size)
    terms = prepare_chunks(inputs, weights, table.chunks, chunk_size)

    config = launch_config(
        "kda_recurrence",
        (heads, dim, qkv.element_size()),
        len(qkv),
        # The state's value columns never meet, and they are the only parallelism that one span has.
        values=16 if heads <= 16 or is_fp32 else 32,
        warps=8 if is_fp32 else 4,
        # Half of them go to the chunk table, which addresses the other loads.
        stages=5 if has_ample_shared_memory(qkv.device) else 3,
    )
    block_v = min(block_d, widened(config["values"]))
    out = new_output(inputs.gate, spans)
    _, _, prefix_lens = spans.table
    _recurrence_kernel[cdiv(dim, block_v), heads // block_h, len(slots)](
        qkv[:, 2 * heads * dim :],
        *terms,
        *table,
        prefix_lens,
        slots,
        state,
        out,
        qkv.stride(0),
        state.stride(0),
        HEADS=heads,
        DIM=dim,
        CHUNK=chunk_size,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
        BLOCK_V=block_v,
        OPERAND=operand_type(qkv.dtype),
        num_warps=config["warps"],
        num_stages=config["stages"],
        launch_pdl=True,
    )
    return gated_norm_in_place(out, inputs.gate, weights)


def gated_norm_in_place(out: Tensor, gate: Tensor, weights: KdaWeights) -> Tensor:
    """Applies the gated RMSNorm to the contiguous `out`, [tokens, heads * dim], and returns it."""
    heads, dim = len(weights.a_log), len(weights.norm)
    block_d = padded(dim)
    block_r = widened(NORM_TILE) // block_d
    _gated_norm_kernel[(cdiv(len(out) * heads, block_r),)](
        out,
        gate,
        weights.norm,
        len(out),
        gate.stride(0),
        weights.eps,
        HEADS=heads,
        DIM=dim,
        BLOCK_R=block_r,
        BLOCK_D=block_d,
        launch_pdl=True,
    )
    return out


@triton.jit(do_not_specialize=["prefix_lens_ptr", "slots_ptr"])
def _recurrence_kernel(
    values_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    read_keys_ptr: tl.tensor,
    write_keys_ptr: tl.tensor,
    solver_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    prefix_lens_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    state_ptr: tl.tensor,
    out_ptr: tl.tensor,
    values_stride: int,
    slot_stride: int,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    OPERAND: tl.constexpr,
) -> None:
    """Computes the three lines of `ChunkTerms`, for some value columns of one span's state."""
    value = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    head = program_heads(1, BLOCK_H)
    span = tl.program_id(2)
    await_inputs()
    first_chunk, end_chunk = tl.load(bounds_ptr + span), tl.load(bounds_ptr + span + 1)
    if first_chunk == end_chunk:
        return
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    key, state_row = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_D)[:, None]

    state_ptrs = state_ptr + (head * DIM + state_row) * DIM + value
    in_state = (state_row < DIM) & (value < DIM)
    slot = tl.load(slots_ptr + span).to(tl.int64)
    state = tl.load(state_ptrs + slot * slot_stride, only_if(tl.load(prefix_lens_ptr + span) > 0, in_state), 0.0)

    for chunk in range(first_chunk, end_chunk):
        _span, start, length, snapshot_slot = load_chunk(chunks_ptr, chunk)
        token = start + i
        term_row = token * HEADS + head
        in_chunk = i < length
        is_key, is_value = in_chunk & (key < DIM), in_chunk & (value < DIM)

        values = tl.load(values_ptr + token * values_stride + head * DIM + value, is_value, 0.0)
        read_keys = tl.load(read_keys_ptr + term_row * DIM + key, is_key, 0.0)
        solver = tl.load(solver_ptr + term_row * CHUNK + j, in_chunk, 0.0)
        writes = dot(solver, values.to(tl.float32) - dot(read_keys, state, None, OPERAND), None, OPERAND)

        queries = tl.load(queries_ptr + term_row * DIM + key, is_key, 0.0)
        scores = tl.load(scores_ptr + term_row * CHUNK + j, in_chunk, 0.0)
        out = dot(scores, writes, dot(queries, state, None, OPERAND), OPERAND)
        tl.store(out_ptr + term_row * DIM + value, out, is_value)

        write_keys = tl.load(write_keys_ptr + term_row * DIM + key, is_key, 0.0)
        decay_row = tl.cast(chunk, tl.int64) * HEADS + head
        decay = tl.load(decay_ptr + decay_row * DIM + state_row, state_row < DIM, 0.0)
        state = dot(tl.trans(write_keys), writes, state * decay, OPERAND)
        if snapshot_slot >= 0:
            tl.store(state_ptrs + snapshot_slot * slot_stride, state, in_state)

    tl.store(state_ptrs + slot * slot_stride, state, in_state)


@triton.jit(do_not_specialize=["tokens"])
def _gated_norm_kernel(
    out_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    tokens: int,
    gate_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    token, head = (row // HEADS).to(tl.int64), row % HEADS
    column = tl.arange(0, BLOCK_D)[None, :]
    mask = (token < tokens) & (column < DIM)
    out_ptrs = out_ptr + row.to(tl.int64) * DIM + column
    await_inputs()
    out = tl.load(out_ptrs, mask, 0.0).to(tl.float32)
    gate = tl.load(gate_ptr + token * gate_stride + head * DIM + column, mask, 0.0).to(tl.float32)
    norm = tl.load(norm_ptr + column, column < DIM, 0.0)
    tl.store(out_ptrs, out * inverse_rms(out, eps, DIM) * norm * tl.sigmoid(gate), mask)
