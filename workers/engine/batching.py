"""From a step plan to the model's batch."""

import torch
from torch import Tensor

from kimi_launch.kernels.runs import Runs
from kimi_launch.kernels.spans import Checkpoint, Spans
from kimi_launch.kernels.upload import upload
from kimi_launch.workers.cache.pools import Pools
from kimi_launch.workers.engine.context_tables import ContextPageTables
from kimi_launch.workers.engine.page_tables import Column, PageTables, Placement
from kimi_launch.workers.engine.plan import StepPlan
from kimi_launch.workers.model.batch import Batch, StateAccess
from kimi_launch.workers.parallel.mesh import Mesh
from kimi_launch.workers.spec.cache import RESERVED
from kimi_launch.workers.spec.settings import EngineSettings


class BatchBuilder:
    def __init__(self, settings: EngineSettings, pools: Pools, mesh: Mesh) -> None:
        self._pools = pools
        self._mesh = mesh
        self.page_tables = (
            PageTables(settings, pools.arrays, mesh.device)
            if settings.layout.context_ranks == 1
            else ContextPageTables(settings, pools.arrays, mesh.device, owner=mesh.context.rank)
        )

    def build(self, plan: StepPlan) -> Batch:
        """The batch's rows are the plan's `decode_rows`, then padding, then its prefills."""
        self.page_tables.record(plan.grants)
        padding = plan.rank_tokens[self._mesh.rank] - plan.tokens if plan.rank_tokens else 0
        slots, positions, token_ids = plan.decode_rows()
        slots += [RESERVED] * padding
        positions += [0] * padding
        token_ids += [0] * padding
        decodes, runs, spans = len(slots), self._runs(plan), self._spans(plan)
        for prefill in plan.prefills:
            token_ids += prefill.token_ids
            slots += [prefill.slot] * len(prefill.token_ids)
            positions += range(prefill.past, prefill.past + len(prefill.token_ids))

        token_tensor, slot_tensor, position_tensor = self._upload([token_ids, slots, positions])
        span_slots = [prefill.slot for prefill in plan.prefills]
        placement = Placement(
            slots=Column(slots, slot_tensor),
            positions=Column(positions, position_tensor),
            decodes=decodes,
            spans=spans,
            span_slots=Column(span_slots, self._upload([span_slots])[0]),
        )
        plain_slots = slot_tensor[runs.tokens if runs else 0 : decodes]
        return Batch(
            token_ids=token_tensor,
            positions=position_tensor,
            decodes=decodes,
            spans=spans,
            states=StateAccess(self._pools.arrays, plain_slots, placement.span_slots.device, runs, self._pools.records),
            pages=self.page_tables.access(placement),
            rank_tokens=plan.rank_tokens,
        )

    def _runs(self, plan: StepPlan) -> Runs | None:
        if not plan.verifies:
            return None
        lengths = tuple(len(run.token_ids) for run in plan.verifies)
        return Runs(tuple(run.slot for run in plan.verifies), lengths, self._mesh.device)

    def _spans(self, plan: StepPlan) -> Spans | None:
        if not plan.prefills:
            return None
        lengths = tuple(len(prefill.token_ids) for prefill in plan.prefills)
        checkpoints = (
            Checkpoint(span, *at) for span, prefill in enumerate(plan.prefills) for at in prefill.checkpoints
        )
        return Spans(lengths, tuple(prefill.past for prefill in plan.prefills), self._mesh.device, tuple(checkpoints))

    def _upload(self, rows: list[list[int]]) -> Tensor:
        return upload(rows, torch.int32, self._mesh.device)
