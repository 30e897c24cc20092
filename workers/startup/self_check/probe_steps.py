"""The probe steps take a dummy rank through every kernel variant that the real one will run."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.registry.mla_prefill_plan import MAX_LATENT_TOKENS
from kimi_launch.kernels.registry.operators import ALL_PACKAGES
from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS, TORCH_PREFILL_ROWS
from kimi_launch.kernels.registry.tuning_file import SIZE_CLASSES, size_class
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.spec.graph_sizes import prefill_graph_rows
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.startup.dummy_rank import DummyRank, FakeGroup, fake_parallel_state, few_layers, own_token_ids
from kimi_launch.workers.startup.warm_up import graph_plans, mixed_plan, prefill_plan, warm_up_plans
from kimi_launch.workers.step import NewRequestData, PageTableUpdate, Prefill, SchedulerOutput, Verify


class ProbeStep(NamedTuple):
    """A probe step is a plan, with the operators that are compared in it. The others run in torch."""

    plan: SchedulerOutput
    operators: Collection[str] = tuple(ALL_PACKAGES)
    own_experts_only: bool = False  # every token chooses among this rank's experts


class _Scale(NamedTuple):
    prompt: int  # tokens; on a GPU, several chunks of the prefill kernels
    context: int  # tokens before the lone decode; on a GPU, enough for the most splits
    decodes: int  # in the mixed step


_ON_GPU = _Scale(prompt=301, context=40_000, decodes=13)
_INTERPRETED = _Scale(prompt=19, context=300, decodes=2)

_DECISIVE_BIAS = 2.0  # a router's scores lie between 0 and 1
_NUMBA_PREFILL = 150  # tokens: several chunks of KDA, and two blocks of queries
_CHUNK = 5  # tokens that continue a prefix


class _UnlikePeers(FakeGroup):
    """This group stands in for peers whose data differs from this rank's."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Under DCP the gathered heads must differ, or a kernel could mix them up unseen."""
        if not x.is_floating_point():
            return super().all_gather(x)
        return torch.stack([x.roll(peer - self.rank, -1) for peer in range(self.size)])


class ProbeSteps:
    """This is a dummy rank with the steps that probe it. Each step gets slots and pages, which hold noise."""

    def __init__(self, ctx: ModelContext, *, only_numba: bool = False) -> None:
        settings, parallel_state = few_layers(ctx.settings), ctx.parallel_state
        self._ctx = ModelContext(
            settings,
            fake_parallel_state(settings.parallel_config, parallel_state.rank, parallel_state.device, _UnlikePeers),
            ctx.kernels,
        )
        self._seeds = count(1)
        self._run_length = 1 + settings.max_draft_len
        interpreted = parallel_state.device.type == "cpu"
        self._scale = _INTERPRETED if interpreted else _ON_GPU
        slots = max(settings.max_batch_size, self._scale.decodes + 2)
        self._snapshot_slot = slots + 1

        self.steps = [ProbeStep(plan) for plan in (self._prefills(), self._lone_decode(), self._mixed_decodes())]
        if only_numba:
            self.steps += self._numba_steps()
        else:
            self.steps += self._interpreted_steps() if interpreted else self._compiled_steps()

        pages = [self._pages_by_slot(step.plan).values() for step in self.steps]
        roomy = replace(
            settings,
            # Each layer ends a block of residuals, so that so few layers mix several.
            model=replace(settings.model, attn_res_block_size=settings.model.attn_res_block_size and 1),
            max_batch_size=slots,
            max_num_tokens=max(max(step.plan.tokens, *step.plan.num_tokens_across_dp, 1) for step in self.steps),
            max_seq_len=max(map(max, pages)) * settings.tokens_per_block,
        )
        sizes = PoolSizes(max(map(sum, pages)), snapshots=1)
        self._dummy_rank = DummyRank.build(replace(self._ctx, settings=roomy), sizes)

    def run(self, step: ProbeStep) -> None:
        plan = step.plan
        if step.own_experts_only:
            self._favour_own_experts()
        parallel_config = self._ctx.parallel_state.parallel_config
        if parallel_config.dp_size > 1 and not plan.num_tokens_across_dp:
            plan.num_tokens_across_dp = (plan.tokens,) * parallel_config.dp_size
        self._dummy_rank.runner.execute_model(replace(plan, page_table_updates=list(self._page_tables(plan))))

    def _favour_own_experts(self) -> None:
        """The routers keep this bias, so such a step comes last."""
        parallel_state = self._ctx.parallel_state
        held = parallel_state.parallel_config.experts_of(parallel_state.rank, self._ctx.config.moe.num_experts)
        for name, bias in self._dummy_rank.weights.tensors.items():
            if name.endswith("router_bias"):
                bias[held.start : held.stop] += _DECISIVE_BIAS

    def _prefills(self) -> SchedulerOutput:
        """Returns a first chunk and a later one that crosses a page's end, sampled with top-p and top-k."""
        prefix_len = 2 * self._ctx.settings.tokens_per_block - 2
        return SchedulerOutput(
            new_requests=[
                NewRequestData(1, SamplingParams(temperature=0.8, top_p=0.5, seed=1), [], []),
                NewRequestData(2, SamplingParams(temperature=1.5, top_k=3, seed=2), [], []),
            ],
            prefills=[
                Prefill(1, 0, self._token_ids(self._scale.prompt), True, []),
                Prefill(2, prefix_len, self._token_ids(_CHUNK), True, [], ((2, self._snapshot_slot),)),
            ],
            eager=True,
        )

    def _lone_decode(self) -> SchedulerOutput:
        return SchedulerOutput(
            new_requests=[NewRequestData(1, SamplingParams(), [], [])],
            decode_slots=[1],
            decode_positions=[self._scale.context],
            decode_token_ids=self._token_ids(1),
            eager=True,
        )

    def _mixed_decodes(self) -> SchedulerOutput:
        """Returns sampled decodes and, if the recipe drafts, a run that is accepted and one that is not."""
        slots = list(range(3, 3 + self._scale.decodes))
        plan = SchedulerOutput(
            new_requests=[NewRequestData(slot, SamplingParams(temperature=1.0, seed=slot), [], []) for slot in slots],
            decode_slots=slots,
            decode_positions=[self._prefix_len_of(slot) for slot in slots],
            decode_token_ids=self._token_ids(len(slots)),
            eager=True,
        )
        if self._run_length > 1:
            newest, favoured = self._token_ids(2)
            plan.new_requests += [
                NewRequestData(1, SamplingParams(logit_bias={favoured: 100.0}), [], []),
                NewRequestData(2, SamplingParams(), [], []),
            ]
            plan.verifies = [
                Verify(1, self._prefix_len_of(1), [newest] + [favoured] * (self._run_length - 1)),
                Verify(2, self._prefix_len_of(2), self._token_ids(2)),
            ]
            plan.proposing = [1, 2]
        return plan

    def _compiled_steps(self) -> list[ProbeStep]:
        """Returns every step of the warm-up, and one that fills each graph's bucket."""
        plans = [*warm_up_plans(self._ctx.settings), *graph_plans(self._ctx.settings)]
        steps = [ProbeStep(self._with_real_sequences(plan)) for plan in plans]
        # With even routing a rank gets too few rows to overflow the experts' workspace.
        largest = self._eager_prefill(self._ctx.settings.max_num_tokens)
        return [*steps, ProbeStep(largest, ("experts",), own_experts_only=True)]

    def _interpreted_steps(self) -> list[ProbeStep]:
        """The interpreter compiles nothing and is slow, so large steps compare only what they alone can show."""
        settings = self._ctx.settings
        sizes = [size for size in SIZE_CLASSES if self._scale.prompt < size < size_class(settings.max_num_tokens)]
        # In FP32 `fp8_linear` keeps one small tile at every size, and would take minutes.
        tiled_by_size = ("experts", "fp8_linear") if settings.dtype == "bfloat16" else ("experts",)
        steps = [ProbeStep(self._eager_prefill(tokens), tiled_by_size) for tokens in (*sizes, settings.max_num_tokens)]
        steps += [
            ProbeStep(self._with_real_sequences(mixed_plan(settings, rows)), ("short_conv", "kda_prefill"))
            for rows in prefill_graph_rows(settings)[:1]
        ]
        # After a long prefix, a short span attends in the latent space, and a longer one in several rounds.
        lengths = sorted({min(tokens, settings.max_num_tokens) for tokens in (_CHUNK, MAX_LATENT_TOKENS + 1)})
        return steps + [ProbeStep(self._eager_prefill(each, MLA_PREFILL_ROWS), ("mla_prefill",)) for each in lengths]

    def _numba_steps(self) -> list[ProbeStep]:
        """Many rows take another way through a product, and a long context through the attention."""
        tokens = min(_NUMBA_PREFILL, self._ctx.settings.max_num_tokens)
        return [ProbeStep(self._eager_prefill(tokens, TORCH_PREFILL_ROWS), ("experts", "kda_prefill", "mla_prefill"))]

    def _eager_prefill(self, tokens: int, prefix_len: int = 0) -> SchedulerOutput:
        return self._with_real_sequences(replace(prefill_plan(self._ctx.settings, tokens, prefix_len), eager=True))

    def _with_real_sequences(self, plan: SchedulerOutput) -> SchedulerOutput:
        """Returns a step of the same shape as one of the warm-up's, whose sequences all share the reserved slot."""
        slots = count(1)
        verifies = [
            Verify(slot, self._prefix_len_of(slot), self._token_ids(len(run.token_ids)))
            for run, slot in zip(plan.verifies, slots, strict=False)
        ]
        decode_slots = [next(slots) for _ in plan.decode_slots]
        prefills = [
            Prefill(slot, prefill.prefix_len, self._token_ids(len(prefill.token_ids)), True, [])
            for prefill, slot in zip(plan.prefills, slots, strict=False)
        ]
        if prefills and plan.prefills[0].snapshots:
            prefills[0] = prefills[0]._replace(snapshots=((len(prefills[0].token_ids), self._snapshot_slot),))
        used = range(1, next(slots))
        sampling = plan.new_requests[0].sampling if plan.new_requests else SamplingParams()
        return replace(
            plan,
            new_requests=[NewRequestData(slot, replace(sampling, seed=slot), [], []) for slot in used],
            verifies=verifies,
            decode_slots=decode_slots,
            decode_positions=[self._prefix_len_of(slot) for slot in decode_slots],
            decode_token_ids=self._token_ids(len(decode_slots)),
            prefills=prefills,
            proposing=list(used) if plan.proposing else [],
        )

    def _prefix_len_of(self, slot: int) -> int:
        return self._ctx.settings.tokens_per_block + 17 * (slot % 16)

    def _token_ids(self, length: int) -> list[int]:
        return own_token_ids(self._ctx, length, next(self._seeds))

    def _pages_by_slot(self, plan: SchedulerOutput) -> dict[int, int]:
        spans: list[Prefill | Verify] = [*plan.prefills, *plan.verifies]
        ends = {span.slot: span.prefix_len + len(span.token_ids) for span in spans}
        ends |= {slot: position + 1 for slot, position in zip(plan.decode_slots, plan.decode_positions, strict=True)}
        # The drafter looks past a step's last token.
        return {slot: self._ctx.settings.pages_for(end + self._run_length) for slot, end in ends.items()}

    def _page_tables(self, plan: SchedulerOutput) -> Iterator[PageTableUpdate]:
        """Pages descend, so that a table has to be followed. Under DCP a batch's second decode lies at a peer."""
        first, dcp_group = 1, self._ctx.parallel_state.dcp_group
        for slot, length in self._pages_by_slot(plan).items():
            pages = self._dummy_rank.own_pages(first, length)[::-1]
            if slot in plan.decode_slots[1:2]:
                pages = [page - dcp_group.rank + (dcp_group.rank + 1) % dcp_group.size for page in pages]
            yield PageTableUpdate(slot, 0, pages)
            first += length
