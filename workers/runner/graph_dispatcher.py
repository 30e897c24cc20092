"""A plan's way through the model: a graph where it fits a bucket, and else an eager pass."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from kimi_launch.workers.model.dspark import DSpark
from kimi_launch.workers.model.forward_batch import ForwardBatch
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.runner.batch_builder import BatchBuilder, Bucket
from kimi_launch.workers.runner.cuda_graphs import Graph, padded_size
from kimi_launch.workers.runner.image_encoder import ImageEncoder
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.step import SchedulerOutput


class DraftKVInputs(NamedTuple):
    """What the drafter makes its cached rows from: one of each for every row of a batch."""

    aux_hidden_states: Tensor
    positions: Tensor
    slot_mapping: Tensor


class ForwardOutput(NamedTuple):
    hidden_states: Tensor  # the plan's `decode_rows`, then padding, then its prefills
    context: DraftKVInputs | None = None  # left for the drafter to write; a graph writes its own


class GraphDispatcher:
    def __init__(self, model: KimiModel, pools: KVCacheTensors, dspark: DSpark | None) -> None:
        settings = self._settings = model.ctx.settings
        self.batches = BatchBuilder(settings, pools, model.ctx.parallel_state)
        self.images = ImageEncoder(model)
        self._model, self._dspark, self._arrays = model, dspark, pools.arrays
        self._sizes = {False: settings.cuda_graph_batch_sizes, True: settings.verify_graph_rows}
        buckets = [Bucket(rows, verifying) for verifying, sizes in self._sizes.items() for rows in sizes]
        self.graphs = {bucket: self._graph(bucket) for bucket in sorted(buckets, reverse=True)}

    def bucket(self, plan: SchedulerOutput) -> Bucket | None:
        """The same on all ranks: NCCL needs them to replay graphs that they recorded together."""
        if plan.prefills or plan.any_prefills:
            return None
        verifying = plan.any_verifies or bool(plan.verifies)
        rows = padded_size(self._settings, self._sizes[verifying], max(plan.num_tokens_across_dp, default=plan.tokens))
        return None if rows is None else Bucket(rows, verifying)

    def __call__(self, plan: SchedulerOutput, bucket: Bucket | None, last_samples: Tensor | None) -> ForwardOutput:
        if bucket:
            graph = self.graphs[bucket]
            graph.inputs.fill(self.batches.padded_arrays(plan, bucket))
            _look_up_samples(plan, graph.inputs.tensors[0], last_samples)
            return ForwardOutput(graph.run())
        batch = self.batches.build(plan)
        _look_up_samples(plan, batch.token_ids, last_samples)
        if any(prefill.images for prefill in plan.prefills):
            batch = replace(batch, images=self.images.rows(plan.prefills, first_row=batch.decodes))
        return self._pass(batch)

    def _graph(self, bucket: Bucket) -> Graph:
        all_padding = self.batches.padded_arrays(SchedulerOutput(), bucket)
        return Graph(partial(self._padded_pass, bucket), all_padding, self._model.ctx.parallel_state.device)

    def _padded_pass(self, bucket: Bucket, inputs: list[Tensor]) -> Tensor:
        hidden, context = self._pass(self.batches.padded_batch(bucket, inputs))
        if self._dspark and context:  # those of rejected drafts are overwritten later, like the target's own
            self._dspark.write_context_kv(*context, self._arrays)
        return hidden

    def _pass(self, batch: ForwardBatch) -> ForwardOutput:
        if self._dspark is None:
            return ForwardOutput(self._model(batch))
        hidden = self._model(batch, taps := self._dspark.taps())
        assert taps.total is not None
        assert batch.positions is not None
        assert batch.mla is not None
        return ForwardOutput(hidden, DraftKVInputs(taps.total, batch.positions, batch.mla.slot_mapping))


def _look_up_samples(plan: SchedulerOutput, token_ids: Tensor, last_samples: Tensor | None) -> None:
    if plan.ahead:
        assert last_samples is not None
        rows = token_ids[: len(plan.decode_slots)]
        rows.copy_(last_samples.index_select(0, rows).clamp_(min=0))  # a failed request's is negative
