"""Kimi Delta Attention (KDA) is a linear attention with a gated delta rule."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.runs import Records
from kimi_launch.kernels.common.spans import KdaSpans
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights
from kimi_launch.kernels.registry.fusion import MAX_FUSED_ROWS
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.forward_batch import ForwardBatch, KDAMetadata
from kimi_launch.workers.model.layers.linear import optional_projection, projection
from kimi_launch.workers.model.weights import Weights


class KimiDeltaAttention:
    """This layer computes KDA for the rank's heads, and keeps a recurrent state in place of keys and values.

    The input projection is column-parallel. The output projection is row-parallel, so `forward` returns a partial sum.
    """

    def __init__(self, ctx: ModelContext, weights: Weights, layer: int) -> None:
        self.layer = layer
        self.kernels = ctx.kernels
        self.in_proj = projection(ctx, weights, "in_proj")
        query, key, value, *others = weights.sections("in_proj")
        self.sections = [query + key + value, *others]
        self.decay_up = projection(ctx, weights, "decay_up")
        self.gate_up = optional_projection(ctx, weights, "gate_up")
        self.out_proj = projection(ctx, weights, "out_proj")
        self.recurrence = KdaWeights(
            conv=weights["conv"].squeeze(1),
            a_log=weights["a_log"],
            dt_bias=weights["dt_bias"],
            norm=weights["out_norm"],
            eps=ctx.config.rms_norm_eps,
            gate_lower_bound=ctx.config.kda.gate_lower_bound,
        )

    def forward(self, hidden_states: Tensor, batch: ForwardBatch, out: Tensor | None = None) -> Tensor:
        qkv, gate, decay, beta = self.in_proj(hidden_states).split(self.sections, dim=1)
        if self.gate_up is not None:
            gate = self.gate_up(gate)
        inputs = KdaInputs(qkv, decay, beta[:, : len(self.recurrence.a_log)], gate)
        if batch.kda is None:
            inputs = self._with_decays(inputs)  # held, so that a profile of memory sees it
            heads = gate.new_zeros(gate.shape)
        else:
            heads = self._recur(inputs, batch, batch.kda)
        return self.out_proj(heads, out=out)

    __call__ = forward

    def _with_decays(self, inputs: KdaInputs) -> KdaInputs:
        return inputs._replace(decay=self.decay_up(inputs.decay))

    def _decode(self, inputs: KdaInputs, window: Tensor, state: Tensor, slots: Tensor) -> Tensor:
        decay_up = self.decay_up.matrix if len(slots) <= MAX_FUSED_ROWS else None
        inputs = self._with_decays(inputs) if decay_up is None else inputs
        return self.kernels.kda_decode(inputs, self.recurrence, window, state, slots, decay_up)

    def _prefill(self, inputs: KdaInputs, window: Tensor, state: Tensor, slots: Tensor, spans: KdaSpans) -> Tensor:
        inputs = self._with_decays(inputs)
        qkv = self.kernels.short_conv(inputs.qkv, self.recurrence.conv, window, slots, spans)
        return self.kernels.kda_prefill(inputs._replace(qkv=qkv), self.recurrence, state, slots, spans)

    def _recur(self, inputs: KdaInputs, batch: ForwardBatch, metadata: KDAMetadata) -> Tensor:
        """Runs the batch's verified drafts, plain decodes and prefills, each through its own kernel.

        The decay among these `inputs` is still of low rank.
        """
        window, state = metadata.arrays[self.layer]
        parts, verified = [], metadata.runs.tokens if metadata.runs else 0
        if metadata.runs:
            verifying, records = self._with_decays(inputs.rows(slice(verified))), Records(*metadata.records[self.layer])
            parts.append(self.kernels.kda_verify(verifying, self.recurrence, window, state, metadata.runs, records))
        if batch.decodes > verified:
            decoding = inputs.rows(slice(verified, batch.decodes))
            parts.append(self._decode(decoding, window, state, metadata.decode_slots))
        if metadata.padded_spans:
            assert metadata.is_decode is not None
            heads = self._prefill(inputs, window, state, metadata.prefill_slots, metadata.padded_spans)
            (decoded,), first_rows = parts, heads[: batch.decodes]
            torch.where(metadata.is_decode, decoded, first_rows, out=first_rows)
            return heads
        if batch.spans:
            parts.append(
                self._prefill(inputs.rows(batch.prefill_rows), window, state, metadata.prefill_slots, batch.spans)
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts)
