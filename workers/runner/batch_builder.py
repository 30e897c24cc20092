"""From a step plan to the model's batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.runs import Runs, run_table
from kimi_launch.kernels.common.spans import Checkpoint, Spans
from kimi_launch.kernels.common.upload import upload, upload_together
from kimi_launch.workers.distributed.parallel_state import Mesh
from kimi_launch.workers.model.forward_batch import Batch, PageAccess, StateAccess
from kimi_launch.workers.runner.kv_tensors import Pools
from kimi_launch.workers.runner.page_tables import ContextPageTables, PageTables
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import StepPlan


class Bucket(NamedTuple):
    """A shape to which steps with no prefill are padded."""

    rows: int
    verifying: bool  # every sequence is then a run, even one with no drafts


class BatchBuilder:
    def __init__(self, settings: EngineSettings, pools: Pools, mesh: Mesh) -> None:
        self._settings = settings
        self._pools = pools
        self._mesh = mesh
        self.page_tables = (
            PageTables(settings, mesh.device)
            if settings.layout.context_ranks == 1
            else ContextPageTables(settings, mesh.device, owner=mesh.context.rank)
        )

    def build(self, plan: StepPlan) -> Batch:
        """The batch's rows are the plan's `decode_rows`, then padding, then its prefills."""
        padding = plan.rank_tokens[self._mesh.rank] - plan.tokens if plan.rank_tokens else 0
        arrays, decodes, spans = self._arrays(plan, padding), plan.decodes + padding, self._spans(plan)
        token_ids, slots, positions, new_rows, lengths = upload_together(arrays, self._mesh.device)
        runs = Runs.of(*_run_columns(plan), self._mesh.device) if plan.verifies else None
        span_slots = [prefill.slot for prefill in plan.prefills]
        prefill_slots = upload(span_slots, torch.int32, self._mesh.device) if spans else slots[:0]
        table = self.page_tables.table(slots[:decodes], int(arrays[-1].max(initial=1)))
        reads = self.page_tables.prefill_reads(spans, span_slots, decodes) if spans else []
        plain_slots = slots[runs.tokens if runs else 0 : decodes]
        return Batch(
            token_ids=token_ids,
            positions=positions,
            decodes=decodes,
            spans=spans,
            states=StateAccess(self._pools.arrays, plain_slots, prefill_slots, runs, self._pools.records),
            pages=PageAccess(self._pools.arrays, new_rows, table, lengths, reads),
            rank_tokens=plan.rank_tokens,
        )

    def padded_arrays(self, plan: StepPlan, bucket: Bucket) -> list[np.ndarray]:
        """All that tells one step of a bucket from another. The token ids come first."""
        arrays = self._arrays(plan, bucket.rows - plan.tokens)
        if bucket.verifying:
            slots, lengths = _run_columns(plan)
            empty = min(bucket.rows, self._settings.max_batch_size) - len(slots)
            arrays.append(run_table(slots + [RESERVED] * empty, lengths + [0] * empty))
        return arrays

    def padded_batch(self, bucket: Bucket, tensors: list[Tensor]) -> Batch:
        """From the device's copy of `padded_arrays`, with no shape that depends on their values."""
        token_ids, slots, positions, new_rows, lengths, *run_tables = tensors
        layout, pools, none = self._settings.layout, self._pools, slots[:0]
        runs = Runs(run_tables[0], bucket.rows, 1 + self._settings.draft_tokens) if bucket.verifying else None
        table = self.page_tables.table(slots, self._settings.max_seq_len)
        return Batch(
            token_ids=token_ids,
            positions=positions,
            decodes=bucket.rows,
            states=StateAccess(pools.arrays, none if runs else slots, none, runs, pools.records),
            pages=PageAccess(pools.arrays, new_rows, table, lengths, []),
            rank_tokens=(bucket.rows,) * layout.ranks if layout.replicas > 1 else (),
        )

    def _arrays(self, plan: StepPlan, padding: int) -> list[np.ndarray]:
        """Each row's token id, slot, position and place in the pool, and each decode's length."""
        self.page_tables.record(plan.grants)
        slot_list, position_list, id_list = plan.decode_rows()
        slot_list += [RESERVED] * padding
        position_list += [0] * padding
        id_list += [0] * padding
        decodes = len(slot_list)
        for prefill in plan.prefills:
            id_list += prefill.token_ids
            slot_list += [prefill.slot] * len(prefill.token_ids)
            position_list += range(prefill.past, prefill.past + len(prefill.token_ids))
        token_ids, slots, positions = (np.array(each, np.int32) for each in (id_list, slot_list, position_list))
        lengths = self.page_tables.own_lengths(slots[:decodes], positions[:decodes] + 1)
        return [token_ids, slots, positions, self.page_tables.new_rows(slots, positions), lengths]

    def _spans(self, plan: StepPlan) -> Spans | None:
        if not plan.prefills:
            return None
        lengths = tuple(len(prefill.token_ids) for prefill in plan.prefills)
        checkpoints = (
            Checkpoint(span, *at) for span, prefill in enumerate(plan.prefills) for at in prefill.checkpoints
        )
        return Spans(lengths, tuple(prefill.past for prefill in plan.prefills), self._mesh.device, tuple(checkpoints))


def _run_columns(plan: StepPlan) -> tuple[list[int], list[int]]:
    return [run.slot for run in plan.verifies], [len(run.token_ids) for run in plan.verifies]
