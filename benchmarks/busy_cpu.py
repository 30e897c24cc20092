"""This measures a decode step of the one-rank demo for each way in which its threads may wait, idle and busy.

Each row is a fresh process. The other work is a busy process for each core. If the machine is not idle, the fastest
twentieth of the steps, which nothing disturbed, stands in for the first column.
"""

import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

from benchmarks.common.harness import parser_for, processor_name
from benchmarks.common.simulated import inputs_of
from kimi_launch.orchestrator.cluster.machine import usable_cores
from kimi_launch.orchestrator.node.rank_env import SPIN_COUNT
from kimi_launch.orchestrator.preflight.verdict import prepare
from kimi_launch.workers.messages import Request

SPAWN = multiprocessing.get_context("spawn")
WAYS = {
    "one thread": {"OMP_NUM_THREADS": "1"},
    "OpenMP's default": {},
    "never spinning": {"OMP_WAIT_POLICY": "PASSIVE"},
    "a rank's default": {"GOMP_SPINCOUNT": SPIN_COUNT},
}


def spin() -> None:
    while True:
        pass


def measure(environment: dict[str, str], seconds: float) -> list[float]:
    """Returns the mean and the fastest twentieth of the steps alone, and the mean beside other work, in seconds."""
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "MKL_NUM_THREADS"):
        os.environ.pop(name, None)
    os.environ.update({"OMP_NUM_THREADS": str(usable_cores())} | environment)
    from benchmarks.common.one_rank import ready_rank  # OpenMP reads the environment as torch is imported.

    engine = ready_rank(prepare(inputs_of(["demo", "tensor_parallel_size=1"])).settings).engine()

    def steps() -> list[float]:
        times = list[float]()
        while sum(times) < seconds:
            if not engine.scheduler.has_requests:
                engine.scheduler.add_request(Request(id=0, prompt=[1, 2, 3], max_tokens=200))
            began = time.perf_counter()
            engine.step()
            times.append(time.perf_counter() - began)
        return times

    alone = steps()
    with ExitStack() as stack:
        for _ in range(usable_cores()):
            (other := multiprocessing.get_context("fork").Process(target=spin, daemon=True)).start()
            stack.callback(other.kill)
        return [statistics.mean(alone), sorted(alone)[len(alone) // 20], statistics.mean(steps())]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="of each measurement")
    seconds = parser.parse_args().seconds
    print(f"{processor_name()}, {usable_cores()} cores, load {os.getloadavg()[0]:.1f}\n")
    print("| threads | alone, ms | fastest twentieth, ms | beside other work, ms |\n|---|--:|--:|--:|")
    for name, environment in WAYS.items():
        with ProcessPoolExecutor(1, SPAWN) as rank:
            figures = rank.submit(measure, environment, seconds).result()
        print(f"| {name} |", *(f"{figure * 1000:.1f} |" for figure in figures), flush=True)


if __name__ == "__main__":
    main()
