"""This shows where a CPU step of the 181M model spends its time, in BF16, with no Ray and no HTTP.

    .venv/bin/python benchmarks/cpu_profile.py

Each part's time excludes the parts that it calls. The rest is the engine and the layers' own Python, which a
tape leaves out: these steps run eagerly, since a tape's parts cannot be timed.
"""

import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any
from unittest.mock import patch

import torch

from common.harness import parser_for, positive, processor_name
from common.model_181m import CONFIG, WORKLOADS, Workload, engine_settings, random_checkpoint
from common.one_rank import ready_rank
from kimi_launch.workers.engine.core import EngineCore
from kimi_launch.workers.messages import Request
from kimi_launch.workers.model.kimi import KimiModel
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.worker import Worker


class Stopwatch:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.clock = clock
        self.seconds = Counter[str]()
        self._inner = 0.0

    def timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            outer, self._inner, began = self._inner, 0.0, self.clock()
            result = function(*arguments, **options)
            taken = self.clock() - began
            self.seconds[name] += taken - self._inner
            self._inner = outer + taken
            return result

        return call


def steps_of(workload: Workload, engine: EngineCore, stopwatch: Stopwatch, rng: random.Random) -> list[Counter[str]]:
    for index, prompt in enumerate(workload.prompts(rng)):
        engine.scheduler.add_request(Request(id=index, prompt=prompt, max_tokens=min(workload.new_tokens, 16)))
    steps = []
    while engine.scheduler.has_requests:
        stopwatch.seconds = Counter()
        stopwatch.timed("the rest: engine", engine.step)()
        steps.append(stopwatch.seconds)
    return steps[:1] if workload.new_tokens == 1 else steps[2:-2]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--busy", action="store_true", help="on a busy machine: one thread, and its CPU time")
    arguments = parser.parse_args()
    if arguments.busy:
        torch.set_num_threads(1)
    stopwatch = Stopwatch(time.thread_time if arguments.busy else time.perf_counter)
    with random_checkpoint() as folder:
        rank = ready_rank(replace(engine_settings(folder, "bfloat16", ParallelConfig(1, 1)), cpu_graphs=False))
    profile(rank, stopwatch, arguments.rounds)


def profile(rank: Worker, stopwatch: Stopwatch, rounds: int) -> None:
    kernels, engine, rng = rank.model.ctx.kernels, rank.engine(), random.Random(0)
    for name in (field.name for field in fields(kernels)):
        object.__setattr__(kernels, name, stopwatch.timed(name, getattr(kernels, name)))
    for layer in rank.model.layers[CONFIG["first_k_dense_replace"] :]:
        layer.ffn.experts.kernel, layer.ffn.router.kernel = kernels.experts, kernels.route
    dense = type(rank.model.lm_head.matrix)
    with (
        patch.object(dense, "__call__", stopwatch.timed("dense matrices", dense.__call__)),
        patch.object(dense, "fp32", stopwatch.timed("LM head and routers", dense.fp32)),
        patch.object(KimiModel, "__call__", stopwatch.timed("the rest: layers", KimiModel.__call__)),
    ):
        runs = [[steps_of(each, engine, stopwatch, rng) for _ in range(1 + rounds)][1:] for each in WORKLOADS]
    columns = [[step for run in each for step in run] for each in runs]

    print(f"{processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| ms a step, median |", " | ".join(workload.name for workload in WORKLOADS), "|")
    print("|---|" + "--:|" * len(WORKLOADS))
    for name in dict.fromkeys(name for steps in columns for name, _ in steps[0].most_common()):
        cells = (f"{statistics.median(step[name] for step in steps) * 1e3:.2f}" for steps in columns)
        print(f"| {name} |", " | ".join(cells), "|")
    print("| all |", " | ".join(f"{statistics.median(map(Counter.total, steps)) * 1e3:.2f}" for steps in columns), "|")


if __name__ == "__main__":
    main()
