"""This module prices a few typical steps of an instance, between which an estimate interpolates."""

from dataclasses import dataclass, replace

import numpy as np

from kimi_launch.orchestrator.config.topology import gpu_name, ranks_per_node
from kimi_launch.orchestrator.planner.demand import Demand
from kimi_launch.orchestrator.planner.goal import Goal
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.simulator.cost.model import CostModel
from kimi_launch.orchestrator.simulator.cost.profile import shipped_profile
from kimi_launch.orchestrator.simulator.drafts import SimulatedText, default_acceptance
from kimi_launch.workers.scheduler.prefill_policy import LONG_CONTEXT, MIN_PIPELINED_CHUNK
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.step import Prefill, SchedulerOutput, Verify

_STREAMS = (1, 4, 16, 64)


@dataclass(frozen=True, kw_only=True)
class Timings:
    """These are an instance's times at a workload's mean context."""

    stages: int
    tokens_a_step: float  # of one stream
    streams: list[int]  # of a replica
    round_s: list[float]  # in which each of so many streams gets a step
    chunk_tokens: float
    chunk_s: float  # through all stages

    def seconds_a_round(self, streams: float) -> float:
        return float(np.interp(streams, self.streams, self.round_s))

    def prefill_s(self, tokens: float) -> float:
        """Returns the time to prefill one prompt, whose chunks follow each other through the stages."""
        chunks = tokens / self.chunk_tokens
        return self.chunk_s * (min(chunks, 1) + max(chunks - 1, 0) / self.stages)

    def prefill_work_s(self, tokens: float) -> float:
        """Returns for how long a prompt keeps each stage busy."""
        return self.chunk_s * tokens / self.chunk_tokens / self.stages


def timings_of(inputs: PreflightInput, goal: Goal, demand: Demand) -> Timings:
    settings, layout = inputs.settings, inputs.settings.parallel_config
    profile = goal.profile or shipped_profile(gpu_name(inputs.recipe))
    longest = max(reversed(settings.for_each_stage()), key=lambda each: len(each.stage.layers))  # It stands for all.
    costs = CostModel(longest, profile, ranks_per_node(inputs.recipe))
    acceptance = default_acceptance(settings) if goal.acceptance is None else goal.acceptance
    drafts = SimulatedText(settings, acceptance, 0).num_confident
    context = round(demand.prompt_tokens)

    def seconds(plan: SchedulerOutput) -> float:
        if layout.dp_size > 1:
            tokens, verifies = (plan.tokens,) * layout.dp_size, len(plan.verifies) * layout.dp_size
            plan = replace(
                plan, num_tokens_across_dp=tokens, any_prefills=bool(plan.prefills), num_verifies_across_dp=verifies
            )
        step = costs.step([plan] * layout.dp_size)
        drafter_s = costs.draft([context] * len(plan.verifies)).device_s
        host_s = costs.host_s(plan) + layout.pp_size * (step.prepare_s + costs.message_s) if layout.pp_size > 1 else 0
        return layout.pp_size * (max(step.device_s, step.launch_s) + drafter_s) + host_s

    def decodes(count: int) -> SchedulerOutput:
        if drafts:
            return SchedulerOutput(verifies=[Verify(RESERVED, context, [0] * (1 + drafts))] * count)
        return SchedulerOutput(
            decode_slots=[RESERVED] * count, decode_positions=[context] * count, decode_token_ids=[0] * count
        )

    most = -(-settings.max_batch_size // layout.pp_size)
    counts = [*(count for count in _STREAMS if count < most), most]
    mixed = settings.max_mixed_prefill_tokens * max(context / LONG_CONTEXT, 1)
    largest = min(mixed if layout.pp_size == 1 else MIN_PIPELINED_CHUNK, settings.max_num_tokens)
    chunk = max(round(min(demand.new_tokens, largest)), 1)
    return Timings(
        stages=layout.pp_size,
        tokens_a_step=sum(acceptance**kept for kept in range(1 + drafts)),
        streams=[count * layout.pp_size for count in counts],
        round_s=[seconds(decodes(count)) for count in counts],
        chunk_tokens=chunk,
        chunk_s=seconds(SchedulerOutput(prefills=[Prefill(RESERVED, max(context - chunk, 0), [0] * chunk, True, [])])),
    )
