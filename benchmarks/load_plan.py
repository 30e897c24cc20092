"""This counts the reads with which the first node of eight ranks would load the real K3, and makes none of them.

    .venv/bin/python benchmarks/load_plan.py

The tensors are taken to lie in order of their names, in a shard for each layer and one for the rest.
"""

import math
import re
import time
from collections import Counter
from pathlib import Path

import torch

from common.harness import parser_for, progress
from common.model_181m import engine_settings
from kimi_launch import recipes
from kimi_launch.workers.model.loader.loader import make_fillers, needs_of
from kimi_launch.workers.model.loader.plan import ReadPlan
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.memory.sizing import load_block_bytes
from kimi_launch.workers.spec.model_config import ModelConfig, read_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights.checkpoint import Entry
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES

K3 = Path(recipes.__file__).parent / "models" / "kimi-k3-shapes"
RANKS_PER_NODE = 8
SPELLINGS = {"bfloat16": "BF16", "float32": "F32", "uint8": "U8"}


def imagined_entries(model: ModelConfig) -> dict[str, Entry]:
    tensors = dict(tensor for weight in checkpoint_weights(model) for tensor in weight.stored_tensors())
    entries, ends = {}, Counter[Path]()
    for name, stored in sorted(tensors.items()):
        path = Path(layer[0] if (layer := re.search(r"layers\.\d+", name)) else "rest")
        size = math.prod(stored.stored_shape) * DTYPE_BYTES[stored.dtype]
        entries[name] = Entry(path, ends[path], size, SPELLINGS[stored.dtype], stored.stored_shape)
        ends[path] += size
    return entries


def main() -> None:
    parser_for(__doc__).parse_args()
    entries = imagined_entries(read_config(K3))
    print("| | GB that its ranks hold | GB read | reads for each rank | mean MiB | CPU seconds to plan |")
    print("|---|--:|--:|--:|--:|--:|")
    for layout in (ParallelConfig(16, 16), ParallelConfig(16, 16, dp_size=16)):
        settings, needs = engine_settings(K3, "bfloat16", layout), []
        for rank in range(RANKS_PER_NODE):
            progress(f"{layout.name}, rank {rank}")
            weights = Weights.allocate(settings, rank, torch.device("meta"))
            began = time.process_time()  # a rank finds its own needs, and then plans for all
            needs.append(needs_of(make_fillers(weights.shares(), entries)))
        plan = ReadPlan(needs, load_block_bytes(weights.nbytes))
        seconds = time.process_time() - began
        blocks = math.ceil(plan.stream_bytes / plan.block_bytes)
        sizes = [read.size for block in range(blocks) for read in plan.reads(block)]
        progress("")
        print(
            f"| {layout.name} | {RANKS_PER_NODE * weights.nbytes / 1e9:,.0f} | {sum(sizes) / 1e9:,.0f} "
            f"| {len(sizes) // RANKS_PER_NODE:,} | {sum(sizes) / len(sizes) / 2**20:.1f} | {seconds:.1f} |"
        )


if __name__ == "__main__":
    main()
