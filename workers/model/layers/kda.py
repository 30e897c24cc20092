"""Kimi Delta Attention: linear attention with a gated delta rule, over this rank's heads."""

import torch
from torch import Tensor

from kimi_launch.kernels.common.runs import Records
from kimi_launch.kernels.kda.types import KdaInputs, KdaWeights
from kimi_launch.workers.model.context import Rig
from kimi_launch.workers.model.forward_batch import Batch, StateAccess
from kimi_launch.workers.model.layers.linear import optional_projection, projection
from kimi_launch.workers.model.weights import Weights


class DeltaAttention:
    def __init__(self, rig: Rig, weights: Weights, layer: int) -> None:
        self.layer = layer
        self.kernels = rig.kernels
        self.replica = rig.mesh.replica
        self.in_proj = projection(rig, weights, "in_proj")
        query, key, value, *others = weights.sections("in_proj")
        self.sections = [query + key + value, *others]
        self.decay_up = projection(rig, weights, "decay_up")
        self.gate_up = optional_projection(rig, weights, "gate_up")
        self.out_proj = projection(rig, weights, "out_proj")
        self.recurrence = KdaWeights(
            conv=weights["conv"].squeeze(1),
            a_log=weights["a_log"],
            dt_bias=weights["dt_bias"],
            norm=weights["out_norm"],
            eps=rig.config.eps,
            gate_lower_bound=rig.config.kda.gate_lower_bound,
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, gate, decay, beta = self.in_proj(x).split(self.sections, dim=1)
        if self.gate_up is not None:
            gate = self.gate_up(gate)
        inputs = KdaInputs(qkv, self.decay_up(decay), beta[:, : len(self.recurrence.a_log)], gate)
        heads = gate.new_zeros(gate.shape) if batch.states is None else self._recur(inputs, batch, batch.states)
        return self.replica.all_reduce(self.out_proj(heads, out=self.replica.staging(x)))

    def _recur(self, inputs: KdaInputs, batch: Batch, access: StateAccess) -> Tensor:
        window, state = access.arrays[self.layer]
        parts, verified = [], access.runs.tokens if access.runs else 0
        if access.runs:
            verifying, records = inputs.rows(slice(verified)), Records(*access.records[self.layer])
            parts.append(self.kernels.kda_verify(verifying, self.recurrence, window, state, access.runs, records))
        if batch.decodes > verified:
            decoding = inputs.rows(slice(verified, batch.decodes))
            parts.append(self.kernels.kda_decode(decoding, self.recurrence, window, state, access.decode_slots))
        if batch.spans:
            filling, slots = inputs.rows(batch.prefill_rows), access.prefill_slots
            qkv = self.kernels.short_conv(filling.qkv, self.recurrence.conv, window, slots, batch.spans)
            parts.append(
                self.kernels.kda_prefill(filling._replace(qkv=qkv), self.recurrence, state, slots, batch.spans)
            )
        return parts[0] if len(parts) == 1 else torch.cat(parts)
