"""All checks start at once, since compiling takes most of their time, and each one's result is saved as it ends."""

from collections.abc import Sequence
from functools import partial

import torch

from benchmarks.gpu.results import OutOfTime, Results, Row
from benchmarks.gpu.serve import fleet, golden, k3, nano
from benchmarks.gpu.serve.processes import Check, Work, as_they_end, context
from benchmarks.gpu.serve.ranks import LOOPBACK
from kimi_launch.workers.distributed.parallel_state import open_rendezvous
from kimi_launch.workers.spec.parallel_config import ParallelConfig

STAGE = "serve"
TIMED = "K3 step time"
# Both count from the stage's start, which keeps the whole command under 8 minutes.
CHECK_DEADLINE_S = 350
TIMED_DEADLINE_S = 450
PAIRS = (ParallelConfig(2, 2), ParallelConfig(2, 2, dp_size=2))


def run_checks(device: torch.device, results: Results) -> None:
    alone, stores = context.Semaphore(0), {layout: open_rendezvous(LOOPBACK) for layout in PAIRS}
    queues = context.Queue(), context.Queue()
    ranks: dict[str, Sequence[Work]] = {
        "golden": [partial(golden.check_one_rank, device)],
        "nano-k3": [partial(nano.check_nano, device)],
        **{
            layout.name: [partial(golden.check_pair, layout, index, device, store.port) for index in range(2)]
            for layout, store in stores.items()
        },
        "restart": [partial(each, device, *queues) for each in (fleet.load_and_exit, fleet.check_restart)],
        "handover": [partial(fleet.check_handover, device)],
        "K3 start": [partial(k3.check_start, device)],
        TIMED: [partial(k3.time_steps, device, alone)],
    }
    if not (names := [name for name in ranks if name not in results.rows(STAGE)]):
        return
    torch.cuda.empty_cache()  # of an earlier stage
    seconds_left, log_folder = results.seconds_left(), results.file.with_name(STAGE)
    deadlines = dict.fromkeys(ranks, CHECK_DEADLINE_S) | {TIMED: TIMED_DEADLINE_S}
    print(f"running {', '.join(names)}; their logs are in {log_folder}", flush=True)
    checks = [Check(name, ranks[name], log_folder, min(deadlines[name], seconds_left)) for name in names]
    others = set(names) - {TIMED}
    try:
        if not others:
            alone.release()
        for check in as_they_end(checks):
            if check.seconds_left <= 0 and seconds_left < deadlines[check.name]:
                raise OutOfTime  # `--minutes` cut it short, so the next run takes it again
            results.add(STAGE, check.name, check.row(), _outcome)
            if others == {check.name}:
                alone.release()
            others.discard(check.name)
    finally:
        for check in checks:
            check.stop()


def _outcome(row: Row) -> str:
    return f"skipped: {row['skipped']}" if "skipped" in row else f"passed in {row['seconds']:.0f} s"
