"""From a step plan to the model's batch."""

import torch
from torch import Tensor

from kimi_launch.kernels.spans import Checkpoint, Spans
from kimi_launch.kernels.upload import upload
from kimi_launch.workers.cache.pools import Pools
from kimi_launch.workers.engine.plan import StepPlan
from kimi_launch.workers.model.batch import Batch, PageAccess, StateAccess
from kimi_launch.workers.parallel.mesh import Mesh
from kimi_launch.workers.spec.cache import RESERVED
from kimi_launch.workers.spec.settings import EngineSettings


class BatchBuilder:
    """Keeps each slot's page table on the device, so a step uploads only its own tokens and new pages."""

    def __init__(self, settings: EngineSettings, pools: Pools, mesh: Mesh) -> None:
        self._settings = settings
        self._pools = pools
        self._mesh = mesh
        shape = (1 + settings.max_batch_size, settings.pages_for(settings.max_seq_len))
        self._page_tables = torch.full(shape, RESERVED, dtype=torch.int32, device=mesh.device)

    def build(self, plan: StepPlan) -> Batch:
        """The batch's rows are the plan's decodes, then padding, then its prefills."""
        self._record_grants(plan)
        padding = plan.rank_tokens[self._mesh.rank] - plan.tokens if plan.rank_tokens else 0
        token_ids = plan.decode_token_ids + [0] * padding
        slots = plan.decode_slots + [RESERVED] * padding
        positions = plan.decode_positions + [0] * padding
        decodes, decode_context = len(slots), max(positions, default=0) + 1
        for prefill in plan.prefills:
            token_ids += prefill.token_ids
            slots += [prefill.slot] * len(prefill.token_ids)
            positions += range(prefill.past, prefill.past + len(prefill.token_ids))

        token_tensor, slot_tensor, position_tensor = self._upload([token_ids, slots, positions])
        prefill_slots = self._upload([[prefill.slot for prefill in plan.prefills]])[0]
        prefill_context = max((p.past + len(p.token_ids) for p in plan.prefills), default=0)
        page_size = self._settings.page_size
        page_of_token = self._page_tables[slot_tensor, position_tensor // page_size]
        return Batch(
            token_ids=token_tensor,
            decodes=decodes,
            spans=self._spans(plan),
            states=StateAccess(self._pools.arrays, slot_tensor[:decodes], prefill_slots),
            pages=PageAccess(
                self._pools.arrays,
                new_rows=page_of_token.long() * page_size + position_tensor % page_size,
                decode_table=self._tables(slot_tensor[:decodes], decode_context),
                decode_lengths=position_tensor[:decodes] + 1,
                prefill_table=self._tables(prefill_slots, prefill_context),
            ),
            rank_tokens=plan.rank_tokens,
        )

    def _record_grants(self, plan: StepPlan) -> None:
        if plan.grants:
            slots, entries, pages = self._upload(
                [
                    [grant.slot for grant in plan.grants for _ in grant.pages],
                    [grant.first_entry + i for grant in plan.grants for i in range(len(grant.pages))],
                    [page for grant in plan.grants for page in grant.pages],
                ]
            )
            self._page_tables[slots, entries] = pages

    def _spans(self, plan: StepPlan) -> Spans | None:
        if not plan.prefills:
            return None
        lengths = tuple(len(prefill.token_ids) for prefill in plan.prefills)
        checkpoints = (
            Checkpoint(span, *at) for span, prefill in enumerate(plan.prefills) for at in prefill.checkpoints
        )
        return Spans(lengths, tuple(prefill.past for prefill in plan.prefills), self._mesh.device, tuple(checkpoints))

    def _tables(self, slots: Tensor, context: int) -> Tensor:
        return self._page_tables[:, : self._settings.pages_for(context)].index_select(0, slots)

    def _upload(self, rows: list[list[int]]) -> Tensor:
        return upload(rows, torch.int32, self._mesh.device)
