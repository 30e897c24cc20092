"""The self-check passes honest kernels, and names each dishonest one.

Most tests choose torch's own kernels in disguise, which is quick. Faults do not spread, so all can be broken at once.
"""

import inspect
from dataclasses import replace
from itertools import count

import pytest
import torch

from kimi_launch.kernels.common.spans import PrefillMetadata
from kimi_launch.kernels.dsa.torch_scores import index_scores
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries
from kimi_launch.kernels.mla.cache_rows import FP8
from kimi_launch.kernels.moe.fused_moe import SortedPairs
from kimi_launch.kernels.moe.topk import Routing
from kimi_launch.kernels.registry.operators import OPERATORS, SPARSE_OPERATORS
from kimi_launch.kernels.registry.support import MLA_PREFILL_ROWS, KernelPolicy
from kimi_launch.kernels.sampling import packed_argmax
from kimi_launch.kernels.suite import Kernels, load_kernels
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.spec.drafter_config import parse_drafter_config
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.startup.self_check import check, probe_steps
from kimi_launch.workers.startup.self_check.arguments import named_tensors, twin_of
from kimi_launch.workers.startup.self_check.check import examine_kernels
from kimi_launch.workers.startup.self_check.comparison import Comparison
from kimi_launch.workers.startup.self_check.tolerances import relative_error
from tests.support.drafters import drafter_config
from tests.support.golden import MINI_K31
from tests.support.workers.engines import CAPABILITY, DEVICE, settings_for
from tests.support.workers.planted_kernels import honestly

TORCH = load_kernels(dict.fromkeys(OPERATORS, "torch"), DEVICE)
EVERY_OPTION = {"dtype": "bfloat16", "max_draft_len": 3, "fp8_weights": True, "fp8_cache": True}
SMALL = {"max_batch_size": 4, "max_num_tokens": 24, "max_seq_len": 64}


def rig_with(kernels, model="mini-k3", **changes):
    defaults = {
        "parallel_config": ParallelConfig(2, 2, dcp_size=2),
        "kernels": KernelPolicy("triton", capability=CAPABILITY),
    }
    settings = settings_for(model, **defaults | EVERY_OPTION | SMALL | changes)
    return ModelContext(
        settings, ParallelState(settings.parallel_config, settings.parallel_config.world_size - 1, DEVICE), kernels
    )


def rig_with_every_operator(kernels):
    drafter = parse_drafter_config(drafter_config(settings_for("mini-k3").model))
    return rig_with(kernels, drafter=drafter, moe_split_projections=True)


def sparse_faults(variants, **changes):
    return faults(rig_with(disguised(**dict.fromkeys(SPARSE_OPERATORS, honestly) | variants), MINI_K31, **changes))


def disguised(**variants):
    """A variant is called with torch's version and its arguments by name."""

    def kernel(operator, variant):
        honest = getattr(TORCH, operator)
        return lambda *args, **kwargs: variant(honest, **inspect.signature(honest).bind(*args, **kwargs).arguments)

    return replace(TORCH, **{operator: kernel(operator, variant) for operator, variant in variants.items()})


def faults(ctx):
    return {finding.operator: finding.fault for finding in examine_kernels(ctx) if finding.fault}


def spoiling(spoil):
    """Spoils the first tensor of the result, or what is written in its place."""

    def variant(honest, **arguments):
        result = honest(**arguments)
        written = [arguments.get(name) for name in ("best", "state", "cache")]
        tensor = next(named_tensors(written if result is None else result))[1]
        spoil(spoiled := tensor.float() if tensor.dtype == FP8 else tensor)
        tensor.copy_(spoiled)
        return result

    return variant


@pytest.mark.slow
def test_every_triton_kernel_is_called_and_passes():
    triton = load_kernels(dict.fromkeys(OPERATORS, "triton"), DEVICE)
    sparse = replace(TORCH, **{operator: getattr(triton, operator) for operator in SPARSE_OPERATORS})
    findings = [*examine_kernels(rig_with_every_operator(triton)), *examine_kernels(rig_with(sparse, MINI_K31))]
    assert {finding.operator for finding in findings if finding.calls} == set(inspect.signature(Kernels).parameters)
    assert [finding for finding in findings if finding.any_fault] == []


def test_torch_backends_cost_nothing(monkeypatch):
    monkeypatch.setattr(check, "ProbeSteps", None)
    assert examine_kernels(rig_with(TORCH)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("mini-k3", ParallelConfig(4, 4, dp_size=4)),
        ("mini-k3", ParallelConfig(4, 2, dcp_size=4)),
        ("mini-k3", ParallelConfig(4, 4, dp_size=2, dcp_size=2, pp_size=2)),
        ("mini-linear", ParallelConfig(1, 1)),
    ],
)
def test_a_gpus_steps_run_in_every_layout_with_the_ranks_own_heads(monkeypatch, model, layout):
    monkeypatch.setattr(probe_steps, "_INTERPRETED", probe_steps._ON_GPU._replace(context=4100))
    monkeypatch.setattr(probe_steps.ProbeSteps, "_interpreted_steps", probe_steps.ProbeSteps._compiled_steps)
    config, seen = settings_for(model).model, set()
    drafter = parse_drafter_config(drafter_config(config))

    def watched(honest, **arguments):
        seen.add(arguments["query"].shape[1])
        return honest(**arguments)

    kernels = disguised(**dict.fromkeys(OPERATORS, honestly) | {"mla_decode": watched})
    sizes = {"cuda_graph_batch_sizes": (1, 3), "max_num_tokens": 8, "moe_max_num_tokens": 16}
    assert faults(rig_with(kernels, model, parallel_config=layout, drafter=drafter, dtype="float32", **sizes)) == {}
    assert seen == {
        layout.decode_heads(config.mla.num_attention_heads),
        3 * layout.decode_heads(drafter.mla.num_attention_heads),
    }


@pytest.mark.slow
@pytest.mark.parametrize("layout", [ParallelConfig(4, 4, dp_size=4), ParallelConfig(4, 2, dcp_size=2)])
def test_a_gpus_steps_make_the_indexer_choose(monkeypatch, layout):
    monkeypatch.setattr(probe_steps.ProbeSteps, "_interpreted_steps", probe_steps.ProbeSteps._compiled_steps)
    unscored = changing("queries", lambda queries: queries._replace(weights=queries.weights * 0))
    variants = dict.fromkeys(("indexer_prefill", "indexer_decode"), unscored)
    sizes = {"cuda_graph_batch_sizes": (1, 3), "max_num_tokens": 8}
    assert set(sparse_faults(variants, parallel_config=layout, **sizes)) == set(variants)


def test_a_gpus_last_step_gives_the_rank_every_choice_so_that_the_experts_overflow(monkeypatch):
    monkeypatch.setattr(probe_steps.ProbeSteps, "_interpreted_steps", lambda self: self._compiled_steps()[-1:])
    own_shares = []

    def watched(honest, **arguments):
        own_shares.append((len(arguments["x"]), (arguments["expert_ids"] >= arguments["first"]).float().mean().item()))
        return honest(**arguments)

    assert faults(rig_with(disguised(experts=watched))) == {}
    assert own_shares[0][1] < 0.9
    assert own_shares[-1] == (SMALL["max_num_tokens"], 1.0)


def _scale(tensor):
    tensor.copy_(tensor * 1.25 if tensor.is_floating_point() else tensor + 1)


def _move_rows(tensor):
    tensor.copy_(tensor.roll(1, 0))


def _lose_one_value(tensor):
    tensor[(-1,) * tensor.dim()] = torch.nan if tensor.is_floating_point() else -1


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [_scale, _move_rows, _lose_one_value])
def test_each_spoiled_operator_is_named(spoil):
    dense = faults(rig_with_every_operator(disguised(**dict.fromkeys(OPERATORS, spoiling(spoil)))))
    assert {*dense, *sparse_faults(dict.fromkeys(SPARSE_OPERATORS, spoiling(spoil)))} == set(OPERATORS)


def on_a_copy_of(name):
    return lambda honest, **arguments: honest(**arguments | {name: arguments[name].clone()})


def changing(name, change):
    def variant(honest, **arguments):
        return honest(**arguments | ({name: change(arguments[name])} if arguments.get(name) is not None else {}))

    return variant


def _repeat_own_heads(query):
    return query[:, : query.shape[1] // 2].repeat(1, 2, 1)


def _first_token_only(orders):
    return orders.index_fill(0, torch.tensor([0], device=orders.device), 1)


SUBTLE_FAULTS = [
    {
        "kda_decode": on_a_copy_of("state"),
        "short_conv": on_a_copy_of("window"),
        "residual_mix": on_a_copy_of("running"),
        "mla_store": on_a_copy_of("pages"),
        "kda_prefill": changing("spans", lambda spans: replace(spans, snapshots=())),
        "kda_verify": changing("records", twin_of),
        "kda_replay": changing("orders", _first_token_only),
        "mla_prefill": changing("row_scale", lambda _: None),
        "mla_decode": changing("query", _repeat_own_heads),
        "route": changing("bias", torch.zeros_like),
        "draw": changing("limits", lambda _: None),
    },
    {
        "kda_prefill": changing(
            "spans", lambda spans: replace(spans, prefix_lens=(1,) * len(spans.prefix_lens))
        ),  # a stale state
        "mla_prefill": changing("page_table", lambda table: table.sort().values),
        "mla_decode": changing("scale", lambda scale: scale * 1.25),
        "route": changing("rule", lambda rule: rule._replace(renormalize=not rule.renormalize)),
        "draw": changing("noise", lambda noise: noise._replace(keys=noise.keys + 1)),
        "experts": changing("first", lambda first: first - 1),
    },
]


@pytest.mark.slow
@pytest.mark.parametrize("variants", SUBTLE_FAULTS)
def test_subtle_faults_are_named_and_blame_no_other_kernel(variants):
    assert set(faults(rig_with(disguised(**dict.fromkeys(OPERATORS, honestly) | variants)))) == set(variants)


def test_subtle_faults_of_sparse_attention_are_named():
    variants = {
        "indexer_store": changing("norm", lambda norm: norm._replace(weight=norm.weight * 2)),
        "indexer_prefill": changing("keys", lambda keys: keys._replace(scales=None)),
        "indexer_decode": changing("entries", lambda entries: entries + 1),
        "indexer_merge": changing("packed", lambda packed: packed[:1].repeat(2, 1, 1) + 1),
        "sparse_mla": changing("selection", lambda chosen: chosen._replace(counts=(chosen.counts - 1).clamp(min=0))),
    }
    assert set(sparse_faults(variants)) == set(variants)


@pytest.mark.parametrize(
    ("scores", "chosen", "count", "passes"),
    [
        ([3, 1, 1 - 1e-6, 0, 2], [0, 2, 4], 3, True),
        ([3, 1, 1 - 1e-2, 0, 2], [0, 2, 4], 3, False),
        ([3, 1, 1 - 1e-6, 0, 2], [0, 1, 2], 3, False),
        ([3, 0, 0, 0, 2], [0, 2, 4], 3, False),
        ([3, 1, 0, 0, 2], [1, 0, 4], 3, False),
        ([3, 1, 0, 0, 2], [0, 0, 4], 3, False),
        ([3, 1, 0, 0, 2], [0, 4, 5], 3, False),
        ([3, 1, 0, 0, 2], [0, 1, 4], 2, False),
    ],
    ids=["near tie", "no tie", "best left out", "higher of a tie", "order", "twice", "past the end", "count"],
)
@pytest.mark.parametrize("operator", ["indexer_prefill", "indexer_decode"])
def test_only_a_near_tie_excuses_another_choice_of_positions(operator, scores, chosen, count, passes):
    """Positions 0 to 2 lie in page 1, and the others in page 0."""
    keys = IndexKeys(torch.tensor([*scores, 9.0], device=DEVICE).view(2, 3, 1).flip(0))
    one, table = torch.ones(1, 1, 1, device=DEVICE), torch.tensor([[1, 0]], dtype=torch.int32, device=DEVICE)
    queries, positions, honest = IndexQueries(one, one[0]), table.new_tensor(chosen), getattr(TORCH, operator)
    lengths = PrefillMetadata((1,), (4,), DEVICE) if operator == "indexer_prefill" else table.new_tensor([5])

    def kernel(*args):
        selection = result = honest(*args)
        if operator == "indexer_decode":
            selection, packed = result
            packed[0] = packed_argmax(index_scores(queries, keys, table).flatten()[positions], positions.long())
        selection.rows[0], selection.counts[0] = (positions + 3) % 6, count
        return result

    arguments = inspect.signature(honest).bind(queries, keys, table, lengths, 3)
    outcome = Comparison(operator, honest, arguments, torch.bfloat16, DEVICE).try_kernel(kernel, "triton")
    assert outcome.worst
    assert (outcome.fault is None) == passes


def _route_and_sort(honest, **arguments):
    ids, weights, _ = honest(**arguments)
    ids, weights, held = ids.flip(1), weights.flip(1), arguments["held"]
    local = (ids.flatten() - held.start).long()
    local = local.where((local >= 0) & (local < len(held)), len(held))
    pairs = local.argsort()
    bounds = torch.bincount(local + 1, minlength=len(held) + 2).cumsum(0)[:-1]
    order = SortedPairs(bounds.int(), (pairs // ids.shape[1]).int(), pairs.argsort().int())
    arguments["logits"].fill_(torch.nan)
    return Routing(ids, weights, order)


def test_what_contracts_leave_open_raises_no_alarm():
    def verify(honest, **arguments):
        for records in arguments["records"]:
            records.fill_(torch.nan)
        return honest(**arguments)

    def draw(honest, **arguments):
        return honest(**arguments) + (2 << 32)  # two steps of FP32

    def decode(honest, **arguments):
        result = honest(**arguments)
        arguments["state"][RESERVED].normal_()  # as padding rows may leave it
        return result

    assert faults(rig_with(disguised(kda_verify=verify, route=_route_and_sort, draw=draw, kda_decode=decode))) == {}


def test_a_wrong_sorting_is_caught():
    def route(honest, **arguments):
        routing = _route_and_sort(honest, **arguments)
        routing.order.token_of_row[0] += 1
        return routing

    assert "result.order" in faults(rig_with(disguised(route=route)))["route"]


def test_a_kernel_whose_bits_change_from_call_to_call_is_caught():
    """Each of its results is well within the tolerance."""
    calls = count()

    def row_norm(honest, **arguments):
        result = honest(**arguments)
        result.view(torch.int16)[0, 0] ^= next(calls) % 2
        return result

    assert "other bits in result when a call is repeated" in faults(rig_with(disguised(row_norm=row_norm)))["row_norm"]


def wrong_when(condition):
    def variant(honest, **arguments):
        result = honest(**arguments)
        return result * 2 if condition(arguments) else result

    return variant


@pytest.mark.slow
def test_faults_of_only_the_largest_step_and_of_only_a_long_past_are_caught():
    kernels = disguised(
        experts=wrong_when(lambda given: len(given["x"]) == 300),
        mla_prefill=wrong_when(lambda given: max(given["spans"].prefix_lens) >= MLA_PREFILL_ROWS),
    )
    assert set(faults(rig_with(kernels, max_num_tokens=300, max_seq_len=20_000))) == {"experts", "mla_prefill"}


def test_one_wrong_head_of_many_counts_in_full():
    expected = torch.randn(4, 96, 512, generator=torch.Generator().manual_seed(0))
    actual = expected.clone()
    actual[2, 95] = expected[2, 94]
    assert relative_error(actual, expected) > 1
    assert relative_error(expected.bfloat16().float(), expected) < 0.005


def test_copied_arguments_keep_their_strides_and_aliases():
    whole = torch.arange(24.0).view(4, 6)
    columns, alias = twin_of((whole[:, 2:5], whole))
    columns.zero_()
    assert (columns.stride(), alias[1, 2], whole[1, 2]) == ((6, 1), 0, 8)
