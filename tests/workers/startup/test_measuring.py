"""The choice among kernels that agree with torch, and how all ranks come to the same one."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from threading import Barrier

import pytest
import torch

from kimi_launch.kernels.registry.dispatch import CallClass, SizeDispatch
from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint
from kimi_launch.workers.runner.cuda_graphs import CaptureError
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.startup import kernel_choice
from kimi_launch.workers.startup.measuring import times
from kimi_launch.workers.startup.measuring.agreement import agreed_times
from kimi_launch.workers.startup.measuring.choice import choose
from kimi_launch.workers.startup.measuring.record import TimesRecord
from kimi_launch.workers.worker import Worker
from tests.support.configs import odd_k3
from tests.support.workers.engines import complete, greedy, settings_for
from tests.support.workers.planted_kernels import negated, planted
from tests.support.workers.timed_kernels import Race, offer

CPU = torch.device("cpu")
AUTO = KernelPolicy(capability=(10, 0))
SMALL = {"tokens_per_block": 4, "max_seq_len": 32, "max_batch_size": 2, "max_num_tokens": 16, "kv_cache_max_tokens": 64}
FEW, MANY = (CallClass("experts", False, size) for size in (1, 16))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_random_checkpoint(odd_k3("m", first_k_dense_replace=0), folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def race(monkeypatch):
    return Race(monkeypatch)


def loaded(model, cache_dir=None, **changes):
    rank = Worker(settings_for(model, **SMALL | {"kernels": AUTO} | changes), 0, CPU, cache_dir)
    rank.load()
    return rank


def chosen(rank):
    return [(each.verifying, each.min_tokens, each.backend) for each in rank.status().kernel_choices]


def test_each_size_class_is_served_by_its_fastest_kernel_and_the_next_start_only_meets_them(model, race, tmp_path):
    with planted(experts=race.experts()):
        first = loaded(model, tmp_path).status()
        race.calls.clear()
        race.timings.clear()
        rank = loaded(model, tmp_path)
        assert {("w4a16", 16), ("triton", 1)} <= set(race.calls), "each runs beyond its classes, and so compiles there"
        rank.allocate()
        race.calls.clear()
        complete(rank.engine(), [greedy(0, list(range(16)), 2)])
    assert race.calls == [("triton", 16), ("w4a16", 1)]
    assert (race.timings, rank.status().kernel_choices) == ([], first.kernel_choices)
    assert chosen(rank) == [(False, 1, "w4a16"), (False, 16, "triton")]
    assert first.kernel_choices[1].microseconds == {"w4a16": 9.0, "triton": 3.0}
    assert (first.kernels["experts"], first.kernel_fallbacks) == ("w4a16", ())


def test_drafts_are_timed_apart_in_graphs_and_what_no_graph_can_hold_loses(model, race, monkeypatch):
    def uncapturable(*_):
        raise CaptureError("it reads the device")

    offer(monkeypatch, mla_decode=["cute-dsl", "trtllm-gen"])
    kernels = {
        "cute-dsl": race.kernel("cute-dsl", uncapturable),
        "trtllm-gen": race.kernel("trtllm-gen", lambda _, arguments: 5e-6 if arguments.get("runs") else 1e-6),
        "triton": race.kernel("triton", lambda *_: 3e-6),
    }
    with planted(mla_decode=kernels):
        rank = loaded(model, max_draft_len=2, cuda_graph_batch_sizes=(1, 2))
    assert chosen(rank) == [(False, 1, "trtllm-gen"), (True, 1, "triton")]
    assert set(race.timings) == {"device_seconds"}
    assert "cute-dsl" not in rank.status().kernel_choices[0].microseconds


def test_a_kernel_that_raises_in_one_graph_is_taken_at_no_size(model, race):
    def refuses_few(tokens, _):
        if tokens <= 2:
            raise ValueError("not under capture")
        return 1e-9

    with planted(experts=race.experts() | {"w4a16": race.kernel("w4a16", refuses_few)}):
        rank = loaded(model, cuda_graph_batch_sizes=(1, 2), cuda_graph_prefill_tokens=(16,))
    assert {backend for *_, backend in chosen(rank)} == {"triton"}


def test_a_fast_kernel_that_is_wrong_is_never_timed(model, race):
    with planted(experts=race.experts() | {"w4a16": negated}):
        status = loaded(model).status()
    assert (status.kernels["experts"], status.kernel_choices, race.timings) == ("triton", (), [])
    assert [(each.failed, each.replacement) for each in status.kernel_fallbacks] == [("w4a16", "triton")]


def test_a_kernel_that_adds_with_atomics_need_only_agree_with_torch_twice(model, race):
    def noisy(honest, **arguments):
        result = honest(**arguments)
        return result * (1 + 1e-6 * torch.randn(result.shape))

    with planted(experts={"w4a16": noisy, "triton": noisy}):
        (fallback,) = loaded(model).status().kernel_fallbacks
    assert (fallback.failed, fallback.replacement, "other bits" in fallback.reason) == ("triton", "w4a16", True)


def test_an_absent_candidate_is_no_fallback_even_where_none_is_allowed(model, race, monkeypatch):
    monkeypatch.setattr(kernel_choice, "missing_for", lambda *_: "FlashInfer is not installed")
    with planted(experts=race.experts()):
        status = loaded(model, kernels=replace(AUTO, on_mismatch="stop")).status()
    assert (status.kernels["experts"], status.kernel_fallbacks, race.timings) == ("triton", (), [])


@pytest.mark.parametrize(
    "layout", [ParallelConfig(2, 2, dp_size=2), ParallelConfig(2, 2, dcp_size=2, pp_size=2)], ids=["DEP", "DCP and PP"]
)
def test_the_real_stopwatch_times_every_layouts_steps(model, layout):
    settings = settings_for(model, **SMALL | {"max_num_tokens": 8}, parallel_config=layout, max_draft_len=1)
    kernels = loaded(model, kernels=KernelPolicy()).model.ctx.kernels
    ctx = ModelContext(settings, ParallelState(layout, layout.world_size - 1, CPU), kernels)
    operators = ("experts", "mla_decode", "mla_prefill")
    timed = times.time_kernels(ctx, {name: {"torch": getattr(kernels, name)} for name in operators})
    assert {calls[:2] for calls in timed} == {("mla_decode", True), *((name, False) for name in operators)}
    assert (MANY in timed) == (layout.dp_size > 1), "a rank's experts take every replica's tokens"


@pytest.mark.parametrize(
    ("own_layout", "backends"),
    [
        ((1.0, 30.0), ["trtllm-gen", "trtllm-gen"]),  # 4 times as fast in one class, and 3 times as slow in the other
        ((3.0, 20.0), ["w4a16", "triton"]),
        ((math.inf, 0.1), ["w4a16", "triton"]),
    ],
)
def test_one_layout_serves_all_classes(own_layout, backends):
    few, many = own_layout
    timed = {FEW: {"trtllm-gen": few, "w4a16": 4, "triton": 5}, MANY: {"trtllm-gen": many, "w4a16": 90, "triton": 10}}
    assert list(choose(timed).values()) == backends


def test_a_class_that_was_not_timed_takes_the_nearest_of_its_kind():
    names = {(False, 1): "few", (False, 64): "many", (True, 16): "drafts"}
    kernels = {CallClass("mla_decode", *key): lambda *_, name=name, **__: name for key, name in names.items()}
    dispatch = SizeDispatch("mla_decode", kernels)
    assert [dispatch(torch.empty(rows)) for rows in (0, 15, 64, 9000)] == ["few", "few", "many", "many"]
    assert dispatch(torch.empty(2), runs="runs") == dispatch(torch.empty(99), *[None] * 6, "runs") == "drafts"


class Threads:
    """A group of ranks that are threads. One that left a collective out would break the barrier."""

    def __init__(self, size):
        self._values, self._barrier = [None] * size, Barrier(size, timeout=30)

    def gather_objects(self, rank, value):
        self._values[rank] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values


def start_ranks(folders, seconds):
    """Returns each rank's times or error. A rank that is given no number cannot measure."""
    threads = Threads(len(folders))

    def start(rank):
        group = type("Group", (), {"gather_objects": staticmethod(partial(threads.gather_objects, rank))})
        record = TimesRecord(folders[rank], {"gpu": "B200"})
        try:
            return agreed_times(group, record, lambda: {FEW: {"triton": float(seconds[rank])}})[FEW]["triton"]
        except LaunchError as error:
            return str(error)

    with ThreadPoolExecutor(len(folders)) as pool:
        return list(pool.map(start, range(len(folders))))


def test_nodes_end_with_the_same_times_whatever_their_caches_hold(tmp_path):
    folders = [tmp_path / "first", tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir(exist_ok=True)
    assert start_ranks(folders, [1, 2, 99]) == start_ranks(folders, [None] * 3) == [2, 2, 2]
    (file,) = (tmp_path / "second" / "kernel-times").iterdir()
    damages = [
        lambda: file.write_bytes(file.read_bytes().replace(b"2.0", b"7.0")),
        lambda: file.write_bytes(b"\xff"),
        file.unlink,
        lambda: TimesRecord(folders[2], {"gpu": "B200"}).write({FEW: {"triton": 0.5}}),  # from another launch
    ]
    for seconds, damage in enumerate(damages, 3):
        damage()
        assert start_ranks(folders, [seconds] * 3) == start_ranks(folders, [None] * 3) == [seconds] * 3
    assert TimesRecord(folders[0], {"gpu": "B300"}).read() is None


def test_a_rank_that_cannot_measure_stops_all_and_a_cache_that_cannot_be_written_stops_none(tmp_path, caplog):
    (tmp_path / "kernel-times").touch()
    first, second = start_ranks([tmp_path] * 2, [1, None])
    assert first == second
    assert "could not be timed on ranks [1]: TypeError" in first
    assert start_ranks([tmp_path] * 2, [1, math.inf]) == [math.inf] * 2
    assert "will be timed again" in caplog.text
