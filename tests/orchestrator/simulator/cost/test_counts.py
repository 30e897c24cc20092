"""The cost model's counts are those of the real step, which runs here on `meta` tensors with the Triton wrappers.

Launches, FLOPs, collectives and the bytes of products and operators are equal. Only the bytes of torch's small kernels
between them are estimated. If a test here fails after a change to the engine, update `simulator/cost/`.
"""

import inspect
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial
from itertools import cycle

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks.gpu.calls import Call
from benchmarks.gpu.costs import call_cost
from kimi_launch.kernels.common.spans import PaddedSpans, PrefillMetadata
from kimi_launch.kernels.dsa.types import Selection
from kimi_launch.kernels.mla.prefill.triton_rounds import plan_rounds
from kimi_launch.kernels.suite import Kernels
from kimi_launch.orchestrator.recipe.reading import shipped_recipes
from kimi_launch.orchestrator.simulator.cost.model import LAUNCHES_AROUND_A_GRAPH
from kimi_launch.orchestrator.simulator.cost.routing import busiest_load
from kimi_launch.orchestrator.simulator.cost.work import Collective
from kimi_launch.workers.batching import num_rows
from kimi_launch.workers.messages import SamplingParams
from kimi_launch.workers.runner.spec_decode.dspark_proposer import Anchor
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.step import CacheOps, NewRequestData, PageTableUpdate, Replay
from tests.support.gpu.host_launches import host_launches
from tests.support.gpu.meta import META, meta_rank
from tests.support.gpu.step_trace import meta_symmetric_memory, traced
from tests.support.step_costs import cost_model
from tests.support.workers.plans import agreed, plan_of

pytestmark = pytest.mark.slow

SLOTS = 8
K31 = "model=moonshotai/Kimi-K3.1-Pro"
KINDS = {
    "allreduce": "all_reduce",
    "allgather_base": "all_gather",
    "allgather": "all_gather",
    "reduce_scatter_base": "reduce_scatter",
    "reduce_scatter": "reduce_scatter",
    "recv": "receive",
    "alltoall_base": "all_to_all",
    "broadcast": "broadcast",
    **dict.fromkeys(
        ["multimem_all_reduce", "one_shot_all_reduce_out", "two_shot_all_reduce_out"], "symmetric_all_reduce"
    ),
}


@pytest.fixture(autouse=True)
def tiles_of_a_gpu(monkeypatch):
    monkeypatch.setattr("kimi_launch.kernels.common.triton_common.WIDENING", 1)  # the interpreter's are wider


def in_triton(settings, layers, pp_rank=0):
    """Keeps the first layers, which are of every kind, and two of the drafter's."""
    model = replace(settings.model.first_layers(layers), vision=None)
    drafter = settings.drafter
    if drafter and layers:
        drafter = replace(drafter, num_hidden_layers=2, target_layer_ids=(1, len(model.layer_types) - 1))
    stages, kernels = settings.parallel_config.pp_size, replace(settings.kernels, backend="triton")
    partition = (layers - stages + 1, *[1] * (stages - 1)) if stages > 1 and layers else settings.pp_partition
    return replace(settings, model=model, drafter=drafter, kernels=kernels, pp_partition=partition, pp_rank=pp_rank)


class TracedRank:
    """Runs steps, and adds each operator's cost by the GPU benchmark's rules to the trace of torch's kernels."""

    def __init__(self, model):
        self.model, self.settings, self.trace = model, model.rank.settings, None

    @contextmanager
    def open(self):
        settings = self.settings
        width, layout = settings.pages_for(settings.max_seq_len), settings.parallel_config
        sizes, rank = PoolSizes(SLOTS * width, 2), settings.pp_rank * layout.tp_size
        with (
            meta_symmetric_memory(layout.attn_tp_size) if self.model.rank.symmetric else nullcontext() as symmetric,
            meta_rank(settings, sizes, rank, symmetric, wrap=self._listen) as (self.runner, _, _),
        ):
            tables = self.runner.page_tables
            tables.update([PageTableUpdate(s, 0, list(range(s * width, (s + 1) * width))) for s in range(1, SLOTS + 1)])
            # A `meta` tensor has no values, so the lengths are taken where the host works them out.
            for name in ("own_lengths", "window"):
                setattr(tables, name, partial(self._note_lengths, getattr(tables, name)))
            requests = [NewRequestData(slot, SamplingParams(temperature=1.0, seed=0), [], []) for slot in range(SLOTS)]
            self.step([plan_of([1], new_requests=requests)] * settings.parallel_config.dp_size)
            yield self

    def step(self, plans):
        from kimi_launch.kernels.common.triton_common import chunk_table  # late, as it imports Triton
        from kimi_launch.kernels.dsa.prefill.triton_impl import _tile_table
        from kimi_launch.kernels.mla.prefill.triton_latent import span_as_run

        plan, runner = agreed(self.settings, plans)[0], self.runner
        span_as_run.cache_clear()
        chunk_table.cache_clear()  # an earlier test may have had the same spans
        plan_rounds.cache_clear()
        self.tokens = sum(each.tokens for each in plans)
        bucket = runner.dispatcher.bucket(plan)
        _tile_table.cache_clear()
        self.prefills = plan.prefills
        if dsa := self.settings.model.dsa:
            padding = 0 if bucket and bucket.prefilling else num_rows(plan, bucket, 0) - plan.tokens
            owners, top_k = self.settings.parallel_config.dcp_size, dsa.index_topk
            chosen = [min(at + 1, top_k) / owners for at in plan.decode_rows()[1]] + [1] * padding
            chosen += [
                min(each.prefix_len + at + 1, top_k) for each in plan.prefills for at in range(len(each.token_ids))
            ]
            self.chosen = cycle(chosen)
        self.runs = (plan.as_runs() if bucket and bucket.verifying else plan).verifies
        if self.settings.stage.is_last:
            self.replayed = [[len(run.token_ids) for run in self.runs]] * 2
        else:
            self.replayed = [
                each for each in ([r.num_tokens for r in plan.replays], [1] * len(plan.decode_slots)) if each
            ]
        with torch.inference_mode(), self._traced() as figures:
            runner.start(plan)
            if runner.proposer:
                runner.proposer.flush_context_kv()
        return figures

    def draft(self, contexts):
        with self._traced() as figures:
            self.runner.proposer.propose([Anchor(slot, length, 1) for slot, length in enumerate(contexts, 1)])
        return figures

    @contextmanager
    def _traced(self):
        figures = Counter()
        with traced() as self.trace:
            yield figures
        trace = self.trace
        figures["launches"] = trace.launches.total()
        figures.update({f"{name} bytes": count for name, count in trace.bytes.items()})
        figures.update({f"{name} FLOPs": count for name, count in trace.flops.items()})
        trace.collectives.pop("send", None)  # It runs beside the next step.
        for name, calls in trace.collectives.items():
            figures.update({f"{KINDS[name]} calls": calls, f"{KINDS[name]} bytes": trace.collective_bytes[name]})

    def _note_lengths(self, function, *args):
        result = function(*args)
        if args[1].ndim == 1:  # and not those of every possible offset
            self.seq_lens = result[1] if isinstance(result, tuple) else result
        return result

    def _listen(self, kernels):
        return Kernels(**{f.name: partial(self._call, f.name, getattr(kernels, f.name)) for f in fields(kernels)})

    def _call(self, operator, kernel, /, *args, **kwargs):
        before = self.trace.bytes.copy(), self.trace.flops.copy()
        result = kernel(*args, **kwargs)
        self.trace.bytes, self.trace.flops = before
        bound = inspect.signature(kernel).bind(*args, **kwargs)
        bound.apply_defaults()
        with _disable_current_modes():
            call = Call(operator, bound.arguments | self._values(operator, bound.arguments))
            written = result[:2] if operator == "route" else result
            if isinstance(bound.arguments.get("spans"), PaddedSpans):
                written = result[: sum(call.arguments["spans"].lengths)]
            cost = call_cost(call, written)
        self.trace.bytes[operator] += cost.bytes
        self.trace.flops[operator] += cost.flops
        return result

    def _values(self, operator, arguments):
        """Returns, on the CPU, the arguments on whose values an operator's cost depends."""
        if operator in ("mla_decode", "indexer_decode"):  # A run's tokens have its first row's pages.
            seq_lens = self.seq_lens[: len(arguments["seq_lens"])]
            first_pages, start = torch.arange(len(seq_lens)), 0
            for run in self.runs if arguments["runs"] else ():
                first_pages[start : start + len(run.token_ids)] = start
                start += len(run.token_ids)
            return {"seq_lens": torch.tensor(seq_lens), "page_table": first_pages[:, None]}
        if operator == "sparse_mla":  # The calls take the decodes and then the prefills' tokens, in turn.
            rows, counts = arguments["selection"]
            return {"selection": Selection(rows, torch.tensor([next(self.chosen) for _ in range(len(counts))]))}
        if isinstance(arguments.get("spans"), PaddedSpans):  # a graph's empty spans and chunks end at once
            sizes = [(len(each.token_ids), each.prefix_len) for each in self.prefills] or [(0, 0)]
            spans = PrefillMetadata(*zip(*sizes, strict=True), META)
            rows = slice(sum(spans.lengths))
            real = {"x": arguments["x"][rows]} if "x" in arguments else {"inputs": arguments["inputs"].rows(rows)}
            return real | {"spans": spans, "slots": arguments["slots"][: len(sizes)]}
        if operator == "kda_verify":  # a graph's empty runs end at once
            return {"runs": replace(arguments["runs"], table=torch.empty(3, len(self.runs)))}
        if operator == "kda_replay":
            return {"orders": torch.tensor([self.replayed.pop(0)] * 3)}
        if operator == "experts":
            return {"expert_ids": self._busiest_routing(*arguments["expert_ids"].shape), "first": 0}
        return {}

    def _busiest_routing(self, tokens, top_k):
        groups = self.settings.parallel_config.ep_size
        load = busiest_load(self.settings.model.moe, groups, tokens, min(tokens, self.tokens + 1))
        ids, pairs = torch.full((tokens, top_k), -1, dtype=torch.int32), torch.arange(load.pairs)
        ids[pairs % load.tokens, pairs // load.tokens] = (pairs % load.experts).int()
        return ids


def figures_of(counts):
    figures = Counter()
    for count in counts:
        if isinstance(count, Collective):
            figures.update({f"{count.kind} calls": count.times, f"{count.kind} bytes": count.times * count.bytes})
        elif not count.operator.endswith("_workspace"):  # the rules count no workspace
            figures["launches"] += count.times * count.launches
            figures[f"{count.operator} bytes"] += count.times * count.bytes
            figures[f"{count.operator} FLOPs"] += count.times * count.flops
    return figures


def differences(counts, real, settings):
    counted, found = figures_of(counts), {}
    all_bytes = sum(value for name, value in real.items() if name.endswith("bytes"))
    for name in {*counted, *real}:
        allowed = 1e-9 * real[name]
        if name == "torch bytes":
            allowed = 0.02 * all_bytes
        elif name.startswith(("mla_decode", "indexer_decode", "sparse_mla")) and settings.parallel_config.dcp_size > 1:
            allowed = 0.05 * real[name]  # an owner has whole pages, and not quite an even share
        if abs(counted[name] - real[name]) > allowed:
            found[name] = f"counted {counted[name]:,.0f}, real {real[name]:,}"
    return found


def steps_of(settings):
    """Yields a name, this rank's plan and its peers' plan."""
    context, chunk = min(settings.max_seq_len // 2, 40000), min(settings.max_num_tokens, settings.max_seq_len // 2)
    run, idle = 1 + settings.max_draft_len, plan_of()
    yield "decode", plan_of([context, context // 2, context // 3], ahead=True), plan_of([9])
    yield "prefill", plan_of(spans=[(chunk, 0)]), plan_of(spans=[(chunk // 3, 0)])
    mixed = plan_of([context], [(run, context)] * (run > 1), [(11, context), (chunk // 8, 0)])
    yield "mixed", mixed, idle
    yield "short and mixed", plan_of([context], [(run, context)] * (run > 1), [(11, context)], ahead=True), idle
    if run > 1:
        yield "verify", plan_of([context], [(run, context), (2, context // 2)], replays=[Replay(2, 4, 4)]), plan_of([9])
    if run > 1 and settings.parallel_config.pp_size == 1:
        ahead = plan_of([context], [(run, context), (2, context // 2)], ahead=True)
        ahead.verifies[0] = ahead.verifies[0]._replace(snapshot_slot=1, slack=run - 1)
        yield "verify ahead", ahead, plan_of([9])
    if settings.parallel_config.dp_size > 1:
        yield "idle", idle, plan_of([9, 9])
        yield "beside a prefill", plan_of([context]), plan_of(spans=[(chunk // 2, 0)])
        yield "beside a short prefill", plan_of([context]), plan_of(spans=[(30, 0)])


def assert_counts_are_real(model, only=None):
    settings, wrong = model.rank.settings, {}
    with TracedRank(model).open() as rank:
        for name, own, peers in steps_of(settings):
            if only in (None, name):
                plans = [own] + [replace(peers) for _ in range(settings.parallel_config.dp_size - 1)]
                real = rank.step(plans)
                assert real["launches"] > 0
                wrong[name] = differences(model.step_counts(plans), real, settings)
        if settings.drafter and settings.stage.is_last:
            contexts = [settings.max_seq_len // 2, settings.max_seq_len // 3, settings.max_seq_len // 5]
            wrong["draft"] = differences(model.draft_counts(contexts), rank.draft(contexts), settings)
    assert not any(wrong.values()), "\n".join(f"{name}: {found}" for name, found in wrong.items() if found)


@pytest.mark.parametrize("recipe", shipped_recipes())
def test_the_counts_of_a_shipped_recipe_are_those_of_its_real_steps(recipe):
    assert_counts_are_real(cost_model(recipe, change=partial(in_triton, layers=4)))


@pytest.mark.parametrize("recipe", ["tep16_dcp16_dspark_b200", "kimi_linear_48b"])
def test_the_counts_hold_at_full_depth(recipe):
    assert_counts_are_real(cost_model(recipe, change=partial(in_triton, layers=None)), only="decode")


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        (
            "tep16_gb200",
            [
                "moe_expert_parallel_size=4",
                "moe_config.max_num_tokens=3000",
                "fp8_weights=true",
                "fp8_activations=true",
            ],
        ),
        ("tep16_gb200", ["decode_context_parallel_size=2", "cuda_graph_config=null", "max_seq_len=40000"]),
        ("kimi_linear_48b", ["enable_attention_dp=true"]),
        ("kimi_linear_48b", ["enable_attention_dp=true", "tensor_parallel_size=4", "attention_dp_size=2"]),
        ("tep16_gb200", [K31, "decode_context_parallel_size=2", "kv_cache_config.dtype=fp8"]),
        ("dep16_gb300", [K31]),
        ("demo_dspark", ["enable_attention_dp=true", "speculative_config.sliding_window=100"]),
    ],
)
def test_the_counts_hold_for_other_layouts(recipe, overrides):
    assert_counts_are_real(cost_model(recipe, *overrides, change=partial(in_triton, layers=4)))


@pytest.mark.parametrize("pp_rank", range(3))
def test_the_counts_hold_in_every_stage(pp_rank):
    layout = "tensor_parallel_size=8", "pipeline_parallel_size=3", "decode_context_parallel_size=8"
    change = partial(in_triton, layers=5, pp_rank=pp_rank)
    assert_counts_are_real(cost_model("tep16_dcp16_dspark_b200", *layout, change=change))


def test_each_mla_layer_adds_the_host_launches_that_a_prefill_graph_is_priced_with():
    """What lies around the graph is only estimated."""
    errors = set()
    for layers in (4, 8):
        plan = plan_of([5000], spans=[(300, 8000 + layers)])  # The kernels remember the tables of equal spans.
        model = cost_model("tep16_gb200", change=partial(in_triton, layers=layers))
        priced = model.step([plan]).launch_s / model.profile["host.launch_s"]
        errors.add(round(priced) - host_launches(model.rank.settings, plan))
    (error,) = errors
    assert abs(error) <= LAUNCHES_AROUND_A_GRAPH


def test_the_counts_of_cache_copies_are_those_of_the_real_ones():
    model = cost_model("tep16_b200", "decode_context_parallel_size=2", change=partial(in_triton, layers=4))
    plans = [plan_of([5000], cache=CacheOps(gathers=list(range(2, 4002)), copies=[(1, 2), (3, 4)]))]
    with TracedRank(model).open() as rank:
        assert differences(model.step_counts(plans), rank.step(plans), model.rank.settings) == {}
