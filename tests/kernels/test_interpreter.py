"""The checked interpreter catches planted faults, lets their cures pass, and has seen every kernel."""

import importlib.util
import linecache
import re

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.common.runs import Records, VerifyMetadata
from kimi_launch.kernels.common.spans import PrefillMetadata, StateSnapshot
from kimi_launch.kernels.dense.sliced_linear import Matrix
from kimi_launch.kernels.draft.markov_draw import MarkovHead
from kimi_launch.kernels.dsa.attention.trtllm_gen_impl import prepare_inputs
from kimi_launch.kernels.dsa.store import KeyNorm
from kimi_launch.kernels.dsa.types import IndexKeys, IndexQueries
from kimi_launch.kernels.mla.decode.flashinfer_guards import clear_empty_sequences, hide_stale_rows
from kimi_launch.kernels.mla.decode.flashinfer_runs import fold_runs, unfold_runs
from kimi_launch.kernels.mla.prefill.trtllm_gen_impl import carry_round
from kimi_launch.kernels.mla.store import InnerNorms
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices
from kimi_launch.kernels.moe.topk import RoutingRule
from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.kernels.sampling import Noise, TopKTopP
from kimi_launch.kernels.suite import load_kernels
from kimi_launch.workers.spec.memory.kv_cache import RESERVED
from tests.kernels.compile_k3 import KERNELS, launched_kernels
from tests.kernels.tensors import DEVICE, ints, kda_inputs, kda_weights, randn, stale, strided
from tests.support.interpreter.accesses import Argument, KernelFault
from tests.support.interpreter.launch import checked_launches
from tests.support.kernel_names import folder_of

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(DEVICE.type == "cuda", reason="a GPU runs the kernels without the interpreter"),
]


@pytest.fixture
def planted(tmp_path):
    """Gives a copy of an operator's Triton function in which one piece of the source is replaced."""

    def plant(operator, old, new):
        source = (KERNELS / folder_of(operator) / "triton_impl.py").read_text()
        assert source.count(old) == 1
        (tmp_path / operator).mkdir()
        (path := tmp_path / operator / "triton_impl.py").write_text(source.replace(old, new))
        spec = importlib.util.spec_from_file_location(operator, path)
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return getattr(module, operator)

    return plant


def caught(*phrases):
    return pytest.raises(KernelFault, match=".*".join(map(re.escape, phrases)))


def quoted_lines(fault):
    """The source at each file and line that the error names."""
    places = re.findall(r"(\S+\.py):(\d+)", str(fault.value))
    return "\n".join(linecache.getline(file, int(line)) for file, line in places)


def decode_arguments(slots):
    return kda_inputs(len(slots), 1, 16, torch.float32), kda_weights(1, 16, -5.0), *kda_pools(), ints(slots)


def kda_pools():
    return randn(3, 3, 48), randn(3, 1, 16, 16)


def conv_arguments():
    return randn(1, 48), randn(48, 4), kda_pools()[0], ints([1]), PrefillMetadata((1,), (5,), DEVICE)


def replay_arguments():
    records = Records(randn(1, 2, 1, 48), randn(1, 2, 1, 3, 1, 16))
    return *(pool[None] for pool in kda_pools()), records, ints([[1], [1], [1]])


def route_arguments():
    return randn(40, 896), torch.zeros(896), RoutingRule(2, True, 1.0), range(200)


@pytest.mark.parametrize(
    ("operator", "arguments", "phrases", "store"),
    [
        ("kda_decode", lambda: decode_arguments([1]), ("_decode_kernel: missing barrier", "`window_ptr`"), "moves)"),
        ("short_conv", conv_arguments, ("_slide_window_kernel: missing barrier", "`window_ptr`"), "last, kept)"),
        ("kda_replay", replay_arguments, ("_replay_kernel: missing barrier", "`window_ptr`"), "moved, in_window)"),
        ("route", route_arguments, ("_route_kernel: missing barrier", "`choices_ptr`"), "tl.store(choices_ptr"),
    ],
)
def test_a_barrier_taken_from_a_real_kernel_is_missed(planted, operator, arguments, phrases, store):
    with caught(*phrases) as fault:
        planted(operator, "tl.debug_barrier()" + "  # one thread" * (operator == "route"), "pass  #")(*arguments())
    assert store in quoted_lines(fault)


@pytest.mark.parametrize("weaker", ['sem="relaxed", scope="gpu"', 'sem="acq_rel", scope="cta"'])
def test_the_routers_hand_over_needs_its_ordering(planted, weaker):
    with caught("route._route_kernel: race between programs"):
        planted("route", 'sem="acq_rel", scope="gpu"', weaker)(*route_arguments())


@pytest.mark.parametrize(
    ("x", "mask", "element"),
    [
        pytest.param(lambda: randn(3, 20), "column < WIDTH", 60, id="past the storage"),
        pytest.param(lambda: randn(2000, 20)[:3], "column < WIDTH", 60, id="past a view"),
        pytest.param(lambda: randn(3, 40)[:, :20], "is_token", 20, id="between rows"),
    ],
)
def test_a_mask_dropped_from_a_real_kernel_reads_out_of_bounds(planted, x, mask, element):
    with caught("row_norm._norm_kernel: out of bounds: the load", f"element {element} of `x_ptr`") as fault:
        planted("row_norm", "column, is_token & (column < WIDTH), 0.0", f"column, {mask}, 0.0")(x(), randn(20), 0.1)
    assert "x = tl.load(row_ptrs" in quoted_lines(fault)
    assert "normed = normed_rows(" in quoted_lines(fault)


def test_an_other_dropped_from_a_real_kernel_is_used(planted):
    with caught("row_norm._norm_kernel: undefined value: the load from `x_ptr`", "`out_ptr`") as fault:
        planted("row_norm", "(column < WIDTH), 0.0)", "(column < WIDTH))")(randn(3, 20), randn(20), 0.1)
    assert "x = tl.load(row_ptrs" in quoted_lines(fault)


def share_in_decode(kernels, slot):
    kernels.kda_decode(*decode_arguments([slot, slot]))


def share_in_prefill(kernels, slot):
    inputs, weights, _, state, slots = decode_arguments([slot, slot])
    kernels.kda_prefill(inputs, weights, state, slots, PrefillMetadata((1, 1), (0, 0), DEVICE))


def share_in_replay(kernels, slot):
    window, state = (torch.stack([pool, pool]) for pool in kda_pools())
    records = Records(randn(2, 3, 1, 48), randn(2, 3, 1, 3, 1, 16))
    kernels.kda_replay(window, state, records, ints([[1, 1], [1, 2], [slot, slot]]))


def share_in_store(kernels, page):
    rows, norms = randn(2, 32), InnerNorms(None, randn(16), 0.1)
    kernels.mla_store(rows, rows, norms, randn(2, 8, 32), torch.full((2,), 8 * page + 7))


def share_a_window(kernels, slot):
    kernels.short_conv(
        randn(2, 48), randn(48, 4), kda_pools()[0], ints([slot, slot]), PrefillMetadata((1, 1), (0, 0), DEVICE)
    )


def share_a_checkpoint(kernels, slot):
    spans = PrefillMetadata((2,), (0,), DEVICE, (StateSnapshot(0, 1, slot), StateSnapshot(0, 2, slot)))
    kernels.short_conv(randn(2, 48), randn(48, 4), kda_pools()[0], ints([2]), spans)


@pytest.mark.parametrize(
    ("share", "kernel"),
    [
        (share_in_decode, "_decode_kernel"),
        (share_in_prefill, "_recurrence_kernel"),
        (share_in_replay, "_replay_kernel"),
        (share_in_store, "_store_kernel"),
        (share_a_window, "_slide_window_kernel"),
        (share_a_checkpoint, "_conv_kernel"),
    ],
)
def test_only_the_reserved_slot_or_page_may_be_shared(share, kernel):
    kernels = load_kernels(dict.fromkeys(OPERATORS, "triton"), DEVICE)
    share(kernels, RESERVED)
    with caught(kernel):
        share(kernels, 1)


def test_a_drafts_tokens_may_each_hide_the_same_stale_rows(monkeypatch):
    def hide():
        hide_stale_rows(stale(2, 8, 16, dtype=torch.bfloat16), ints([[1], [1]]), ints([3, 4]))

    hide()
    monkeypatch.setattr("tests.support.interpreter.launch.is_harmless", lambda *_: False)
    with caught("_hide_stale_rows_kernel: race between programs", "`bits_ptr`"):
        hide()


@triton.jit
def _copy_kernel(source_ptr, target_ptr, SOURCE_STEP: tl.constexpr, TARGET_STEP: tl.constexpr):
    tl.store(target_ptr + tl.program_id(0) * TARGET_STEP, tl.load(source_ptr + tl.program_id(0) * SOURCE_STEP))


def test_programs_may_store_to_one_place_only_the_same_value():
    _copy_kernel[(4,)](ints([7, 7, 7, 7]), out := ints([0]), 1, 0)
    assert out.item() == 7
    with caught("_copy_kernel: race between programs", "element 0 of `target_ptr`"):
        _copy_kernel[(4,)](ints([7, 7, 8, 7]), out, 1, 0)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8])
def test_a_race_is_found_through_two_views_of_one_storage(dtype):
    values, step = ints([1, 2, 3]), 4 // dtype.itemsize  # each program writes to the last byte of the next element
    with caught("_copy_kernel: race between programs") as fault:
        _copy_kernel[(2,)](values, values[1:].view(dtype)[step - 1 :], 1, step)
    assert "load from `source_ptr`" in str(fault.value)
    assert "store to `target_ptr`" in str(fault.value)


def test_an_argument_may_not_reach_into_its_neighbour():
    values = ints([1, 2, 3, 4])
    with caught("out of bounds: the store", "element 2 of `target_ptr`"):
        _copy_kernel[(2,)](values[2:], values[:2], 1, 2)


@triton.jit
def _scatter_kernel(places_ptr, out_ptr):
    lane = tl.arange(0, 4)
    tl.store(out_ptr + tl.load(places_ptr + lane), lane)


def test_lanes_of_one_store_may_not_collide():
    with caught("_scatter_kernel: missing barrier", "element 1 of `out_ptr`"):
        _scatter_kernel[(1,)](ints([0, 1, 3, 1]), ints([0] * 4))


@triton.jit
def _ticket_kernel(counter_ptr, out_ptr):
    tl.store(out_ptr + tl.atomic_add(counter_ptr, 1), tl.program_id(0))


@triton.jit
def _sum_kernel(values_ptr, total_ptr):
    tl.atomic_add(total_ptr, tl.load(values_ptr + tl.program_id(0)))


def test_programs_run_in_a_shuffled_order_that_repeats():
    orders = []
    for _ in range(2):
        with caught("_ticket_kernel: the order of programs", "`counter_ptr`", "decides", "`out_ptr`") as fault:
            _ticket_kernel[(20,)](ints([0]), out := ints([0] * 20))
        orders.append(out.tolist())
    assert "tl.atomic_add(counter_ptr" in quoted_lines(fault)
    assert orders[0] == orders[1] != sorted(orders[0]) == list(range(20))


def test_an_atomic_sum_depends_on_the_order_only_if_it_rounds():
    _sum_kernel[(50,)](ints(range(50)), total := ints([0]))
    assert total.item() == 1225
    with caught("_sum_kernel: the order of programs", "`total_ptr`"):
        _sum_kernel[(50,)](randn(50) * randn(50, scale=3).exp(), torch.zeros(1))


@triton.jit
def _reduce_kernel(x_ptr, out_ptr, HOW: tl.constexpr):
    lane = tl.arange(0, 8)
    x = tl.load(x_ptr + lane, lane < 5)
    if HOW == "max":
        result = tl.max(x)
    elif HOW == "min":
        result = tl.min(x)
    else:
        result = tl.sum(tl.where(lane < 5, x, 0))
    tl.store(out_ptr, result)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_an_undefined_lane_is_a_fault_only_if_it_is_used(dtype):
    x, out = torch.arange(5, dtype=dtype), torch.zeros(1, dtype=dtype)
    _reduce_kernel[(1,)](x, out, "sum of the defined")
    assert out.item() == 10
    for how in ("max", "min"):  # which pass over a NaN
        with caught("_reduce_kernel: undefined value: the load from `x_ptr`"):
            _reduce_kernel[(1,)](x, out, how)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[1:3, :, 2:5],
        lambda x: x[:, 1:4].permute(2, 0, 1),
        lambda x: x[::2, ::2, ::3],
        lambda x: x[:, 2, :1].expand(4, 9),
        lambda x: x[1, 0].unfold(0, 3, 2),
        lambda x: x[:0],
    ],
)
def test_a_views_extent_is_exactly_its_elements(view):
    storage = torch.arange(4 * 5 * 6).view(4, 5, 6)
    outside = Argument("x", view(storage)).outside(storage.data_ptr() + 8 * np.arange(-9, 130), 8)
    assert set(np.flatnonzero(~outside) - 9) == set(view(storage).flatten().tolist())


@pytest.mark.slow
def test_every_kernel_runs_under_the_checks(monkeypatch):
    kernels, before = load_kernels(dict.fromkeys(OPERATORS, "triton"), DEVICE), checked_launches.copy()
    x, spans, slots = strided(randn(2, 32)), PrefillMetadata((2,), (3,), DEVICE), ints([1])
    inputs, weights, (window, state) = kda_inputs(2, 1, 16, torch.float32), kda_weights(1, 16, -5.0), kda_pools()
    records = Records(randn(2, 2, 48), randn(2, 2, 3, 1, 16))
    pages, table, lengths = randn(2, 8, 32), ints([[1]]), ints([5])

    kernels.row_norm(x, randn(32), 0.1)
    kernels.gated_activation(x, Activation())
    kernels.residual_mix(x.contiguous(), x, None, randn(32), 0.1)
    kernels.head_product(x[:, None], randn(1, 20, 8))
    kernels.fp8_linear(randn(1, 2048), randn(8, 2048).to(torch.float8_e4m3fn), randn(8))
    kernels.sliced_linear(x, [Matrix(randn(8, 32))], range(16, 32), randn(2, 8))
    kernels.block_attention(x[None], x[None], randn(1, 2, 16), randn(1, 1, 2), 0.2)
    kernels.markov_draw(x, ints([[-1, -2]]).long(), MarkovHead(randn(2, 4), randn(32, 4), 0), None, ints([0, 0]).long())
    ids, shares, _ = kernels.route(randn(70, 3), randn(3), RoutingRule(2, True, 1.0))
    monkeypatch.setattr("kimi_launch.kernels.registry.support.MIN_EXPERT_ROWS", 128)
    matrices = ExpertMatrices(randn(3, 32, 32)), ExpertMatrices(randn(3, 32, 16))
    kernels.experts(randn(70, 32), ids, shares, *matrices, Activation(), num_experts=30)
    packed = [
        ExpertMatrices(*(torch.full((3, n, k), 120, dtype=torch.uint8) for k in (16, 1)), "mxfp4") for n in (64, 32)
    ]
    kernels.experts(x, ids[:2], shares[:2], *packed, Activation(), fp8_activations=True)
    kernels.short_conv(*conv_arguments())
    kernels.kda_prefill(inputs, weights, state, slots, spans)
    kernels.kda_decode(*decode_arguments([1]))
    kernels.kda_verify(inputs, weights, window, state, VerifyMetadata.of((1,), (2,), DEVICE), records)
    kernels.kda_replay(*replay_arguments())
    kernels.mla_store(x, x, InnerNorms(None, randn(16), 0.1), pages, torch.tensor([11, 12]))
    long_context = PrefillMetadata((2,), (2050,), DEVICE)  # which is split
    kernels.mla_prefill(x[:, None], randn(1, 32, 16), pages, table.repeat(1, 257), long_context, 0.2)
    out, lse = kernels.mla_decode(x[:1, None], pages, table, lengths, 16, 0.2)
    hide_stale_rows(pages.bfloat16(), table, lengths)
    one_run = VerifyMetadata.of((1,), (1,), DEVICE)
    fold_runs(x[:1, None].bfloat16(), pages.bfloat16(), table, lengths, one_run, 1)
    unfold_runs(out, lse, x[:1, None], pages, table, lengths, 0.2, None, one_run)
    carry_round(out, lse, out.clone(), lse.clone(), is_first=False, is_last=False)
    clear_empty_sequences(out, lse, ints([0]))
    keys, queries = IndexKeys(pages), IndexQueries(randn(2, 1, 32), x[:, :1])
    kernels.indexer_store(x, KeyNorm(randn(32), randn(32), 0.1), keys, torch.tensor([11, 12]))
    kernels.indexer_prefill(queries, keys, table, spans, 4)
    selection, candidates = kernels.indexer_decode(queries, keys, table.repeat(2, 1), ints([4, 5]), 256)  # in parts
    kernels.indexer_merge(candidates[None], 0, selection.rows)
    kernels.sparse_mla(x[:, None], pages, selection, 16, 0.2)
    prepare_inputs(x[:, None], selection, torch.float8_e4m3fn)
    kernels.draw(x[:1], 0, Noise(torch.ones(1), torch.tensor([5])), TopKTopP(ints([3]), torch.ones(1)))

    assert set(checked_launches - before) == launched_kernels(KERNELS)
