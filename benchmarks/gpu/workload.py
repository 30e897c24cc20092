"""The workload is a rank of Kimi K3 with a layer of each kind, and the steps to measure. A CPU gets a miniature."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

from benchmarks.gpu import ROOT
from benchmarks.gpu.calls import Call, torch_version
from benchmarks.gpu.results import raise_if_gpu_is_lost
from kimi_launch.kernels.registry.operators import SPARSE_OPERATORS
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.kernels.suite import Kernels, load_kernels
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.spec.drafter_config import parse_drafter_config, read_drafter_config
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.miniature import miniature_config, miniature_drafter_config
from kimi_launch.workers.spec.model_config import parse_config, read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.startup.dummy_rank import DummyRank, fake_parallel_state, few_layers
from kimi_launch.workers.startup.warm_up import warm_up
from kimi_launch.workers.step import NewRequestData, PageTableUpdate, Prefill, SchedulerOutput, Verify


class Deployment(NamedTuple):
    enable_attention_dp: bool
    fp8: bool = False  # both the cache and the weights
    fp8_activations: bool = False  # which only Blackwell takes
    sparse: bool = False  # K3.1 in place of K3


class Scale(NamedTuple):
    ranks: int
    batches: tuple[int, ...]
    verified_batches: tuple[int, ...]
    run_length: int
    prompts: tuple[int, ...]
    context: int  # tokens of each decoding sequence, the new ones included


class Step(NamedTuple):
    kind: Literal["decode", "verify", "prefill"]
    size: int  # sequences, or a prompt's tokens

    def __str__(self) -> str:
        return f"{self.kind} {self.size}"


DEPLOYMENTS = {
    "TEP16": Deployment(False),
    "DEP16": Deployment(True),
    "DEP16-FP8": Deployment(True, fp8=True),
    "TEP16-MXFP8": Deployment(False, fp8_activations=True),
    "TEP16-K3.1": Deployment(False, sparse=True),
    "DEP16-FP8-K3.1": Deployment(True, fp8=True, sparse=True),
}
DRAFTING_OPERATORS = (
    "kda_verify",
    "kda_replay",
    "mla_decode",
    "indexer_decode",
    "sparse_mla",
    "block_attention",
    "markov_draw",
)
FULL = Scale(16, (1, 16, 64, 256), verified_batches=(1, 16, 64), run_length=8, prompts=(1024, 8192), context=8192)
MINIATURE = Scale(2, (2,), verified_batches=(1,), run_length=2, prompts=(9,), context=64)


def rank_settings(name: str, scale: Scale, device: torch.device, *, drafting: bool) -> EngineSettings:
    """Returns those of a deployment's rank, with all of its layers and no vision tower."""
    deployment = DEPLOYMENTS[name]
    models, family = ROOT / "recipes" / "models", "kimi-k3.1" if deployment.sparse else "kimi-k3"
    model, on_gpu = read_config(models / f"{family}-shapes"), device.type == "cuda"
    drafter = read_drafter_config(models / f"{family}-dspark-shapes")
    layout = ParallelConfig(scale.ranks, scale.ranks, dp_size=scale.ranks if deployment.enable_attention_dp else 1)
    if not on_gpu:
        model = replace(
            model,
            kda=replace(model.kda, num_heads=scale.ranks),
            mla=replace(model.mla, num_attention_heads=scale.ranks),
        )
        drafter = replace(drafter, mla=replace(drafter.mla, num_attention_heads=scale.ranks))
        drafter = parse_drafter_config(miniature_drafter_config(drafter, model))
        model = parse_config(miniature_config(model, layout))
    return EngineSettings(
        model=replace(model, vision=None),
        checkpoint=None,
        parallel_config=layout,
        dtype="bfloat16" if on_gpu else "float32",
        # A rehearsal interprets each distinct call once, and spares itself the whole steps.
        kernels=KernelPolicy("triton", capability=torch.cuda.get_device_capability(device))
        if on_gpu
        else KernelPolicy("torch"),
        fp8_cache=deployment.fp8,
        fp8_weights=deployment.fp8,
        fp8_activations=deployment.fp8_activations,
        moe_split_projections=True,  # as within one NVLink domain
        max_batch_size=max(scale.batches),
        max_num_tokens=max(scale.prompts),
        max_seq_len=scale.context,
        max_draft_len=scale.run_length - 1 if drafting else 0,
        drafter=drafter if drafting else None,
        cuda_graph_batch_sizes=() if drafting else scale.batches,
    )


class Workload:
    """With `drafting` it also takes steps that verify, and draft with DSpark; without, it has graphs."""

    def __init__(
        self,
        deployment: str,
        device: torch.device,
        *,
        drafting: bool,
        scale: Scale | None = None,
        layers: int | None = None,
    ) -> None:
        """The rank has the model's first `layers`, or else one of each kind."""
        self.deployment = deployment
        self.scale = scale or (FULL if device.type == "cuda" else MINIATURE)
        whole = rank_settings(deployment, self.scale, device, drafting=drafting)
        self.settings = settings = (
            replace(whole, model=whole.model.first_layers(layers)) if layers else few_layers(whole)
        )
        self._pages_each = settings.pages_for(self.scale.context)
        self._recorded = False
        self._heard: list[Call] | None = None
        ctx = ModelContext(
            settings,
            fake_parallel_state(settings.parallel_config, 0, device),
            load_kernels(settings.kernels.backends(), device),
        )
        self.dummy_rank = DummyRank.build(ctx, PoolSizes(settings.max_batch_size * self._pages_each), self._listen)

    def record_graphs(self) -> None:
        if not self._recorded:
            print("warming up, and recording graphs", flush=True)
            warm_up(self.dummy_rank.runner)
            self._recorded = True

    def close(self) -> None:
        self.dummy_rank.runner.close()
        del self.dummy_rank

    def steps(self) -> Iterator[Step]:
        yield from (Step("decode", batch) for batch in self.scale.batches)
        yield from (Step("prefill", tokens) for tokens in self.scale.prompts)
        if self.settings.max_draft_len:
            yield from (Step("verify", batch) for batch in self.scale.verified_batches)

    def plan(self, step: Step, *, eager: bool = True) -> SchedulerOutput:
        """Plans a step for slots that `first_plan` has admitted."""
        scale, ids, slots = self.scale, self.dummy_rank.token_ids, range(1, step.size + 1)
        plan = SchedulerOutput(eager=eager)
        if step.kind == "prefill":
            plan.prefills = [Prefill(1, 0, ids(step.size), True, [])]
        elif step.kind == "verify":
            prefix_len = scale.context - 2 * scale.run_length  # which leaves room for the next drafts
            plan.verifies = [Verify(slot, prefix_len, ids(scale.run_length, slot)) for slot in slots]
            plan.proposing = list(slots)
        else:
            plan.decode_slots, plan.decode_token_ids = list(slots), ids(step.size)
            plan.decode_positions = [scale.context - 1] * step.size
        if self.settings.parallel_config.dp_size > 1:
            plan.num_tokens_across_dp = (plan.tokens,) * scale.ranks
        return plan

    def first_plan(self, step: Step) -> SchedulerOutput:
        """Returns the step's eager plan, which also admits its sequences, each with scattered pages."""
        plan, slots = self.plan(step), range(1, 2 if step.kind == "prefill" else step.size + 1)
        plan.new_requests = [NewRequestData(slot, SamplingParams(temperature=1.0, seed=slot), [], []) for slot in slots]
        pages = 1 + torch.randperm(self.dummy_rank.kv_tensors.sizes.pages, generator=torch.Generator().manual_seed(0))
        plan.page_table_updates = [
            PageTableUpdate(slot, 0, pages.view(-1, self._pages_each)[slot - 1].tolist()) for slot in slots
        ]
        return plan

    def calls(self, step: Step) -> list[Call]:
        """Runs the step's first plan, and returns the calls of its operators."""
        self._heard = calls = []
        try:
            self.dummy_rank.runner.execute_model(self.first_plan(step))
        finally:
            self._heard = None
        return calls

    def distinct_calls(self, step: Step) -> list[Call]:
        """A verifying step gives only the operators that differ from a decode's, and MXFP8 and K3.1 only their own."""
        distinct = {(call.operator, call.shapes): call for call in self.calls(step)}
        calls = [self._evenly_routed(call) if call.operator == "experts" else call for call in distinct.values()]
        if self.settings.fp8_activations:
            calls = [call for call in calls if call.operator == "experts"]
        if self.settings.model.dsa:
            calls = [call for call in calls if call.operator in SPARSE_OPERATORS]
        return [call for call in calls if step.kind != "verify" or call.operator in DRAFTING_OPERATORS]

    def _evenly_routed(self, call: Call) -> Call:
        """Where tokens are dispatched, the absent peers would all send this rank's own, which meet too few experts."""
        ids = call.arguments["expert_ids"]
        if self.settings.parallel_config.dp_size == 1 and not self.settings.is_sequence_parallel(len(ids)):
            return call
        generator = torch.Generator(ids.device).manual_seed(0)
        scores = torch.rand(len(ids), self.settings.model.moe.num_experts, generator=generator, device=ids.device)
        routing = {"expert_ids": scores.topk(ids.shape[1]).indices.int(), "order": None}
        return Call(call.operator, call.arguments | routing)

    def _listen(self, kernels: Kernels) -> Kernels:
        names = (field.name for field in fields(kernels))
        return Kernels(**{name: partial(self._call, name, getattr(kernels, name)) for name in names})

    def _call(self, operator: str, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._heard is None:
            return kernel(*args, **kwargs)
        bound = inspect.signature(kernel).bind(*args, **kwargs)
        bound.apply_defaults()
        self._heard.append(Call(operator, dict(bound.arguments)))
        try:
            return kernel(*args, **kwargs)
        except Exception:  # it will raise again when it is measured, and must not hide the rest of the step
            raise_if_gpu_is_lost()
            return torch_version(operator, self.dummy_rank.ctx.parallel_state.device)(*args, **kwargs)
