"""The model runner executes each `SchedulerOutput` on one rank: cache copies, the model, sampling and drafting."""

import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.messages import LogprobTable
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
    """A launched step has been queued on the device. It holds its results on their way to the host."""

    plan: SchedulerOutput  # as it ran: a verifying graph takes plain decodes as runs
    draft_kv_inputs: DraftKVInputs | None = None
    began: float = field(default_factory=time.perf_counter)
    token_ids: Tensor | None = None
    logprobs: tuple[dict[int, int], Scores] | None = None  # the dict is `Sampler.num_top_logprobs`
    prompt_logprobs: list[tuple[int, Scores]] = field(default_factory=list)  # each with its slot
    _arrived: torch.cuda.Event | None = None

    def fetch(self) -> None:
        """Queues the copies to the host now. If asked for later, they would wait behind the next step too."""
        if self.token_ids is not None and self.token_ids.is_cuda:
            self.token_ids = self.token_ids.to("cpu", non_blocking=True)
            if self.logprobs:
                asking, scores = self.logprobs
                self.logprobs = asking, Scores(*(part.to("cpu", non_blocking=True) for part in scores))
            self._arrived = torch.cuda.current_stream().record_event()

    def read(self) -> ModelRunnerOutput:
        """Waits for the copies, and returns the results as Python values."""
        if self._arrived:
            self._arrived.synchronize()
        output = ModelRunnerOutput([] if self.token_ids is None else self.token_ids.tolist())
        if self.logprobs:
            asking, scores = self.logprobs
            output.logprobs = dict(zip(asking, scores.read(list(asking.values())), strict=True))
        for slot, scores in self.prompt_logprobs:
            table = scores.read_table()
            output.prompt_logprobs.setdefault(slot, LogprobTable(table.alternatives)).extend(table)
        return output


@dataclass(slots=True)
class PendingStep:
    """A pending step has been started, and not yet finished."""

    plan: SchedulerOutput
    launched: LaunchedStep | None = None  # None if it had only `CacheOps`
    transfers: dict[int, bool] = field(default_factory=dict)  # those that have ended, with whether they succeeded


class ModelRunner:
    """The model runner executes the scheduler's steps on this rank's device. Every rank has one.

    `execute_model` runs a whole step. The engine calls its two halves, `start` and `finish`, so that it can start the
    next step in between.
    """

    def __init__(
        self, model: KimiModel, kv_tensors: KVCacheTensors, sampler: Sampler, dspark: DSpark | None = None
    ) -> None:
        self.model = model
        self.settings, self.parallel_state = model.ctx.settings, model.ctx.parallel_state
        self.kv_tensors = kv_tensors
        self.offload_worker = OffloadWorker(kv_tensors, self.parallel_state, self.settings.host_cache_size)
        self.dispatcher = GraphDispatcher(model, kv_tensors, dspark)
        self.batch_builder = self.dispatcher.batches
        self.page_tables = self.batch_builder.page_tables
        self.proposer = DSparkProposer(dspark, self.page_tables, kv_tensors.arrays, sampler) if dspark else None
        self.phase: Phase = "idle"
        self.steps = 0
        self._sampler = sampler
        self._rollback = Rollback(model.ctx, kv_tensors)
        self._stop_ids: dict[int, frozenset[int]] = {}
        self._last_samples: Tensor | None = None

    @property
    def images_encoded(self) -> int:
        return self.dispatcher.images.encoded

    def execute_model(self, plan: SchedulerOutput) -> ModelRunnerOutput:
        return self.finish(self.start(plan))

    def start(self, plan: SchedulerOutput) -> PendingStep:
        """Queues the plan's work on the device. If it `overlaps`, the next step may start before it is finished."""
        step = PendingStep(plan)
        if self.proposer and (plan.page_table_updates or plan.cache):
            self.proposer.flush_context_kv()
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
        """Waits for a step's tokens and returns them. With speculative decoding it also accepts and proposes drafts."""
        output = step.launched.read() if step.launched else ModelRunnerOutput()
        if step.launched and self.settings.max_draft_len:
            self._accept_and_propose(step.launched, output)
        if not step.plan.overlaps:
            step.transfers = self.offload_worker.ended(step.plan.cache.awaited, wait=step.launched is None)
        output.transfers, self.phase = step.transfers, "idle"
        return output

    def follow(self, plan: SchedulerOutput) -> None:
        """Runs a step on a rank that does not schedule, and so reads the tokens only if they decide more work."""
        step = self.start(plan)
        if not plan.overlaps:
            self.finish(step)
        self.phase = "idle"

    def graphs(self) -> list[Graph]:
        """Returns the target's graphs, from the largest down, and then the drafter's."""
        return [*self.dispatcher.graphs.values(), *(self.proposer.graphs.values() if self.proposer else ())]

    def close(self) -> None:
        """Frees the graphs, since NCCL cannot shut down while a graph that uses it exists."""
        if (device := self.parallel_state.device).type == "cuda":
            torch.cuda.synchronize(device)
        self.dispatcher.graphs.clear()
        if self.proposer:
            self.proposer.graphs.clear()

    @torch.inference_mode()
    def launch(self, plan: SchedulerOutput) -> LaunchedStep:
        """Queues the model and the sampler on the device, without reading anything back from it."""
        for new_request in plan.new_requests:
            self._sampler.add_request(new_request)
            self._stop_ids[new_request.slot] = new_request.stop_ids
        bucket = self.dispatcher.bucket(plan)
        plan = plan.as_runs() if bucket and bucket.verifying else plan
        launched = LaunchedStep(plan=plan)
        hidden_states, launched.draft_kv_inputs = self.dispatcher(plan, bucket, self._last_samples)
        launched.prompt_logprobs = self._score_prompts(plan, hidden_states)
        slots, positions = (np.array(column, np.int64) for column in plan.sampled_rows())
        if len(slots):
            logits = self.model.embedding.logits(_sampled_hidden_states(plan, hidden_states))
            runs = [run.token_ids for run in plan.verifies]
            token_ids = self._sampler.sample(logits, slots, positions, plan.masks(), runs)
            launched.token_ids = self._last_samples = token_ids
            if asking := self._sampler.num_top_logprobs(slots):
                rows = upload(list(asking), torch.int64, logits.device)
                scores = score(self._sampler.vocab_shard, logits[rows], token_ids[rows], max(asking.values()))
                launched.logprobs = asking, scores
        return launched

    @torch.inference_mode()
    def commit_accepted(self, launched: LaunchedStep, emitted: list[list[int]]) -> None:
        """Brings the KDA states, the penalties and the drafter's KV up to the tokens that each verified run emitted.

        The MLA rows of rejected drafts need nothing, as later tokens overwrite them.
        """
        verifies = launched.plan.verifies
        self._rollback.keep(verifies, [len(token_ids) for token_ids in emitted])
        kept, first = list[int](), 0
        for run, token_ids in zip(verifies, emitted, strict=True):
            self._sampler.count(run.slot, token_ids)
            kept += range(first, first + len(token_ids))
            first += len(run.token_ids)
        if self.proposer and (draft_kv_inputs := launched.draft_kv_inputs):
            if len(kept) < first:
                others = range(first, len(draft_kv_inputs.positions))  # the plain decodes and the prefills
                rows = upload([*kept, *others], torch.int64, self.parallel_state.device)
                draft_kv_inputs = DraftKVInputs(*(column.index_select(0, rows) for column in draft_kv_inputs))
            self.proposer.defer_context_kv(*draft_kv_inputs)

    def _accept_and_propose(self, launched: LaunchedStep, output: ModelRunnerOutput) -> None:
        """Accepts this step's draft tokens on this rank, and has the drafter propose the next step's.

        Each verified row was sampled as plain decoding would sample it, so rejection sampling is a comparison: a draft
        is accepted if it equals that sample and all drafts before it were accepted (`Verify.rejection_sample`). All
        ranks have the same samples, so they and the scheduler accept the same drafts without communicating.
        """
        plan = launched.plan
        emitted = plan.emitted(output.token_ids)
        self.commit_accepted(launched, [token_ids for _, _, token_ids in emitted[: len(plan.verifies)]])
        output.target_s = time.perf_counter() - launched.began
        if self.proposer and (anchors := self.anchors(plan, emitted)):
            self.phase = "drafting"
            output.drafts = self.proposer.propose(anchors)
            output.drafter_s = time.perf_counter() - launched.began - output.target_s

    def anchors(self, plan: SchedulerOutput, emitted: list[tuple[int, int, list[int]]]) -> list[Anchor]:
        """Returns the tokens that the drafter is to go on from."""
        proposing, positions = set(plan.proposing), plan.sampled_rows()[1]
        return [
            Anchor(slot, positions[row] + len(token_ids), token_ids[-1])
            for slot, row, token_ids in emitted
            if slot in proposing and token_ids[-1] != NOT_FINITE and token_ids[-1] not in self._stop_ids.get(slot, ())
        ]

    def _score_prompts(self, plan: SchedulerOutput, hidden_states: Tensor) -> list[tuple[int, Scores]]:
        pieces = []
        for prefill, start in zip(plan.prefills, plan.prefill_starts(len(hidden_states)), strict=True):
            for first in range(0, len(prefill.scored_ids), SCORED_ROWS):
                num_top_logprobs = self._sampler.num_top_logprobs(np.array([prefill.slot])).get(0, 0)
                token_ids = upload(prefill.scored_ids[first : first + SCORED_ROWS], torch.int64, hidden_states.device)
                logits = self.model.embedding.logits(hidden_states.narrow(0, start + first, len(token_ids)))
                scores = score(self._sampler.vocab_shard, logits, token_ids, num_top_logprobs)
                pieces.append((prefill.slot, scores))
        return pieces


def _sampled_hidden_states(plan: SchedulerOutput, hidden_states: Tensor) -> Tensor:
    """Returns the rows of `SchedulerOutput.sampled_rows`."""
    if not plan.prefills:
        return hidden_states[: plan.decodes]
    spans = zip(plan.prefills, plan.prefill_starts(len(hidden_states)), strict=True)
    last_rows = [start + len(prefill.token_ids) - 1 for prefill, start in spans if prefill.samples]
    return hidden_states[upload([*range(plan.decodes), *last_rows], torch.int64, hidden_states.device)]
