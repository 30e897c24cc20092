"""This sets a loading rank's peak memory beside its weights plus the checkpoint's largest tensor. It needs Linux.

    .venv/bin/python benchmarks/load_memory.py

Each load runs in a new process, from one large file. The runtime is what that process holds after it has
loaded a miniature, which brings in the same code. Exits 1 if a rank goes past the limit.
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from common.harness import parser_for
from common.model_181m import engine_settings, random_checkpoint
from kimi_launch import recipes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.checkpoint import LONE_FILE, read_header
from kimi_launch.workers.startup.dummy_rank import fake_parallel_state
from kimi_launch.workers.worker import Worker

MINIATURE = Path(recipes.__file__).parent / "models" / "mini-k3"


def resident_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def last_rank(settings: EngineSettings) -> Worker:
    """It has no peers."""
    index, cpu = settings.parallel_config.world_size - 1, torch.device("cpu")
    rank = Worker(settings, index, cpu)
    rank.parallel_state = fake_parallel_state(settings.parallel_config, index, cpu)
    return rank


def measure(settings: EngineSettings) -> tuple[int, int, int, float]:
    """Returns the last rank's runtime, weights and peak in bytes, and the load's seconds."""
    miniature = engine_settings(MINIATURE, settings.dtype, settings.parallel_config)
    last_rank(replace(miniature, fp8_weights=settings.fp8_weights)).load()
    runtime = resident_bytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    rank, start = last_rank(settings), time.perf_counter()
    rank.load()
    return runtime, rank.status().weights_bytes, resident_bytes("VmHWM"), time.perf_counter() - start


def main() -> int:
    parser_for(__doc__).parse_args()
    within = []
    with random_checkpoint() as folder:
        largest = max(entry.size for entry in read_header(folder / LONE_FILE).values())
        print(
            "| rank, MB | runtime | weights | peak beyond both | largest tensor | seconds |\n|---|--:|--:|--:|--:|--:|"
        )
        for settings in (
            engine_settings(folder, "bfloat16", ParallelConfig(1, 1)),
            engine_settings(folder, "float32", ParallelConfig(1, 1)),
            engine_settings(folder, "bfloat16", ParallelConfig(4, 4)),
            engine_settings(folder, "bfloat16", ParallelConfig(4, 4, dp_size=4)),
            replace(engine_settings(folder, "bfloat16", ParallelConfig(1, 1)), fp8_weights=True),
            replace(engine_settings(folder, "bfloat16", ParallelConfig(4, 4)), fp8_weights=True),
        ):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runtime, weights, peak, seconds = pool.submit(measure, settings).result()
            excess = peak - runtime - weights
            sizes = " | ".join(f"{size / 1e6:.1f}" for size in (runtime, weights, excess, largest))
            held = f"{settings.dtype}, fp8_weights" if settings.fp8_weights else settings.dtype
            print(f"| {settings.parallel_config.name}, {held} | {sizes} | {seconds:.2f} |", flush=True)
            within.append(excess <= largest)
    return 0 if all(within) else 1


if __name__ == "__main__":
    sys.exit(main())
