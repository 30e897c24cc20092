"""Runs step plans on one rank."""

import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.model.dspark import DSpark
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.runner.cuda_graphs import Graph
from kimi_launch.workers.runner.graph_dispatcher import DraftKVInputs, GraphDispatcher
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.offload import OffloadWorker
from kimi_launch.workers.runner.sampling.logprobs import Scores, score
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.runner.spec_decode.dspark_proposer import Anchor, DSparkProposer
from kimi_launch.workers.runner.spec_decode.rollback import Rollback
from kimi_launch.workers.spec.memory.sizing import SCORED_ROWS
from kimi_launch.workers.spec.status import Phase
from kimi_launch.workers.step import NOT_FINITE, ModelRunnerOutput, SchedulerOutput


@dataclass(kw_only=True)
class LaunchedStep:
    plan: SchedulerOutput  # as it ran: a verifying graph takes plain decodes as runs
    context: DraftKVInputs | None = None
    began: float = field(default_factory=time.perf_counter)
    token_ids: Tensor | None = None
    logprobs: tuple[dict[int, int], Scores] | None = None  # with the rows that asked, and their alternatives
    prompt_logprobs: list[tuple[int, int, Scores]] = field(default_factory=list)  # slot, alternatives and a piece
    _arrived: torch.cuda.Event | None = None

    def fetch(self) -> None:
        """Queue the copies to the host now. Asked for later, they would wait behind the next step too."""
        if self.token_ids is not None and self.token_ids.is_cuda:
            self.token_ids = self.token_ids.to("cpu", non_blocking=True)
            if self.logprobs:
                asking, scores = self.logprobs
                self.logprobs = asking, Scores(*(part.to("cpu", non_blocking=True) for part in scores))
            self._arrived = torch.cuda.current_stream().record_event()

    def read(self) -> ModelRunnerOutput:
        if self._arrived:
            self._arrived.synchronize()
        sampled = ModelRunnerOutput([] if self.token_ids is None else self.token_ids.tolist())
        if self.logprobs:
            asking, scores = self.logprobs
            sampled.logprobs = dict(zip(asking, scores.read(list(asking.values())), strict=True))
        for slot, alternatives, scores in self.prompt_logprobs:
            sampled.prompt_logprobs.setdefault(slot, []).extend(scores.read([alternatives] * len(scores.chosen)))
        return sampled


@dataclass(slots=True)
class PendingStep:
    """One that has been started, and not yet finished."""

    plan: SchedulerOutput
    launched: LaunchedStep | None = None  # None: it had only orders for the cache
    transfers: dict[int, bool] = field(default_factory=dict)


class ModelRunner:
    def __init__(self, model: KimiModel, pools: KVCacheTensors, sampler: Sampler, dspark: DSpark | None = None) -> None:
        self.model = model
        self.settings, self.parallel_state = model.ctx.settings, model.ctx.parallel_state
        self.kv_tensors = pools
        self.offload_worker = OffloadWorker(pools, self.parallel_state, self.settings.host_cache_size)
        self.dispatcher = GraphDispatcher(model, pools, dspark)
        self.proposer = (
            DSparkProposer(dspark, self.dispatcher.batches.page_tables, pools.arrays, sampler) if dspark else None
        )
        self.phase: Phase = "idle"
        self.steps = 0
        self._sampler = sampler
        self._rollback = Rollback(model.ctx, pools)
        self._stop_ids: dict[int, frozenset[int]] = {}
        self._last_samples: Tensor | None = None

    def execute_model(self, plan: SchedulerOutput) -> ModelRunnerOutput:
        return self.finish(self.start(plan))

    def start(self, plan: SchedulerOutput) -> PendingStep:
        """Hand the plan to the device. If it `overlaps`, the next may start before it is finished."""
        step = PendingStep(plan)
        if self.proposer and (plan.page_table_updates or plan.cache):
            self.proposer.write_rows()
        if plan.cache:
            self.phase = "transfer"
            self.offload_worker.before_step(plan.cache)
        if plan.tokens or plan.num_tokens_across_dp:
            self.phase = "prefill" if plan.prefills else "decode"
            step.launched = self.launch(plan)
            step.launched.fetch()
            self.steps += 1
        if plan.overlaps:  # the ranks agree on these in a collective, which must precede the next plan's broadcast
            step.transfers = self.offload_worker.ended(plan.cache.awaited, wait=False)
        return step

    def finish(self, step: PendingStep) -> ModelRunnerOutput:
        sampled = self._conclude(step.launched) if step.launched else ModelRunnerOutput()
        if not step.plan.overlaps:
            step.transfers = self.offload_worker.ended(step.plan.cache.awaited, wait=step.launched is None)
        sampled.transfers, self.phase = step.transfers, "idle"
        return sampled

    def follow(self, plan: SchedulerOutput) -> None:
        """On a rank that does not schedule, and so has no use for the tokens unless they decide more work."""
        step = self.start(plan)
        if not plan.overlaps:
            self.finish(step)
        self.phase = "idle"

    def graphs(self) -> list[Graph]:
        """The target's, from the largest down, and then the drafter's."""
        return [*self.dispatcher.graphs.values(), *(self.proposer.graphs.values() if self.proposer else ())]

    def close(self) -> None:
        """NCCL cannot shut down while a graph that uses it exists."""
        if (device := self.parallel_state.device).type == "cuda":
            torch.cuda.synchronize(device)
        self.dispatcher.graphs.clear()
        if self.proposer:
            self.proposer.graphs.clear()

    @torch.inference_mode()
    def launch(self, plan: SchedulerOutput) -> LaunchedStep:
        """Queue the model and the sampler on the device, without reading anything back from it."""
        for admission in plan.new_requests:
            self._sampler.add_request(admission)
            self._stop_ids[admission.slot] = admission.stop_ids
        bucket = self.dispatcher.bucket(plan)
        plan = plan.as_runs() if bucket and bucket.verifying else plan
        launched = LaunchedStep(plan=plan)
        hidden, launched.context = self.dispatcher(plan, bucket, self._last_samples)
        launched.prompt_logprobs = self._score_prompts(plan, hidden)
        slots, positions = (np.array(column, np.int64) for column in plan.sampled_rows())
        if len(slots):
            logits = self.model.embedding.logits(_sampled_hidden(plan, hidden))
            runs = [run.token_ids for run in plan.verifies]
            token_ids = self._sampler.sample(logits, slots, positions, plan.masks(), runs)
            launched.token_ids = self._last_samples = token_ids
            if asking := self._sampler.alternatives(slots):
                rows = upload(list(asking), torch.int64, logits.device)
                scores = score(self._sampler.vocab_shard, logits[rows], token_ids[rows], max(asking.values()))
                launched.logprobs = asking, scores
        return launched

    @torch.inference_mode()
    def commit_accepted(self, launched: LaunchedStep, emitted: list[list[int]]) -> None:
        """Given what each verified run has emitted, bring all else up to it. Rejected MLA rows are just overwritten."""
        verifies = launched.plan.verifies
        self._rollback.keep(verifies, [len(token_ids) for token_ids in emitted])
        kept, first = list[int](), 0
        for run, token_ids in zip(verifies, emitted, strict=True):
            self._sampler.count(run.slot, token_ids)
            kept += range(first, first + len(token_ids))
            first += len(run.token_ids)
        if self.proposer and (context := launched.context):
            if len(kept) < first:
                rows = upload(
                    [*kept, *range(first, len(context.aux_hidden_states))],
                    torch.int64,
                    context.aux_hidden_states.device,
                )
                context = DraftKVInputs(*(column.index_select(0, rows) for column in context))
            self.proposer.note(*context)

    def _conclude(self, launched: LaunchedStep) -> ModelRunnerOutput:
        plan, sampled = launched.plan, launched.read()
        if not self.settings.max_draft_len:
            return sampled
        emitted = plan.emitted(sampled.token_ids)
        self.commit_accepted(launched, [token_ids for _, _, token_ids in emitted[: len(plan.verifies)]])
        sampled.target_s = time.perf_counter() - launched.began
        if self.proposer and (anchors := self.anchors(plan, emitted)):
            self.phase = "drafting"
            sampled.drafts = self.proposer.propose(anchors)
            sampled.drafter_s = time.perf_counter() - launched.began - sampled.target_s
        return sampled

    def anchors(self, plan: SchedulerOutput, emitted: list[tuple[int, int, list[int]]]) -> list[Anchor]:
        """The tokens that the drafter is to go on from."""
        proposing, positions = set(plan.proposing), plan.sampled_rows()[1]
        return [
            Anchor(slot, positions[row] + len(token_ids), token_ids[-1])
            for slot, row, token_ids in emitted
            if slot in proposing and token_ids[-1] != NOT_FINITE and token_ids[-1] not in self._stop_ids.get(slot, ())
        ]

    def _score_prompts(self, plan: SchedulerOutput, hidden: Tensor) -> list[tuple[int, int, Scores]]:
        pieces = []
        for prefill, start in zip(plan.prefills, plan.prefill_starts(len(hidden)), strict=True):
            for first in range(0, len(prefill.scored_ids), SCORED_ROWS):
                alternatives = self._sampler.alternatives(np.array([prefill.slot])).get(0, 0)
                token_ids = upload(prefill.scored_ids[first : first + SCORED_ROWS], torch.int64, hidden.device)
                logits = self.model.embedding.logits(hidden.narrow(0, start + first, len(token_ids)))
                pieces.append(
                    (prefill.slot, alternatives, score(self._sampler.vocab_shard, logits, token_ids, alternatives))
                )
        return pieces


def _sampled_hidden(plan: SchedulerOutput, hidden: Tensor) -> Tensor:
    """The rows of `SchedulerOutput.sampled_rows`."""
    if not plan.prefills:
        return hidden[: plan.decodes]
    spans = zip(plan.prefills, plan.prefill_starts(len(hidden)), strict=True)
    last_rows = [start + len(prefill.token_ids) - 1 for prefill, start in spans if prefill.samples]
    return hidden[upload([*range(plan.decodes), *last_rows], torch.int64, hidden.device)]
