"""FlashInfer's own Python code on four real gloo ranks, laid out as DP2xTP2 so that both collectives are tried."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module, metadata
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from kimi_launch.kernels.common.activation import Activation
from kimi_launch.kernels.moe.fused_moe import ExpertMatrices, torch_impl
from kimi_launch.kernels.moe.topk import Routing
from kimi_launch.kernels.registry import flashinfer_install
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.distributed import nvlink, parallel_state, trials
from kimi_launch.workers.distributed.flashinfer import all_reduce
from kimi_launch.workers.distributed.flashinfer.choice import choose_collectives
from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.moe_dispatch import TokenDispatcher
from kimi_launch.workers.distributed.symmetric import BUFFER_BYTES, SymmetricAllReduce
from kimi_launch.workers.spec.collectives import ONE_SHOT_ALL_REDUCE, ROUTED_DISPATCH
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from tests.support.gpu.flashinfer import pretended_flashinfer, wheel
from tests.support.gpu.flashinfer_comm import current_gpu, pretend_collectives
from tests.support.workers.engines import settings_for
from tests.support.workers.ranks import DEADLINE_S
from tests.workers.distributed.test_symmetric import pretend_operators

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("flashinfer-collectives")]

BF16, FP32, LAYOUT = torch.bfloat16, torch.float32, ParallelConfig(4, 4, dp_size=2)
HIDDEN, LATENT, EXPERTS, TOP_K = 7168, 3584, 16, 2  # K3's widths, and so few choices that most ranks get no token
TIMED_ROWS = 4  # of the all-reduce; the dispatch has as many tokens on a rank
NAMED = {"flashinfer_all_reduce": True, "flashinfer_dispatch": True}


def settings_with(**changes):
    settings = settings_for(
        parallel_config=LAYOUT, dtype="bfloat16", kernels=KernelPolicy(capability=(10, 0)), max_batch_size=8
    )
    moe = replace(
        settings.model.moe, routed_expert_hidden_size=LATENT, num_experts=EXPERTS, num_experts_per_token=TOP_K
    )
    return replace(settings, model=replace(settings.model, hidden_size=HIDDEN, moe=moe), **changes)


class Rank:
    """It connects once, and then chooses its collectives again in each case. Faults are the last rank's."""

    def __init__(self, record, index, port):
        self.record, self.is_last = record, index == LAYOUT.world_size - 1
        self.state = parallel_state.connect(LAYOUT, index, torch.device("cpu"), "127.0.0.1", port)
        self.attn_tp, self.tp = self.state.attn_tp_group, self.state.tp_group
        record.groups.update(all_reduce=self.attn_tp.handle, dispatch=self.tp.handle)
        self.buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8)
        self.generator = torch.Generator().manual_seed(index)

    def choose(self, *, fault=None, microseconds=None, nodes=1, installed=True, **changes):
        """Returns the two backends and the faults, or the launch's error."""
        self.attn_tp.symmetric, self.tp.routed_dispatch = SymmetricAllReduce(self.buffer, 2), None
        import_module("flashinfer.moe_ep").NVLinkOneSidedAlltoAll._WORKSPACES.clear()
        self.timings = []
        self.record.fault = partial(fault, self) if fault else lambda *_: None
        place = nvlink.Place(f"node{self.state.rank * nodes // LAYOUT.world_size}", None)
        version = (lambda _: wheel().name.split("-")[1]) if installed or not self.is_last else metadata.version
        with (
            patch.object(nvlink, "_place_of", lambda _: place),
            patch.object(flashinfer_install.metadata, "version", version),
            patch.object(all_reduce, "BUFFER_BYTES", TIMED_ROWS * HIDDEN * 2),
            self._clock(microseconds or (lambda *_: 1)),
        ):
            try:
                faults = choose_collectives(settings_with(**changes), self.state, self.timings.append)
            except LaunchError as error:
                return str(error)
        return self.attn_tp.all_reduce_backend, self.tp.dispatch_backend, faults

    @contextmanager
    def _clock(self, microseconds):
        """A graph takes what `microseconds` says of its kernel, of how often that has been timed, and of the rank."""
        clock, timed = SimpleNamespace(ms=0.0), []

        class Graph:
            def replay(self):
                clock.ms += self.ms

        class Event:
            def __init__(self, enable_timing):
                self.synchronize = lambda: None

            def record(self):
                self.ms = clock.ms

            def elapsed_time(self, later):
                return later.ms - self.ms

        @contextmanager
        def capture(graph, capture_error_mode):
            self.record.launches.clear()
            yield
            kernel = self.record.launches[0] if self.record.launches else "nccl"
            graph.ms = microseconds(kernel, timed.count(kernel), self) / 1000
            timed.append(kernel)

        with patch.multiple(torch.cuda, CUDAGraph=Graph, Event=Event, graph=capture):
            yield

    def sum_of(self, shape, dtype, *, offset=None, unaligned=False):
        """Returns the kernel that took a message, having checked its sum."""
        x = torch.randn(shape, generator=self.generator).to(dtype)
        expected = sum(Group(self.attn_tp.handle).all_gather(x).float()).to(dtype)
        if offset is not None:
            x = self.attn_tp.staging(shape, dtype, offset).copy_(x)
        if unaligned:
            x = x.new_empty(1 + x.numel())[1:].view(shape).copy_(x)
        self.record.launches.clear()
        assert torch.equal(self.attn_tp.all_reduce(x), expected)
        return self.record.launches[0] if self.record.launches else "nccl"

    def dispatch(self, *pieces):
        """Checks the real experts' sums, and returns the kernels, the rows that arrived and the tokens in those."""
        randn, held = partial(torch.randn, generator=self.generator), LAYOUT.experts_of(self.state.rank, EXPERTS)
        gate_up, down = (ExpertMatrices(randn(len(held), *shape).to(BF16)) for shape in [(16, LATENT), (LATENT, 8)])
        tokens, arrived = sum(sizes[self.tp.rank] for sizes in pieces), []
        weights, ids = randn(tokens, EXPERTS).topk(TOP_K)
        x, routing = randn(tokens, 2 * LATENT).to(BF16)[:, :LATENT], Routing(ids.int(), weights)

        def experts(x, routing):
            arrived.append((len(x), int((routing.expert_ids >= 0).any(dim=1).sum())))
            return torch_impl.experts(x, *routing[:2], gate_up, down, Activation(None), first=held.start)

        expected = TokenDispatcher(Group(self.tp.handle), pieces)(experts, x, routing)
        self.record.launches.clear()
        # At most two ranks add to a token's sum, so the order cannot matter.
        assert torch.equal(TokenDispatcher(self.tp, pieces)(experts, x, routing), expected)
        return list(self.record.launches), *arrived[-1]


def spoils(stage):
    def fault(rank, name, result=None):
        if rank.is_last and name == stage:
            result[-1, -2] += 1

    return fault


def drops_weights(rank, name, result=None):
    if rank.is_last and name == "payload 2":
        result.fill_(1)


def rounds_otherwise(rank, name, result=None):
    if rank.is_last and name == "one-shot":
        result[-1, -1] += 1


def keeps_its_first_sum(rank, name, result=None):
    """So would a buffer that was not cleared."""
    if name in ("one-shot", "two-shot"):
        result[0] = vars(rank).setdefault("first_sum", result[0].clone())


def raises(stage, *, everywhere=False):
    def fault(rank, name, result=None):
        if name == stage and (everywhere or rank.is_last):
            raise RuntimeError(f"{stage} failed\nand a backtrace")

    return fault


def crossing(kernel, size_class, rank):
    """Each method wins one size class, though not on the last rank of each pair, where one-shot is always quick."""
    if kernel == "one-shot" and rank.state.rank % 2:
        return 1
    times = {"one-shot": (5, 9, 30), "two-shot": (8, 8, 12), "torch": (9, 9, 9), "dispatch": (9, 9, 40)}
    return times.get(kernel, (20, 20, 20))[size_class]


def all_cases(record, index, port):
    torch.set_num_threads(1)
    rank, seen = Rank(record, index, port), {}

    def torch_sum(staged, _):
        record.launches.append("torch")
        return Group(rank.attn_tp.handle).all_gather(staged).sum(dim=0)

    with ExitStack() as stack, current_gpu(), patch.object(trials, "TIMED_CALLS", 1):
        pretend_operators(stack, torch_sum)
        seen["measured"] = rank.choose(microseconds=crossing)
        seen["timings"] = list(map(str, rank.timings))
        seen["mapped"] = dict(record.mapped_bytes)
        seen["by size"] = [rank.sum_of((rows, HIDDEN), BF16) for rows in (1, 2, 3, 4)]
        seen["steps"] = [
            rank.dispatch(*pieces) for pieces in ([[2] * 4], [[0, 0, 1, 1]], [[3] * 4], [[5] * 4], [[1] * 4, [1] * 4])
        ]
        seen["named"] = rank.choose(microseconds=crossing, **NAMED)
        seen["messages"] = [
            rank.sum_of((1, 4480), FP32, offset=0),
            rank.sum_of((2, LATENT), BF16, offset=2 * HIDDEN),
            rank.sum_of((2, 1, 10752), BF16, unaligned=rank.is_last),
            rank.sum_of((4, 4), BF16),
            rank.sum_of((1, HIDDEN), torch.float16),
        ]
        seen["slower"] = rank.choose(microseconds=lambda kernel, *_: 1 if kernel in ("torch", "nccl") else 2)
        seen["avoided"] = rank.choose(installed=False, flashinfer_all_reduce=False, flashinfer_dispatch=False)
        seen["two nodes"] = rank.choose(nodes=2, installed=False, flashinfer_all_reduce=False)
        seen["named on two nodes"] = rank.choose(nodes=2, flashinfer_all_reduce=False, flashinfer_dispatch=True)
        seen["named and wrong"] = rank.choose(fault=spoils("one-shot"), **NAMED)
        for case, (options, *_) in FAULTS.items():
            seen[case] = rank.choose(**options)
    parallel_state.disconnect()
    return seen


ALL_REDUCE, DISPATCH = {"flashinfer_dispatch": False}, {"flashinfer_all_reduce": False}
# How each case is set up, and the reason that each collective must then give.
FAULTS = {
    "not installed": ({"installed": False}, *["FlashInfer is not installed; on every node, run: pip install"] * 2),
    "mapping": ({"fault": raises("mapping")}, "mapping failed (on ranks [1])", "mapping failed (on ranks [3])"),
    "all launches": ({"fault": raises("launch", everywhere=True), **ALL_REDUCE}, "launch failed (on ranks [0, 1])"),
    "wrong one-shot": ({"fault": spoils("one-shot"), **ALL_REDUCE}, "differs from NCCL's (on ranks [1])"),
    "wrong two-shot": ({"fault": spoils("two-shot"), **ALL_REDUCE}, "differs from NCCL's (on ranks [1])"),
    "other order": ({"fault": rounds_otherwise, **ALL_REDUCE}, "differs between the ranks"),
    "stale buffer": ({"fault": keeps_its_first_sum, **ALL_REDUCE}, "differs from NCCL's (on ranks [0, 1])"),
    "no weights": ({"fault": drops_weights, **DISPATCH}, "a trial dispatch differs from NCCL's"),
    "wrong combine": ({"fault": spoils("combine"), **DISPATCH}, "a trial dispatch differs from NCCL's (on ranks [3])"),
}


def forked_rank(index, port):
    return all_cases(forked_rank.record, index, port)


def ranks_with_flashinfer(cache, port):
    """FlashInfer takes seconds to import, so the ranks are forked after that."""
    with (
        pretended_flashinfer(cache, pretend_collectives, empty_packages=("comm",)) as forked_rank.record,
        multiprocessing.get_context("fork").Pool(LAYOUT.world_size) as pool,
    ):
        return pool.starmap_async(forked_rank, [(rank, port) for rank in range(LAYOUT.world_size)], 1).get(DEADLINE_S)


@pytest.fixture(scope="module")
def by_rank(tmp_path_factory):
    wheel()
    store = parallel_state.open_rendezvous("127.0.0.1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as parent:
        return parent.submit(ranks_with_flashinfer, tmp_path_factory.mktemp("flashinfer"), store.port).result()


def agreed(by_rank, case):
    assert all(seen[case] == by_rank[0][case] for seen in by_rank)
    return by_rank[0][case]


def test_each_size_goes_to_the_method_that_is_fastest_on_its_slowest_rank(by_rank):
    assert agreed(by_rank, "measured") == ("flashinfer+symmetric-memory", "flashinfer+nccl", [])
    assert agreed(by_rank, "timings")[::5] == [
        "all_reduce of 1 rows: symmetric-memory 9.0 µs, one-shot 5.0 µs, two-shot 8.0 µs",
        "moe_dispatch of 4 rows: nccl 20.0 µs, flashinfer 40.0 µs",
    ]
    assert agreed(by_rank, "by size") == ["one-shot", "two-shot", "torch", "torch"]


def test_small_steps_send_a_token_only_to_the_ranks_of_its_experts(by_rank):
    even, uneven, *others = zip(*(seen["steps"] for seen in by_rank), strict=True)
    for step, rows, tokens in ((even, 8, 8), (uneven, 4, 2)):
        assert [each[:2] for each in step] == [(["dispatch", "combine"], rows)] * 4
        assert tokens <= sum(arrived for *_, arrived in step) <= TOP_K * tokens
    # NCCL was faster for the first. The second is beyond the workspace, and the third has two pieces.
    assert [step[0][0] for step in others] == [[], [], []]


def test_a_named_collective_takes_every_message_that_it_can(by_rank):
    assert agreed(by_rank, "named") == ("flashinfer", "flashinfer", [])
    assert agreed(by_rank, "messages") == ["two-shot", "one-shot", "two-shot", "torch", "nccl"]


def test_preflight_counts_what_flashinfer_maps(by_rank):
    mapped = agreed(by_rank, "mapped")
    assert mapped["all_reduce"] == ONE_SHOT_ALL_REDUCE.workspace_bytes(settings_with())
    assert mapped["dispatch"] <= ROUTED_DISPATCH.workspace_bytes(settings_with())


@pytest.mark.parametrize("case", ["slower", "avoided", "two nodes"])
def test_leaving_flashinfer_out_is_no_fault(by_rank, case):
    assert agreed(by_rank, case) == ("symmetric-memory", "gloo", [])


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_on_one_rank_makes_all_fall_back(by_rank, case):
    *backends, faults = agreed(by_rank, case)
    assert backends == ["symmetric-memory", "gloo"]
    for fault, reason in zip(faults, FAULTS[case][1:], strict=True):
        assert reason in fault.reason
        assert (fault.operator, fault.replacement, fault.way_out) in [
            ("all_reduce", "symmetric-memory", "kernels.all_reduce=symmetric-memory"),
            ("moe_dispatch", "gloo", "kernels.moe_dispatch=nccl"),
        ]


@pytest.mark.parametrize(
    ("case", "cause", "key"),
    [("named and wrong", "differs from NCCL's", "all_reduce"), ("named on two nodes", "NVLink domain", "moe_dispatch")],
)
def test_nothing_stands_in_for_a_named_collective(by_rank, case, cause, key):
    assert cause in agreed(by_rank, case)
    assert f"--set kernels.{key}=auto" in agreed(by_rank, case)
