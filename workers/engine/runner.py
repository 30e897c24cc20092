"""Runs step plans on one rank."""

import time
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kimi_launch.kernels.upload import upload
from kimi_launch.workers.cache.copier import Copier
from kimi_launch.workers.cache.pools import Pools
from kimi_launch.workers.drafting.drafter import Anchor, Drafter
from kimi_launch.workers.drafting.dspark import DSpark
from kimi_launch.workers.drafting.rollback import Rollback
from kimi_launch.workers.engine.batching import BatchBuilder
from kimi_launch.workers.engine.image_encoder import ImageEncoder
from kimi_launch.workers.engine.logprobs import Scores, score
from kimi_launch.workers.engine.plan import NOT_FINITE, Prefill, Sampled, StepPlan, Verify
from kimi_launch.workers.engine.sampler import Sampler
from kimi_launch.workers.model.batch import Batch
from kimi_launch.workers.model.decoder import Decoder
from kimi_launch.workers.spec.cache import RESERVED
from kimi_launch.workers.spec.memory import SCORED_ROWS
from kimi_launch.workers.spec.status import Phase


@dataclass
class Launched:
    """A step's results, still on the device."""

    batch: Batch
    tapped: Tensor | None = None  # for the drafter: a row for each of the batch's
    token_ids: Tensor | None = None
    logprobs: tuple[dict[int, int], Scores] | None = None  # with the rows that asked, and their alternatives
    prompt_logprobs: list[tuple[int, Scores]] = field(default_factory=list)  # by slot, in pieces


class Runner:
    def __init__(self, model: Decoder, pools: Pools, sampler: Sampler, dspark: DSpark | None = None) -> None:
        settings, mesh = model.rig.settings, model.rig.mesh
        self.model = model
        self.copier = Copier(pools, mesh, settings.host_cache_bytes)
        self.images = ImageEncoder(model)
        self.phase: Phase = "idle"
        self.steps = 0
        self._batches = BatchBuilder(settings, pools, mesh)
        self.drafter = (
            Drafter(dspark, self._batches.page_tables, pools.arrays, settings.draft_tokens) if dspark else None
        )
        self._sampler = sampler
        self._rollback = Rollback(model.rig, pools)
        self._stop_ids: dict[int, frozenset[int]] = {}

    def run(self, plan: StepPlan) -> Sampled:
        sampled, forward = Sampled(), bool(plan.tokens or plan.rank_tokens)
        if self.drafter and (plan.grants or plan.cache):
            self.drafter.write_rows()
        if plan.cache:
            self.phase = "transfer"
            self.copier.before_step(plan.cache)
        if forward:
            sampled = self._step(plan)
            self.steps += 1
        sampled.transfers = self.copier.ended(plan.cache.awaited, wait=not forward)
        self.phase = "idle"
        return sampled

    def warm_up(self) -> None:
        """Each kind of step in the reserved slot, so that a kernel that cannot run stops the launch."""
        layout = self.model.rig.mesh.layout
        plans = [
            StepPlan(prefills=[Prefill(RESERVED, 0, [0], True, [])], proposing=[RESERVED]),
            StepPlan(decode_slots=[RESERVED], decode_positions=[1], decode_token_ids=[0]),
        ]
        if self.model.rig.settings.draft_tokens:
            plans.append(StepPlan(verifies=[Verify(RESERVED, 0, [0, 0])]))
        for plan in plans:
            plan.rank_tokens = (plan.tokens,) * layout.ranks if layout.replicas > 1 else ()
            self._step(plan)
        self.phase = "idle"

    def _step(self, plan: StepPlan) -> Sampled:
        self.phase, began = "prefill" if plan.prefills else "decode", time.perf_counter()
        launched = self.launch(plan)
        self.copier.after_step(plan.cache)
        sampled = self._read(launched)
        emitted = plan.emitted(sampled.token_ids) if plan.verifies or plan.proposing else []
        self.keep(plan, launched, [token_ids for _, _, token_ids in emitted[: len(plan.verifies)]])
        sampled.target_s = time.perf_counter() - began
        if self.drafter and (anchors := self._anchors(plan, emitted)):
            self.phase = "drafting"
            sampled.drafts = self.drafter.propose(anchors)
            sampled.drafter_s = time.perf_counter() - began - sampled.target_s
        return sampled

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Launched:
        """Queue the whole step on the device, without reading anything back from it."""
        for admission in plan.admissions:
            self._sampler.admit(admission)
            self._stop_ids[admission.slot] = admission.stop_ids
        batch = self._batches.build(plan)
        if any(prefill.images for prefill in plan.prefills):
            batch = replace(batch, images=self.images.rows(plan.prefills, first_row=batch.decodes))
        taps = self.drafter.model.taps() if self.drafter else None
        hidden = self.model(batch, taps)
        launched = Launched(
            batch, taps.total if taps else None, prompt_logprobs=self._score_prompts(plan, batch, hidden)
        )
        slots, positions = plan.sampled_rows()
        if slots:
            logits = self.model.vocabulary.logits(_sampled_hidden(plan, batch, hidden))
            runs = [run.token_ids for run in plan.verifies]
            launched.token_ids = self._sampler.sample(logits, slots, positions, _masks(plan, slots), runs)
            wanted = (self._sampler.settings[slot].logprobs for slot in slots)
            if asking := {row: alternatives for row, alternatives in enumerate(wanted) if alternatives is not None}:
                rows = upload(list(asking), torch.int64, logits.device)
                launched.logprobs = asking, score(logits[rows], launched.token_ids[rows], max(asking.values()))
        return launched

    @torch.inference_mode()
    def keep(self, plan: StepPlan, launched: Launched, emitted: list[list[int]]) -> None:
        """Given what each verified run has emitted, bring all else up to it. Rejected MLA rows are just overwritten."""
        self._rollback.keep(plan.verifies, [len(token_ids) for token_ids in emitted])
        kept, first = list[int](), 0
        for run, token_ids in zip(plan.verifies, emitted, strict=True):
            self._sampler.count(run.slot, token_ids)
            kept += range(first, first + len(token_ids))
            first += len(run.token_ids)
        if self.drafter:
            batch = launched.batch
            assert launched.tapped is not None
            assert batch.positions is not None
            assert batch.pages is not None
            columns = [launched.tapped, batch.positions, batch.pages.new_rows]
            if len(kept) < first:
                rows = upload([*kept, *range(first, len(batch.token_ids))], torch.int64, batch.token_ids.device)
                columns = [column.index_select(0, rows) for column in columns]
            self.drafter.note(*columns)

    def _anchors(self, plan: StepPlan, emitted: list[tuple[int, int, list[int]]]) -> list[Anchor]:
        proposing, positions = set(plan.proposing), plan.sampled_rows()[1] if emitted else []
        return [
            Anchor(slot, positions[row] + len(token_ids), token_ids[-1], self._sampler.settings[slot])
            for slot, row, token_ids in emitted
            if slot in proposing and token_ids[-1] != NOT_FINITE and token_ids[-1] not in self._stop_ids.get(slot, ())
        ]

    def _score_prompts(self, plan: StepPlan, batch: Batch, hidden: Tensor) -> list[tuple[int, Scores]]:
        pieces = []
        start = batch.decodes
        for prefill in plan.prefills:
            for first in range(0, len(prefill.scored_ids), SCORED_ROWS):
                token_ids = upload(prefill.scored_ids[first : first + SCORED_ROWS], torch.int64, hidden.device)
                logits = self.model.vocabulary.logits(hidden.narrow(0, start + first, len(token_ids)))
                pieces.append((prefill.slot, score(logits, token_ids, self._alternatives(prefill.slot))))
            start += len(prefill.token_ids)
        return pieces

    def _read(self, launched: Launched) -> Sampled:
        sampled = Sampled([] if launched.token_ids is None else launched.token_ids.tolist())
        if launched.logprobs:
            asking, scores = launched.logprobs
            sampled.logprobs = dict(zip(asking, scores.read(list(asking.values())), strict=True))
        for slot, scores in launched.prompt_logprobs:
            piece = scores.read([self._alternatives(slot)] * len(scores.chosen))
            sampled.prompt_logprobs.setdefault(slot, []).extend(piece)
        return sampled

    def _alternatives(self, slot: int) -> int:
        return self._sampler.settings[slot].logprobs or 0


def _masks(plan: StepPlan, slots: list[int]) -> dict[int, bytes]:
    """By sampled row."""
    masks, first = {row: plan.allowed[slot] for row, slot in enumerate(slots) if slot in plan.allowed}, 0
    for run in plan.verifies:
        masks |= dict(enumerate(run.allowed, first))
        first += len(run.token_ids)
    return masks


def _sampled_hidden(plan: StepPlan, batch: Batch, hidden: Tensor) -> Tensor:
    """The rows of `StepPlan.sampled_rows`."""
    if batch.spans is None:
        return hidden[: plan.decodes]
    spans = zip(plan.prefills, batch.spans.starts, batch.spans.lengths, strict=True)
    last_rows = [batch.decodes + start + length - 1 for prefill, start, length in spans if prefill.samples]
    return hidden[upload([*range(plan.decodes), *last_rows], torch.int64, hidden.device)]
