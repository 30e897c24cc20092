"""The graph dispatcher runs a step through the model: by a CUDA graph where it fits a bucket, and else eagerly."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.sampling import Noise
from kimi_launch.workers.batching import NEARLY_DONE, Bucket, bucket_for, buckets
from kimi_launch.workers.model.dspark import DSpark
from kimi_launch.workers.model.forward_batch import ForwardBatch
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.runner.batch_builder import BatchBuilder
from kimi_launch.workers.runner.cuda_graphs import Graph, graph_break
from kimi_launch.workers.runner.eager_attention import EagerAttention
from kimi_launch.workers.runner.image_encoder import ImageEncoder
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.sampling.sampler import Drawn, Sampler
from kimi_launch.workers.runner.slot_states import PositionOffsets
from kimi_launch.workers.step import SchedulerOutput


class DraftKVInputs(NamedTuple):
    """The drafter makes its cached rows from these tensors, each of which has an entry for every row of a batch."""

    aux_hidden_states: Tensor
    positions: Tensor
    slot_mapping: Tensor


class GraphOutput(NamedTuple):
    """This is the result of a graph, with all its rows. It holds only until the next graph runs."""

    hidden_states: Tensor
    drawn: Drawn | None = None  # from the last stage's decode and verification graphs


class ForwardOutput(NamedTuple):
    """This is the result of one forward pass of the target."""

    hidden_states: Tensor  # `StageOutput`'s, for the plan's `decode_rows`, then padding, then its prefills
    token_ids: Tensor  # of the same rows, with the placeholders filled in
    draft_kv_inputs: DraftKVInputs | None = None  # left for the drafter to write; a graph writes its own
    drawn: Drawn | None = None  # for the plan's `sampled_rows`, if the graph has the LM head
    nearly_done: torch.cuda.Event | None = None  # in a GPU's step with a prefill


class GraphDispatcher:
    """The graph dispatcher holds the target's graphs, one for each bucket, and chooses how each step runs."""

    def __init__(self, model: KimiModel, kv_tensors: KVCacheTensors, sampler: Sampler, dspark: DSpark | None) -> None:
        settings = self._settings = model.ctx.settings
        self.batches = BatchBuilder(settings, kv_tensors, model.ctx.parallel_state)
        self.images = ImageEncoder(model)
        self._device = model.ctx.parallel_state.device
        self._model, self._sampler, self._dspark, self._arrays = model, sampler, dspark, kv_tensors.arrays
        self._attention = EagerAttention(settings, kv_tensors.arrays, self._device)
        self._nearly_done: torch.cuda.Event | None = None
        self.graphs = {
            bucket: Graph(partial(self._padded_forward, bucket), self._inputs(SchedulerOutput(), bucket), self._device)
            for bucket in buckets(settings)
        }

    def bucket(self, plan: SchedulerOutput) -> Bucket | None:
        return bucket_for(self._settings, plan)

    def __call__(
        self, plan: SchedulerOutput, bucket: Bucket | None, offsets: PositionOffsets | None = None
    ) -> ForwardOutput:
        self._nearly_done = None
        if bucket:
            with self.prepared(plan, bucket, offsets) as graph:
                hidden_states, drawn = graph.run()
            # The tokens are copied, since the drafter's graph runs in the same pool before they are read.
            drawn = drawn and Drawn(drawn.logits[: plan.decodes], drawn.token_ids.clone()[: plan.decodes])
            return ForwardOutput(hidden_states, graph.inputs.tensors[0], None, drawn, self._nearly_done)
        batch = self.batches.build(plan, offsets)
        if any(prefill.images for prefill in plan.prefills):
            batch = replace(batch, images=self.images.rows(plan.prefills, first_row=batch.decodes))
        hidden_states, draft_kv_inputs = self._forward(batch, is_long=bool(plan.prefills or plan.any_prefills))
        return ForwardOutput(hidden_states, batch.token_ids, draft_kv_inputs, None, self._nearly_done)

    @contextmanager
    def prepared(
        self, plan: SchedulerOutput, bucket: Bucket, offsets: PositionOffsets | None = None
    ) -> Iterator[Graph[GraphOutput]]:
        """Yields the bucket's graph, with the plan as its inputs."""
        graph, arrays = self.graphs[bucket], self._inputs(plan, bucket)
        graph.inputs.fill(arrays)
        tensors = graph.inputs.tensors
        self.batches.complete(plan, offsets, tensors)
        if offsets and self._draws(bucket):
            self._sampler.offset_keys(offsets, _split_noise(tensors)[1].keys)
        metadata = self.batches.unpadded_mla_metadata(plan, offsets, arrays, tensors) if bucket.prefilling else None
        with self._attention.step(metadata) if metadata else nullcontext():
            yield graph

    def _draws(self, bucket: Bucket) -> bool:
        """Few of a prefill graph's rows are sampled, so the LM head stays outside it."""
        return self._model.stage.is_last and not bucket.prefilling

    def _inputs(self, plan: SchedulerOutput, bucket: Bucket) -> list[np.ndarray]:
        _, slots, positions, *_ = arrays = self.batches.padded_arrays(plan, bucket)
        return [*arrays, *self._sampler.noise(slots, positions)] if self._draws(bucket) else arrays

    def _padded_forward(self, bucket: Bucket, inputs: list[Tensor]) -> GraphOutput:
        inputs, noise = _split_noise(inputs) if self._draws(bucket) else (inputs, None)
        _, _, _, slot_mapping, *_ = inputs
        breaks = self._attention.graph_break(slot_mapping) if bucket.prefilling else None
        batch = self.batches.padded_batch(bucket, inputs, breaks)
        hidden_states, draft_kv_inputs = self._forward(batch, is_long=bucket.prefilling)
        if self._dspark and draft_kv_inputs:  # rejected drafts' rows are overwritten later, like the target's own
            self._dspark.write_context_kv(*draft_kv_inputs, self._arrays)
        if noise is None:
            return GraphOutput(hidden_states)
        return GraphOutput(hidden_states, self._sampler.draw(self._model.lm_head.logits(hidden_states), noise))

    def _forward(self, batch: ForwardBatch, *, is_long: bool) -> tuple[Tensor, DraftKVInputs | None]:
        hidden_states, aux_hidden_states = self._model(batch, self._after_layer if is_long else None)
        if aux_hidden_states is None:
            return hidden_states, None
        assert batch.positions is not None
        assert batch.mla is not None
        return hidden_states, DraftKVInputs(aux_hidden_states, batch.positions, batch.mla.slot_mapping)

    def _after_layer(self, count: int) -> None:
        if count == int(NEARLY_DONE * len(self._model.layers)):
            graph_break(self._note_nearly_done)

    def _note_nearly_done(self) -> None:
        if self._device.type == "cuda":
            self._nearly_done = torch.cuda.current_stream().record_event()


def _split_noise(inputs: list[Tensor]) -> tuple[list[Tensor], Noise]:
    """The inputs of a graph that draws are the batch's, and then the noise."""
    *of_batch, temperature, keys = inputs
    return of_batch, Noise(temperature, keys)
