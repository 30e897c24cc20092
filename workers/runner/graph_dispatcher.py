"""The graph dispatcher runs a step through the model: by a CUDA graph where it fits a bucket, and else eagerly."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from kimi_launch.workers.batching import Bucket, bucket_for
from kimi_launch.workers.model.dspark import DSpark
from kimi_launch.workers.model.forward_batch import ForwardBatch
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.runner.batch_builder import BatchBuilder
from kimi_launch.workers.runner.cuda_graphs import Graph
from kimi_launch.workers.runner.image_encoder import ImageEncoder
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.slot_states import PositionOffsets
from kimi_launch.workers.step import SchedulerOutput


class DraftKVInputs(NamedTuple):
    """The drafter makes its cached rows from these tensors, each of which has an entry for every row of a batch."""

    aux_hidden_states: Tensor
    positions: Tensor
    slot_mapping: Tensor


class ForwardOutput(NamedTuple):
    """This is the result of one forward pass of the target."""

    hidden_states: Tensor  # `StageOutput`'s, for the plan's `decode_rows`, then padding, then its prefills
    token_ids: Tensor  # of the same rows, with the placeholders filled in
    draft_kv_inputs: DraftKVInputs | None = None  # left for the drafter to write; a graph writes its own


class GraphDispatcher:
    """The graph dispatcher holds the target's graphs, one for each bucket, and chooses how each step runs."""

    def __init__(self, model: KimiModel, kv_tensors: KVCacheTensors, dspark: DSpark | None) -> None:
        settings = self._settings = model.ctx.settings
        self.batches = BatchBuilder(settings, kv_tensors, model.ctx.parallel_state)
        self.images = ImageEncoder(model)
        self._device = model.ctx.parallel_state.device
        self._model, self._dspark, self._arrays = model, dspark, kv_tensors.arrays
        buckets = [Bucket(rows, verifying=False) for rows in settings.cuda_graph_batch_sizes]
        buckets += [Bucket(rows, verifying=True) for rows in settings.verify_graph_rows]
        self.graphs = {bucket: self._graph(bucket) for bucket in sorted(buckets, reverse=True)}

    def bucket(self, plan: SchedulerOutput) -> Bucket | None:
        return bucket_for(self._settings, plan)

    def __call__(
        self,
        plan: SchedulerOutput,
        bucket: Bucket | None,
        offsets: PositionOffsets | None = None,
        after_layer: Callable[[int], None] | None = None,
    ) -> ForwardOutput:
        if bucket:
            graph = self.graphs[bucket]
            graph.inputs.fill(self.batches.padded_arrays(plan, bucket))
            self.batches.complete(plan, offsets, graph.inputs.tensors)
            return ForwardOutput(graph.run(), graph.inputs.tensors[0])
        batch = self.batches.build(plan, offsets)
        if any(prefill.images for prefill in plan.prefills):
            batch = replace(batch, images=self.images.rows(plan.prefills, first_row=batch.decodes))
        return self._forward(batch, after_layer)

    def _graph(self, bucket: Bucket) -> Graph:
        all_padding = self.batches.padded_arrays(SchedulerOutput(), bucket)
        return Graph(partial(self._padded_forward, bucket), all_padding, self._device)

    def _padded_forward(self, bucket: Bucket, inputs: list[Tensor]) -> Tensor:
        hidden_states, _, draft_kv_inputs = self._forward(self.batches.padded_batch(bucket, inputs))
        if self._dspark and draft_kv_inputs:  # rejected drafts' rows are overwritten later, like the target's own
            self._dspark.write_context_kv(*draft_kv_inputs, self._arrays)
        return hidden_states

    def _forward(self, batch: ForwardBatch, after_layer: Callable[[int], None] | None = None) -> ForwardOutput:
        hidden_states, aux_hidden_states = self._model(batch, after_layer)
        if aux_hidden_states is None:
            return ForwardOutput(hidden_states, batch.token_ids)
        assert batch.positions is not None
        assert batch.mla is not None
        draft_kv_inputs = DraftKVInputs(aux_hidden_states, batch.positions, batch.mla.slot_mapping)
        return ForwardOutput(hidden_states, batch.token_ids, draft_kv_inputs)
