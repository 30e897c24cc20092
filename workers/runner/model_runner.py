"""The model runner executes each `SchedulerOutput` on one rank: cache copies, the model, sampling and drafting.

It only queues work, and reads nothing from the device until the step is finished. The next step can start before that.
In a pipeline, each stage but the last ends its step by sending its output to the next.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kimi_launch.kernels.common.upload import upload
from kimi_launch.workers.batching import num_rows
from kimi_launch.workers.model.dspark import DSpark
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.runner.cuda_graphs import Graph
from kimi_launch.workers.runner.graph_dispatcher import GraphDispatcher
from kimi_launch.workers.runner.kv_tensors import KVCacheTensors
from kimi_launch.workers.runner.offload import OffloadWorker
from kimi_launch.workers.runner.pending_step import ForwardState, PendingStep, Stopwatch
from kimi_launch.workers.runner.sampling.logprobs import Scores, score
from kimi_launch.workers.runner.sampling.sampler import Sampler
from kimi_launch.workers.runner.slot_states import SpecDecodeMetadata
from kimi_launch.workers.runner.spec_decode.dspark_proposer import DSparkProposer, anchors_of
from kimi_launch.workers.runner.spec_decode.rejection_sampler import RejectionSampler
from kimi_launch.workers.runner.spec_decode.rollback import Rollback
from kimi_launch.workers.runner.step_profiler import StepProfiler
from kimi_launch.workers.spec.memory.sizing import SCORED_ROWS
from kimi_launch.workers.spec.status import Phase
from kimi_launch.workers.step import ModelRunnerOutput, Replay, SchedulerOutput


class ModelRunner:
    """The model runner executes the scheduler's steps on this rank's device. Every rank has one.

    `execute_model` runs a whole step. The engine calls its parts, which `engine.core.Runner` describes.
    """

    def __init__(
        self,
        model: KimiModel,
        kv_tensors: KVCacheTensors,
        sampler: Sampler,
        dspark: DSpark | None = None,
        host_tier: Tensor | None = None,
    ) -> None:
        self.model = model
        self.settings, self.parallel_state = model.ctx.settings, model.ctx.parallel_state
        self._device = self.parallel_state.device
        self.kv_tensors = kv_tensors
        self.offload_worker = OffloadWorker(kv_tensors, self.parallel_state, self.settings, host_tier)
        self.dispatcher = GraphDispatcher(model, kv_tensors, sampler, dspark)
        self.batch_builder = self.dispatcher.batches
        self.page_tables, self._states = self.batch_builder.page_tables, self.batch_builder.slot_states
        self.proposer = (
            DSparkProposer(dspark, self.page_tables, kv_tensors.arrays, sampler, self._states) if dspark else None
        )
        self.phase: Phase = "idle"
        self.steps = 0
        self.profiler: StepProfiler | None = None  # set while a profile is being recorded
        self.sampler = sampler
        self._rejection_sampler = RejectionSampler(self.settings.max_batch_size, self._device)
        self._rollback = Rollback(model.ctx, kv_tensors)

    @property
    def images_encoded(self) -> int:
        return self.dispatcher.images.encoded

    def execute_model(self, plan: SchedulerOutput) -> ModelRunnerOutput:
        """Runs a plan that is not `masked`."""
        return self.finish(self.start(plan))

    def start(self, plan: SchedulerOutput) -> PendingStep:
        if self.profiler and not self.profiler.before_step(runs_model=plan.runs_model):
            self.profiler = None
        step = PendingStep(plan)
        if plan.replays and not self.model.stage.is_last:
            self._rollback.replay(plan.replays)
        if self.proposer and (plan.page_table_updates or plan.cache):
            self.proposer.flush_context_kv()
        if plan.cache:
            self.phase = "transfer"
            self.offload_worker.before_step(plan.cache)
        if plan.runs_model:
            self.phase = _phase_of(plan)
            self._forward(step)
            if not plan.masked:
                self.sample(step, {})
        # The ranks agree on these in a collective, which must precede the next plan's broadcast.
        step.transfers = self.offload_worker.ended(plan.cache.awaited, wait=not (plan.runs_model or plan.ahead))
        self.phase = "idle"
        return step

    @torch.inference_mode()
    def sample(self, step: PendingStep, masks: dict[int, bytes]) -> None:
        """Queues the sampler, the acceptance of this step's drafts, and the proposal of the next step's."""
        forward, step.forward, self.phase = step.forward, None, _phase_of(step.plan)
        assert forward is not None
        if forward.logits is not None:
            self._keep_tokens(step, forward, self._sample_tokens(step, forward, forward.logits, masks))
        if step.stopwatch:
            step.stopwatch.mark()
            if self.proposer and step.plan.proposing:
                self.phase = "drafting"
                step.proposals = self.proposer.propose(anchors_of(step.plan))
            step.stopwatch.mark()
        if self._device.type == "cuda":
            step.fetch()
        self.steps, self.phase = self.steps + 1, "idle"

    def wait_until_nearly_done(self, step: PendingStep) -> None:
        if step.nearly_done:
            self.phase = _phase_of(step.plan)
            step.nearly_done.synchronize()

    def is_done(self, step: PendingStep) -> bool:
        return step.is_done

    def finish(self, step: PendingStep) -> ModelRunnerOutput:
        self.phase = _phase_of(step.plan)
        output, self.phase = step.read(), "idle"
        return output

    def graphs(self) -> list[Graph[Any]]:
        """Returns the target's graphs, from the largest down, and then the drafter's."""
        return [*self.dispatcher.graphs.values(), *(self.proposer.graphs.values() if self.proposer else ())]

    def close(self) -> None:
        """Frees the graphs, since NCCL cannot shut down while a graph that uses it exists."""
        self.parallel_state.pp_group.close()
        if (device := self.parallel_state.device).type == "cuda":
            torch.cuda.synchronize(device)
        self.dispatcher.graphs.clear()
        if self.proposer:
            self.proposer.graphs.clear()

    @torch.inference_mode()
    def _forward(self, step: PendingStep) -> None:
        plan, stage, pp_group = step.plan, self.model.stage, self.parallel_state.pp_group
        for new_request in plan.new_requests if stage.is_last else ():
            self.sampler.add_request(new_request)
            self._rejection_sampler.add_request(new_request)
        bucket = self.dispatcher.bucket(plan)
        if not stage.is_first:
            pp_group.receive_tensor(self.model.stage_input(num_rows(plan, bucket, self.parallel_state.dp_rank)))
        if self.settings.max_draft_len:
            step.stopwatch = Stopwatch(self._device)
        plan = plan.as_runs() if bucket and bucket.verifying else plan
        offsets = self._states.run_offsets(plan.verifies)
        hidden_states, token_ids, draft_kv_inputs, drawn, step.nearly_done = self.dispatcher(plan, bucket, offsets)
        if not stage.is_last:
            # The next graph to run overwrites this one's result.
            pp_group.send_tensor(hidden_states.clone() if bucket else hidden_states, self.settings.max_steps_in_flight)
            if bucket and bucket.verifying:  # Its plain decodes ran as runs, and they always stand.
                self._rollback.replay([Replay(1, slot, slot) for slot in step.plan.decode_slots])
            step.forward = ForwardState(plan, None, None)
            return
        if self.proposer and draft_kv_inputs:
            self.proposer.defer_context_kv(*draft_kv_inputs)
            if plan.verifies:  # The next step rewrites the rejected rows, and one write must not have a row twice.
                self.proposer.flush_context_kv()
        step.prompt_logprobs = self._score_prompts(plan, hidden_states)
        spec = SpecDecodeMetadata(plan.verifies, token_ids, offsets) if plan.verifies else None
        if not (plan.decodes or any(prefill.samples for prefill in plan.prefills)):
            step.forward = ForwardState(plan, None, None)
        elif drawn:
            step.forward = ForwardState(plan, drawn.logits, spec, drawn.token_ids)
        else:
            step.forward = ForwardState(
                plan, self.model.lm_head.logits(_sampled_hidden_states(plan, hidden_states)), spec
            )

    def _sample_tokens(
        self, step: PendingStep, forward: ForwardState, logits: Tensor, masks: dict[int, bytes]
    ) -> Tensor:
        slots, positions = (np.array(column, np.int64) for column in forward.plan.sampled_rows())
        if forward.drawn is not None and not masks and self.sampler.needs_only_noise(slots):
            token_ids = forward.drawn
        else:
            token_ids = self.sampler.sample(logits, slots, positions, masks, forward.spec)
        step.token_ids = token_ids
        if asking := self.sampler.num_top_logprobs(slots):
            rows = upload(list(asking), torch.int64, self._device)
            step.logprobs = (
                asking,
                score(self.sampler.vocab_shard, logits[rows], token_ids[rows], max(asking.values())),
            )
        return token_ids

    def _keep_tokens(self, step: PendingStep, forward: ForwardState, samples: Tensor) -> None:
        """Brings the slots, the KDA states and the penalties up to the tokens that stand.

        The MLA rows of rejected drafts need nothing, as later tokens overwrite them.
        """
        slots, first_rows = forward.plan.sampled_requests()
        if spec := forward.spec:
            accepted = self._rejection_sampler(spec, samples)
            step.num_kept = accepted.num_kept
            self._rollback.keep(spec.runs, accepted)
            self.sampler.count_kept(spec, samples, accepted.num_kept)
            self._states.store_positions(accepted.slots, accepted.ends)
            self._states.store_tokens(accepted.slots, samples[accepted.last_rows])
            slots, first_rows = slots[len(spec.runs) :], first_rows[len(spec.runs) :]
        if slots:
            self._states.store_tokens(upload(slots, torch.int64, self._device), samples[first_rows[0] :])

    def _score_prompts(self, plan: SchedulerOutput, hidden_states: Tensor) -> list[tuple[int, Scores]]:
        pieces = []
        for prefill, start in zip(plan.prefills, plan.prefill_starts(len(hidden_states)), strict=True):
            for first in range(0, len(prefill.scored_ids), SCORED_ROWS):
                num_top_logprobs = self.sampler.num_top_logprobs(np.array([prefill.slot])).get(0, 0)
                token_ids = upload(prefill.scored_ids[first : first + SCORED_ROWS], torch.int64, hidden_states.device)
                logits = self.model.lm_head.logits(hidden_states.narrow(0, start + first, len(token_ids)))
                scores = score(self.sampler.vocab_shard, logits, token_ids, num_top_logprobs)
                pieces.append((prefill.slot, scores))
        return pieces


def _sampled_hidden_states(plan: SchedulerOutput, hidden_states: Tensor) -> Tensor:
    """Returns the rows of `SchedulerOutput.sampled_rows`."""
    if not plan.prefills:
        return hidden_states[: plan.decodes]
    spans = zip(plan.prefills, plan.prefill_starts(len(hidden_states)), strict=True)
    last_rows = [start + len(prefill.token_ids) - 1 for prefill, start in spans if prefill.samples]
    return hidden_states[upload([*range(plan.decodes), *last_rows], torch.int64, hidden_states.device)]


def _phase_of(plan: SchedulerOutput) -> Phase:
    return "prefill" if plan.prefills else "decode" if plan.runs_model else "transfer"
