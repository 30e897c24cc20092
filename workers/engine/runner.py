"""Runs step plans on one rank."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kimi_launch.kernels.upload import upload
from kimi_launch.workers.cache.copier import Copier
from kimi_launch.workers.engine.batching import BatchBuilder
from kimi_launch.workers.engine.image_encoder import ImageEncoder
from kimi_launch.workers.engine.logprobs import Scores, score
from kimi_launch.workers.engine.plan import Prefill, Sampled, StepPlan
from kimi_launch.workers.engine.sampler import Sampler
from kimi_launch.workers.model.batch import Batch
from kimi_launch.workers.model.decoder import Decoder
from kimi_launch.workers.spec.cache import RESERVED
from kimi_launch.workers.spec.memory import SCORED_ROWS
from kimi_launch.workers.spec.status import Phase


@dataclass
class Launched:
    """A step's results, still on the device."""

    token_ids: Tensor | None = None
    logprobs: tuple[list[int], Scores] | None = None  # with the slots that asked
    prompt_logprobs: list[tuple[int, Scores]] = field(default_factory=list)  # by slot, in pieces


class Runner:
    def __init__(self, model: Decoder, batches: BatchBuilder, sampler: Sampler, copier: Copier) -> None:
        self.model = model
        self.copier = copier
        self.images = ImageEncoder(model)
        self.phase: Phase = "idle"
        self.steps = 0
        self._batches = batches
        self._sampler = sampler

    def run(self, plan: StepPlan) -> Sampled:
        sampled, forward = Sampled(), bool(plan.tokens or plan.rank_tokens)
        if plan.cache:
            self.phase = "transfer"
            self.copier.before_step(plan.cache)
        if forward:
            self.phase = "prefill" if plan.prefills else "decode"
            launched = self.launch(plan)
            self.copier.after_step(plan.cache)
            sampled = self._read(launched)
            self.steps += 1
        sampled.transfers = self.copier.ended(plan.cache.awaited, wait=not forward)
        self.phase = "idle"
        return sampled

    def warm_up(self) -> None:
        """A prefill and a decode in the reserved slot, so that a kernel that cannot run stops the launch."""
        layout = self.model.rig.mesh.layout
        rank_tokens = (1,) * layout.ranks if layout.replicas > 1 else ()
        for plan in (
            StepPlan(prefills=[Prefill(RESERVED, 0, [0], True, [])], rank_tokens=rank_tokens),
            StepPlan(decode_slots=[RESERVED], decode_positions=[1], decode_token_ids=[0], rank_tokens=rank_tokens),
        ):
            self._read(self.launch(plan))

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Launched:
        """Queue the whole step on the device, without reading anything back from it."""
        for admission in plan.admissions:
            self._sampler.admit(admission)
        batch = self._batches.build(plan)
        if any(prefill.images for prefill in plan.prefills):
            batch = replace(batch, images=self.images.rows(plan.prefills, first_row=batch.decodes))
        hidden = self.model(batch)
        launched = Launched(prompt_logprobs=self._score_prompts(plan, batch, hidden))
        slots, positions = plan.sampled_rows()
        if slots:
            logits = self.model.vocabulary.logits(_sampled_hidden(plan, batch, hidden))
            allowed = {row: plan.allowed[slot] for row, slot in enumerate(slots) if slot in plan.allowed}
            launched.token_ids = self._sampler.sample(logits, slots, positions, allowed)
            asking = [row for row, slot in enumerate(slots) if self._sampler.settings[slot].logprobs is not None]
            if asking:
                asked = [slots[row] for row in asking]
                most = max(map(self._alternatives, asked))
                rows = upload(asking, torch.int64, logits.device)
                launched.logprobs = asked, score(logits[rows], launched.token_ids[rows], most)
        return launched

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
            slots, scores = launched.logprobs
            sampled.logprobs = dict(zip(slots, scores.read([self._alternatives(s) for s in slots]), strict=True))
        for slot, scores in launched.prompt_logprobs:
            piece = scores.read([self._alternatives(slot)] * len(scores.chosen))
            sampled.prompt_logprobs.setdefault(slot, []).extend(piece)
        return sampled

    def _alternatives(self, slot: int) -> int:
        return self._sampler.settings[slot].logprobs or 0


def _sampled_hidden(plan: StepPlan, batch: Batch, hidden: Tensor) -> Tensor:
    """The rows of `StepPlan.sampled_rows`."""
    if batch.spans is None:
        return hidden[: len(plan.decode_slots)]
    spans = zip(plan.prefills, batch.spans.starts, batch.spans.lengths, strict=True)
    last_rows = [batch.decodes + start + length - 1 for prefill, start, length in spans if prefill.samples]
    return hidden[upload([*range(len(plan.decode_slots)), *last_rows], torch.int64, hidden.device)]
