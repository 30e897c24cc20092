"""The steps that take a specimen through every kernel variant that a rank will run."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS
from kimi_launch.kernels.registry.tuning_file import SIZE_CLASSES
from kimi_launch.workers.messages import Sampling
from kimi_launch.workers.model.context import Rig
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.startup.dummy_rank import LoneGroup, Specimen, few_layers, lone_mesh, own_token_ids
from kimi_launch.workers.startup.warm_up import graph_plans, prefill_plan, warm_up_plans
from kimi_launch.workers.step import Admission, PageGrant, Prefill, StepPlan, Verify


class TrialStep(NamedTuple):
    """One step of the trial, with the operators that are compared in it. The others run in torch."""

    plan: StepPlan
    operators: Collection[str] = OPERATORS


class _Scale(NamedTuple):
    prompt: int  # tokens; on a GPU, several chunks of the prefill kernels
    context: int  # tokens before the lone decode; on a GPU, enough for the most splits
    decodes: int  # in the mixed step


_ON_GPU = _Scale(prompt=301, context=40_000, decodes=13)
_INTERPRETED = _Scale(prompt=19, context=300, decodes=2)

_CHUNK = 5  # tokens that continue a past
_TILED_BY_STEP_SIZE = ("experts", "fp8_linear")


class _UnlikePeers(LoneGroup):
    """Stands in for peers whose data differs from this rank's, and whose steps may be smaller."""

    def all_gather(self, x: Tensor) -> Tensor:
        """Under DCP the gathered heads must differ, or a kernel could mix them up unseen."""
        if not x.is_floating_point():
            return super().all_gather(x)
        return torch.stack([x.roll(peer - self.rank, -1) for peer in range(self.size)])

    def all_to_all(self, x: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        return x[torch.arange(sum(received), device=x.device) % len(x)]


class Trial:
    """A specimen of one rank, and its steps. Each step has slots and pages of its own, which hold noise."""

    def __init__(self, rig: Rig) -> None:
        settings, mesh = few_layers(rig.settings), rig.mesh
        self._rig = Rig(settings, lone_mesh(mesh.layout, mesh.rank, mesh.device, _UnlikePeers), rig.kernels)
        self._seeds = count(1)
        self._run_length = 1 + settings.draft_tokens
        interpreted = mesh.device.type == "cpu"
        self._scale = _INTERPRETED if interpreted else _ON_GPU
        slots = max(settings.max_batch_size, self._scale.decodes + 2)
        self._checkpoint_slot = slots + 1

        self.steps = [TrialStep(plan) for plan in (self._prefills(), self._lone_decode(), self._mixed_decodes())]
        self.steps += self._interpreted_steps() if interpreted else self._compiled_steps()

        pages = [self._pages_by_slot(step.plan).values() for step in self.steps]
        roomy = replace(
            settings,
            # A snapshot in each layer, so that so few layers mix several.
            model=replace(settings.model, residual_block=settings.model.residual_block and 1),
            max_batch_size=slots,
            max_num_tokens=max(max(step.plan.tokens, *step.plan.rank_tokens, 1) for step in self.steps),
            max_seq_len=max(map(max, pages)) * settings.page_size,
        )
        sizes = PoolSizes(max(map(sum, pages)), checkpoints=1)
        self._specimen = Specimen.build(replace(self._rig, settings=roomy), sizes)

    def run(self, plan: StepPlan) -> None:
        layout = self._rig.mesh.layout
        if layout.replicas > 1 and not plan.rank_tokens:
            plan.rank_tokens = (plan.tokens,) * layout.ranks
        self._specimen.runner.run(replace(plan, grants=list(self._grants(plan))))

    def _prefills(self) -> StepPlan:
        """A first chunk, and a later one that crosses a page's end; with top-p and top-k."""
        past = 2 * self._rig.settings.page_size - 2
        return StepPlan(
            admissions=[
                Admission(1, Sampling(temperature=0.8, top_p=0.5, seed=1), [], []),
                Admission(2, Sampling(temperature=1.5, top_k=3, seed=2), [], []),
            ],
            prefills=[
                Prefill(1, 0, self._token_ids(self._scale.prompt), True, []),
                Prefill(2, past, self._token_ids(_CHUNK), True, [], ((2, self._checkpoint_slot),)),
            ],
        )

    def _lone_decode(self) -> StepPlan:
        return StepPlan(
            admissions=[Admission(1, Sampling(), [], [])],
            decode_slots=[1],
            decode_positions=[self._scale.context],
            decode_token_ids=self._token_ids(1),
            any_prefills=True,  # which keeps it out of a graph's bucket
        )

    def _mixed_decodes(self) -> StepPlan:
        """Decodes with noise and no limits; if drafting, a run that is accepted and one that is not."""
        slots = list(range(3, 3 + self._scale.decodes))
        plan = StepPlan(
            admissions=[Admission(slot, Sampling(temperature=1.0, seed=slot), [], []) for slot in slots],
            decode_slots=slots,
            decode_positions=[self._past_of(slot) for slot in slots],
            decode_token_ids=self._token_ids(len(slots)),
            any_prefills=True,
        )
        if self._run_length > 1:
            newest, favoured = self._token_ids(2)
            plan.admissions += [
                Admission(1, Sampling(logit_bias={favoured: 100.0}), [], []),
                Admission(2, Sampling(), [], []),
            ]
            plan.verifies = [
                Verify(1, self._past_of(1), [newest] + [favoured] * (self._run_length - 1)),
                Verify(2, self._past_of(2), self._token_ids(2)),
            ]
            plan.proposing = [1, 2]
        return plan

    def _compiled_steps(self) -> list[TrialStep]:
        """Every step of the warm-up, and one that fills each graph's bucket."""
        plans = [*warm_up_plans(self._rig.settings), *graph_plans(self._rig.settings)]
        return [TrialStep(self._with_real_sequences(plan)) for plan in plans]

    def _interpreted_steps(self) -> list[TrialStep]:
        """The interpreter compiles nothing and is slow, so large steps compare only what they alone can show."""
        settings = self._rig.settings
        sizes = [size for size in SIZE_CLASSES if self._scale.prompt < size < settings.max_num_tokens]
        steps = [
            TrialStep(self._with_real_sequences(prefill_plan(settings, tokens)), _TILED_BY_STEP_SIZE)
            for tokens in (*sizes, settings.max_num_tokens)
        ]
        long_past = prefill_plan(settings, min(_CHUNK, settings.max_num_tokens), past=MLA_PREFILL_ROWS)
        return [*steps, TrialStep(self._with_real_sequences(long_past), ("mla_prefill",))]

    def _with_real_sequences(self, plan: StepPlan) -> StepPlan:
        """Returns a step of the same shape as one of the warm-up's, whose sequences all share the reserved slot."""
        slots = count(1)
        verifies = [
            Verify(slot, self._past_of(slot), self._token_ids(len(run.token_ids)))
            for run, slot in zip(plan.verifies, slots, strict=False)
        ]
        decode_slots = [next(slots) for _ in plan.decode_slots]
        prefills = [
            Prefill(slot, prefill.past, self._token_ids(len(prefill.token_ids)), True, [])
            for prefill, slot in zip(plan.prefills, slots, strict=False)
        ]
        if prefills and plan.prefills[0].checkpoints:
            prefills[0] = prefills[0]._replace(checkpoints=((len(prefills[0].token_ids), self._checkpoint_slot),))
        used, rank = range(1, next(slots)), self._rig.mesh.rank
        sampling = plan.admissions[0].sampling if plan.admissions else Sampling()
        return replace(
            plan,
            admissions=[Admission(slot, replace(sampling, seed=slot), [], []) for slot in used],
            verifies=verifies,
            decode_slots=decode_slots,
            decode_positions=[self._past_of(slot) for slot in decode_slots],
            decode_token_ids=self._token_ids(len(decode_slots)),
            prefills=prefills,
            proposing=list(used) if plan.proposing else [],
            # Under DEP this rank takes the first one's part, which is the largest.
            rank_tokens=plan.rank_tokens[-rank:] + plan.rank_tokens[:-rank],
        )

    def _past_of(self, slot: int) -> int:
        return self._rig.settings.page_size + 17 * (slot % 16)

    def _token_ids(self, length: int) -> list[int]:
        return own_token_ids(self._rig, length, next(self._seeds))

    def _pages_by_slot(self, plan: StepPlan) -> dict[int, int]:
        spans: list[Prefill | Verify] = [*plan.prefills, *plan.verifies]
        ends = {span.slot: span.past + len(span.token_ids) for span in spans}
        ends |= {slot: position + 1 for slot, position in zip(plan.decode_slots, plan.decode_positions, strict=True)}
        # The drafter looks past a step's last token.
        return {slot: self._rig.settings.pages_for(end + self._run_length) for slot, end in ends.items()}

    def _grants(self, plan: StepPlan) -> Iterator[PageGrant]:
        """Pages descend, so that a table has to be followed. Under DCP a batch's second decode lies at a peer."""
        first, context = 1, self._rig.mesh.context
        for slot, length in self._pages_by_slot(plan).items():
            pages = self._specimen.own_pages(first, length)[::-1]
            if slot in plan.decode_slots[1:2]:
                pages = [page - context.rank + (context.rank + 1) % context.size for page in pages]
            yield PageGrant(slot, 0, pages)
            first += length
