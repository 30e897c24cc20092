"""This version of KDA prefill runs FlashInfer's CuTe DSL kernel, which is compiled on the rank, once.

FlashInfer has two routes through it, and this takes the one that it calls the engine. The other reads the spans back
from the device, and in FlashInfer 0.7.6 lacks one of its barriers.

Its states are the transposes of ours, so they are copied in and out. Its own snapshots lie at even intervals, so a step
is cut at each of ours, and each segment is a call.
"""

from functools import cache, lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.spans import KdaSpans, PrefillMetadata, StateSnapshot
from kimi_launch.kernels.common.upload import upload_together
from kimi_launch.kernels.kda.prefill import triton_impl
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights
from kimi_launch.kernels.registry.flashinfer_install import flashinfer_module


class _Segment(NamedTuple):
    """A segment is a range of a step's rows with no snapshot before the end of a span's part in it."""

    rows: slice
    which: slice  # of the step's spans
    spans: PrefillMetadata  # their parts
    bounds: Tensor  # int64 [spans + 1]
    order: Tensor  # int32 [spans]: the longest first
    has_prefix: Tensor  # bool [spans, 1, 1, 1]


def kda_prefill(inputs: KdaInputs, weights: KdaWeights, state: Tensor, slots: Tensor, spans: KdaSpans) -> Tensor:
    if not isinstance(spans, PrefillMetadata):  # a graph's spans, which only the device knows
        return triton_impl.kda_prefill(inputs, weights, state, slots, spans)
    outputs = []
    for segment in plan_segments(spans):
        own_inputs, own_slots = inputs.rows(segment.rows), slots[segment.which]
        if max(segment.spans.lengths) == 1:  # FlashInfer would take it for a decode, with another kernel
            outputs.append(triton_impl.kda_prefill(own_inputs, weights, state, own_slots, segment.spans))
        else:
            outputs.append(_advance(own_inputs, weights, state, own_slots, segment))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


@lru_cache(maxsize=4)
def plan_segments(spans: PrefillMetadata) -> list[_Segment]:
    slot_at = {spans.starts[snapshot.span] + snapshot.tokens: snapshot.slot for snapshot in spans.snapshots}
    ends = list(accumulate(spans.lengths))
    segments = []
    for first, end in pairwise([0, *sorted(slot_at.keys() - ends), ends[-1]]):
        held = [span for span, start in enumerate(spans.starts) if start < end and ends[span] > first]
        parts = [(max(spans.starts[span], first), min(ends[span], end)) for span in held]
        lengths = tuple(stop - start for start, stop in parts)
        prefix_lens = tuple(spans.prefix_lens[span] + max(first - spans.starts[span], 0) for span in held)
        snapshots = tuple(
            StateSnapshot(part, stop - start, slot_at[stop])
            for part, (start, stop) in enumerate(parts)
            if stop in slot_at
        )
        tables: list[np.ndarray] = [
            np.array(list(accumulate(lengths, initial=0)), np.int64),
            np.argsort([-length for length in lengths], kind="stable").astype(np.int32),
            np.array(prefix_lens, bool).view(np.uint8).reshape(-1, 1, 1, 1),
        ]
        bounds, order, has_prefix = upload_together(tables, spans.device)
        own = PrefillMetadata(lengths, prefix_lens, spans.device, snapshots)
        which = slice(held[0], held[-1] + 1)
        segments.append(_Segment(slice(first, end), which, own, bounds, order, has_prefix.view(torch.bool)))
    return segments


def _advance(inputs: KdaInputs, weights: KdaWeights, state: Tensor, slots: Tensor, segment: _Segment) -> Tensor:
    _, heads, dim, _ = state.shape
    queries, keys, values = inputs.qkv.contiguous().view(1, -1, 3, heads, dim).unbind(2)
    out = inputs.gate.new_empty(inputs.gate.shape)
    transposed = state.new_empty(len(slots), heads, dim, dim)
    torch.where(segment.has_prefix, state[slots].mT, _zero(state.device), out=transposed)
    with flashinfer_module("kda_prefill_cute").force_route("engine"):
        flashinfer_module("kda").recurrent_kda(
            q=queries,
            k=keys,
            v=values,
            g=inputs.decay.contiguous().view(queries.shape),
            beta=inputs.beta.clone(memory_format=torch.contiguous_format)[None],  # which also aligns it
            A_log=weights.a_log,
            dt_bias=weights.dt_bias,
            initial_state=transposed,  # advanced in place
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            lower_bound=weights.gate_lower_bound,
            beta_is_logit=True,
            cu_seqlens=segment.bounds,
            seq_order=segment.order,
            output=out.view(queries.shape),
            backend="cute-dsl",
        )
    state.mT[slots] = transposed
    for snapshot in segment.spans.snapshots:
        state[snapshot.slot] = transposed[snapshot.span].mT
    return triton_impl.gated_norm_in_place(out, inputs.gate, weights)


@cache
def _zero(device: torch.device) -> Tensor:
    return torch.zeros((), device=device)
