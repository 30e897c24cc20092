"""Runs step plans on one rank."""

import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.model.dspark import DSpark
from kimi_launch.workers.model.kimi import Decoder
from kimi_launch.workers.runner.cuda_graphs import Graph
from kimi_launch.workers.runner.graph_dispatcher import ContextRows, Forward
from kimi_launch.workers.runner.kv_tensors import Pools
from kimi_launch.workers.runner.offload import Copier
from kimi_launch.workers.runner.results import Results
from kimi_launch.workers.runner.sampling.logprobs import Scores, score
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.runner.spec_decode.dspark_proposer import Anchor, Drafter
from kimi_launch.workers.runner.spec_decode.rollback import Rollback
from kimi_launch.workers.spec.memory.sizing import SCORED_ROWS
from kimi_launch.workers.spec.status import Phase
from kimi_launch.workers.step import NOT_FINITE, Sampled, StepPlan


@dataclass(kw_only=True)
class Launched(Results):
    plan: StepPlan  # as it ran: a verifying graph takes plain decodes as runs
    context: ContextRows | None = None
    began: float = field(default_factory=time.perf_counter)


@dataclass(slots=True)
class Step:
    """One that has been started, and not yet finished."""

    plan: StepPlan
    launched: Launched | None = None  # None: it had only orders for the cache
    transfers: dict[int, bool] = field(default_factory=dict)


class Runner:
    def __init__(self, model: Decoder, pools: Pools, sampler: Sampler, dspark: DSpark | None = None) -> None:
        self.model = model
        self.pools = pools
        self.copier = Copier(pools, model.rig.mesh, model.rig.settings.host_cache_bytes)
        self.forward = Forward(model, pools, dspark)
        self.drafter = Drafter(dspark, self.forward.batches.page_tables, pools.arrays, sampler) if dspark else None
        self.phase: Phase = "idle"
        self.steps = 0
        self._sampler = sampler
        self._rollback = Rollback(model.rig, pools)
        self._stop_ids: dict[int, frozenset[int]] = {}
        self._last_samples: Tensor | None = None

    def run(self, plan: StepPlan) -> Sampled:
        return self.finish(self.start(plan))

    def start(self, plan: StepPlan) -> Step:
        """Hand the plan to the device. If it `overlaps`, the next may start before it is finished."""
        step = Step(plan)
        if self.drafter and (plan.grants or plan.cache):
            self.drafter.write_rows()
        if plan.cache:
            self.phase = "transfer"
            self.copier.before_step(plan.cache)
        if plan.tokens or plan.rank_tokens:
            self.phase = "prefill" if plan.prefills else "decode"
            step.launched = self.launch(plan)
            step.launched.fetch()
            self.steps += 1
        if plan.overlaps:  # the ranks agree on these in a collective, which must precede the next plan's broadcast
            step.transfers = self.copier.ended(plan.cache.awaited, wait=False)
        return step

    def finish(self, step: Step) -> Sampled:
        sampled = self._conclude(step.launched) if step.launched else Sampled()
        if not step.plan.overlaps:
            step.transfers = self.copier.ended(step.plan.cache.awaited, wait=step.launched is None)
        sampled.transfers, self.phase = step.transfers, "idle"
        return sampled

    def follow(self, plan: StepPlan) -> None:
        """On a rank that does not schedule, and so has no use for the tokens unless they decide more work."""
        step = self.start(plan)
        if not plan.overlaps:
            self.finish(step)
        self.phase = "idle"

    def graphs(self) -> list[Graph]:
        """The target's, from the largest down, and then the drafter's."""
        return [*self.forward.graphs.values(), *(self.drafter.graphs.values() if self.drafter else ())]

    def close(self) -> None:
        """NCCL cannot shut down while a graph that uses it exists."""
        if (device := self.model.rig.mesh.device).type == "cuda":
            torch.cuda.synchronize(device)
        self.forward.graphs.clear()
        if self.drafter:
            self.drafter.graphs.clear()

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> Launched:
        """Queue the model and the sampler on the device, without reading anything back from it."""
        for admission in plan.admissions:
            self._sampler.admit(admission)
            self._stop_ids[admission.slot] = admission.stop_ids
        bucket = self.forward.bucket(plan)
        plan = plan.as_runs() if bucket and bucket.verifying else plan
        launched = Launched(plan=plan)
        hidden, launched.context = self.forward(plan, bucket, self._last_samples)
        launched.prompt_logprobs = self._score_prompts(plan, hidden)
        slots, positions = (np.array(column, np.int64) for column in plan.sampled_rows())
        if len(slots):
            logits = self.model.vocabulary.logits(_sampled_hidden(plan, hidden))
            runs = [run.token_ids for run in plan.verifies]
            token_ids = self._sampler.sample(logits, slots, positions, plan.masks(), runs)
            launched.token_ids = self._last_samples = token_ids
            if asking := self._sampler.alternatives(slots):
                rows = upload(list(asking), torch.int64, logits.device)
                scores = score(self._sampler.share, logits[rows], token_ids[rows], max(asking.values()))
                launched.logprobs = asking, scores
        return launched

    @torch.inference_mode()
    def keep(self, launched: Launched, emitted: list[list[int]]) -> None:
        """Given what each verified run has emitted, bring all else up to it. Rejected MLA rows are just overwritten."""
        verifies = launched.plan.verifies
        self._rollback.keep(verifies, [len(token_ids) for token_ids in emitted])
        kept, first = list[int](), 0
        for run, token_ids in zip(verifies, emitted, strict=True):
            self._sampler.count(run.slot, token_ids)
            kept += range(first, first + len(token_ids))
            first += len(run.token_ids)
        if self.drafter and (context := launched.context):
            if len(kept) < first:
                rows = upload([*kept, *range(first, len(context.tapped))], torch.int64, context.tapped.device)
                context = ContextRows(*(column.index_select(0, rows) for column in context))
            self.drafter.note(*context)

    def _conclude(self, launched: Launched) -> Sampled:
        plan, sampled = launched.plan, launched.read()
        if not self.model.rig.settings.draft_tokens:
            return sampled
        emitted = plan.emitted(sampled.token_ids)
        self.keep(launched, [token_ids for _, _, token_ids in emitted[: len(plan.verifies)]])
        sampled.target_s = time.perf_counter() - launched.began
        if self.drafter and (anchors := self.anchors(plan, emitted)):
            self.phase = "drafting"
            sampled.drafts = self.drafter.propose(anchors)
            sampled.drafter_s = time.perf_counter() - launched.began - sampled.target_s
        return sampled

    def anchors(self, plan: StepPlan, emitted: list[tuple[int, int, list[int]]]) -> list[Anchor]:
        """The tokens that the drafter is to go on from."""
        proposing, positions = set(plan.proposing), plan.sampled_rows()[1]
        return [
            Anchor(slot, positions[row] + len(token_ids), token_ids[-1])
            for slot, row, token_ids in emitted
            if slot in proposing and token_ids[-1] != NOT_FINITE and token_ids[-1] not in self._stop_ids.get(slot, ())
        ]

    def _score_prompts(self, plan: StepPlan, hidden: Tensor) -> list[tuple[int, int, Scores]]:
        pieces = []
        for prefill, start in zip(plan.prefills, plan.prefill_starts(len(hidden)), strict=True):
            for first in range(0, len(prefill.scored_ids), SCORED_ROWS):
                alternatives = self._sampler.alternatives(np.array([prefill.slot])).get(0, 0)
                token_ids = upload(prefill.scored_ids[first : first + SCORED_ROWS], torch.int64, hidden.device)
                logits = self.model.vocabulary.logits(hidden.narrow(0, start + first, len(token_ids)))
                pieces.append((prefill.slot, alternatives, score(self._sampler.share, logits, token_ids, alternatives)))
        return pieces


def _sampled_hidden(plan: StepPlan, hidden: Tensor) -> Tensor:
    """The rows of `StepPlan.sampled_rows`."""
    if not plan.prefills:
        return hidden[: plan.decodes]
    spans = zip(plan.prefills, plan.prefill_starts(len(hidden)), strict=True)
    last_rows = [start + len(prefill.token_ids) - 1 for prefill, start in spans if prefill.samples]
    return hidden[upload([*range(plan.decodes), *last_rows], torch.int64, hidden.device)]
