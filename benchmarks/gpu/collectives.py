"""This stage holds a launch's trials of the collectives at Kimi K3's shapes, with a rank on each of the node's GPUs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from benchmarks.gpu.results import Results, Row
from benchmarks.gpu.serve.processes import Check, Finding, Skipped, as_they_end
from benchmarks.gpu.serve.ranks import LOOPBACK
from benchmarks.gpu.workload import FULL, rank_settings
from kimi_launch.workers.distributed import parallel_state
from kimi_launch.workers.distributed.flashinfer.choice import choose_collectives
from kimi_launch.workers.distributed.trials import Timing
from kimi_launch.workers.spec.parallel_config import ParallelConfig

STAGE = "collectives"
DEADLINE_S = 180
MOST_RANKS = 8


def time_collectives(device: torch.device, results: Results) -> None:
    gpus = min(torch.cuda.device_count(), MOST_RANKS) if device.type == "cuda" else 0
    for name in ("all_reduce", "moe_dispatch"):
        results.measure(STAGE, name, partial(_run, name, gpus, results), _outcome)


def _run(name: str, gpus: int, results: Results) -> Row:
    if gpus < 2:
        return {"skipped": "it needs two GPUs"}
    ranks = 1 << (gpus.bit_length() - 1)
    layout = ParallelConfig(ranks, ranks, dp_size=ranks if name == "moe_dispatch" else 1)
    store = parallel_state.open_rendezvous(LOOPBACK)
    works = [partial(_try_on_rank, layout, index, store.port) for index in range(ranks)]
    (check,) = as_they_end([Check(name, works, results.file.with_name(STAGE), DEADLINE_S)])
    return check.row() | {"layout": layout.name}


def _try_on_rank(layout: ParallelConfig, index: int, port: int) -> Iterator[Finding]:
    torch.cuda.set_device(device := torch.device("cuda", index))
    settings = replace(rank_settings("TEP16", FULL, device, drafting=True), parallel_config=layout)
    settings = replace(settings, kernels=replace(settings.kernels, backend="auto"))
    state = parallel_state.connect(layout, index, device, LOOPBACK, port)
    timings: list[Timing] = []
    faults = [fault.reason for fault in choose_collectives(settings, state, timings.append)]
    parallel_state.disconnect()
    yield from judge([*filter(None, [state.symmetric_fault]), *faults], timings)


def judge(faults: list[str], timings: list[Timing]) -> Iterator[Finding]:
    for timing in timings:
        yield Finding(str(timing), figures={f"{timing.rows} rows": timing.seconds})
    for fault in faults:
        yield Finding(fault, "skipped" if "is not installed" in fault else "failed")
    if not (timings or faults):
        raise Skipped("these GPUs share no NVLink switches, or FlashInfer has no kernel for them")


def _outcome(row: Row) -> str:
    return f"skipped: {row['skipped']}" if "skipped" in row else f"timed as {row['layout']}"
