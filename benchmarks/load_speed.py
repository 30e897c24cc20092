"""This times a cold load as TEP4, beside a plain parallel read and an earlier commit's loader. It needs Linux.

    .venv/bin/python benchmarks/load_speed.py

It writes a checkpoint of 4.4 GB in K3's format into a folder that must be on a disk. Four rank
processes load it over a real process group, and the files leave the page cache before each run. The bytes read
are the kernel's count of what those processes fetched from the disk. Exits 1 if a target is missed.
"""

import ctypes
import json
import math
import mmap
import multiprocessing
import os
import statistics
import subprocess
import sys
import tarfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file

from common.harness import median_and_range, parser_for, positive, processor_name, progress
from common.model_181m import engine_settings
from common.slow_storage import delayed_reads
from kimi_launch import recipes
from kimi_launch.workers.distributed import parallel_state
from kimi_launch.workers.model.loader import load_checkpoint
from kimi_launch.workers.model.loader.random_weights import random_tensor
from kimi_launch.workers.model.loader.shard import drop_from_page_cache
from kimi_launch.workers.model.weights import Weights
from kimi_launch.workers.spec.model_config import parse_config
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.weights.checkpoint import INDEX_FILE
from kimi_launch.workers.spec.weights.inventory import checkpoint_weights

BASELINE = "5b53dc1"  # its loader has one synchronous reader for each rank
LAYOUT, CPU = ParallelConfig(4, 4), torch.device("cpu")
DELAY_S = 0.005
SHARD_BYTES = 2**30
PLAIN_THREADS, PLAIN_READ_BYTES = 4, 16 * 2**20  # for each of the processes

PLAIN, PLAIN_DIRECT, NEW, OLD = "plain read", "plain read, O_DIRECT", "this loader", f"the loader of {BASELINE}"


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    read_bytes: int
    checksums: tuple[int, ...]  # of each rank's weights
    cached_bytes: int = 0


def k3_config(narrowing: int) -> dict[str, Any]:
    """Four layers have routed experts, which are most of the model, as in K3. The narrower they are, the more."""
    config: dict[str, Any] = json.loads(
        (Path(recipes.__file__).parent / "models" / "kimi-k3-shapes" / "config.json").read_text()
    )
    text = config["text_config"]
    text["moe_intermediate_size"] //= narrowing
    text["routed_expert_hidden_size"] //= narrowing
    text.update(num_hidden_layers=5, num_experts=56 * narrowing**2, hidden_size=1024)
    text.update(num_attention_heads=24, intermediate_size=4096, num_shared_experts=1)
    text["linear_attn_config"].update(full_attn_layers=[4], kda_layers=[1, 2, 3, 5], num_heads=24)
    text["vocab_size"], config["eos_token_id"], config["media_placeholder_token_id"] = 8192, 1, 2
    config["vision_config"]["vt_num_hidden_layers"] = 1
    return config


def write_checkpoint(config: dict[str, Any], folder: Path) -> None:
    stored = dict(tensor for weight in checkpoint_weights(parse_config(config)) for tensor in weight.stored_tensors())
    weight_map: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}
    generator, shard_bytes = np.random.default_rng(0), 0
    for count, name in enumerate(sorted(stored), 1):
        if count % 500 == 1:
            progress(f"writing tensor {count} of {len(stored)}")
        if stored[name].dtype == "uint8":  # torch would draw these a byte at a time
            words = generator.integers(2**64, size=math.prod(stored[name].shape) // 8, dtype=np.uint64)
            shard[name] = torch.from_numpy(words.view(np.uint8)).view(stored[name].shape)
        else:
            shard[name] = random_tensor(name, stored[name], CPU)
        shard_bytes += shard[name].nbytes
        if count == len(stored) or shard_bytes >= SHARD_BYTES:
            file = f"model-{len(set(weight_map.values())) + 1:05}.safetensors"
            save_file(shard, folder / file, metadata={"format": "pt"})
            weight_map |= dict.fromkeys(shard, file)
            shard, shard_bytes = {}, 0
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))


@contextmanager
def checkpoint_in(folder: Path | None, narrowing: int) -> Iterator[Path]:
    with TemporaryDirectory(dir="/var/tmp") as temporary:  # /tmp is often in memory
        folder = folder or Path(temporary)
        if not (folder / "config.json").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_checkpoint(k3_config(narrowing), folder)
            os.sync()  # dirty pages cannot be dropped
        yield folder


def shards_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def cached_bytes(path: Path) -> int:
    mapped = np.memmap(path, mode="r")
    resident = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    address, size, vector = mapped.ctypes.data, len(mapped), resident.ctypes.data
    if ctypes.CDLL(None, use_errno=True).mincore(
        ctypes.c_void_p(address), ctypes.c_size_t(size), ctypes.c_void_p(vector)
    ):
        raise OSError(ctypes.get_errno(), "mincore failed")
    return int(np.count_nonzero(resident & 1)) * mmap.PAGESIZE


def fetched_bytes() -> int:
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"])


@contextmanager
def baseline_package() -> Iterator[Path]:
    """Yields a folder in which the workers of the earlier commit can be imported, as the package `baseline`."""
    command = ["git", "-C", str(Path(__file__).parents[1]), "archive", BASELINE, "workers", "kernels"]
    archived = subprocess.run(command, capture_output=True, check=False)
    if archived.returncode:
        sys.exit(f"the earlier loader is taken from git, so run this in a full clone: {archived.stderr.decode()}")
    with TemporaryDirectory() as folder:
        with tarfile.open(fileobj=BytesIO(archived.stdout)) as archive:
            archive.extractall(Path(folder, "baseline"), filter="data")
        for path in Path(folder).rglob("*.py"):
            path.write_text(path.read_text().replace("kimi_launch.", "baseline."))
        yield Path(folder)


def baseline_load(package: Path, folder: Path, rank: int) -> tuple[Any, Callable[[], None]]:
    """Returns a rank's empty weights and the call that loads them, both by the earlier commit's code."""
    sys.path.append(str(package))
    from baseline.workers.model.loading import load_checkpoint
    from baseline.workers.model.weights import Weights
    from baseline.workers.spec.config import read_config
    from baseline.workers.spec.layout import Layout
    from baseline.workers.spec.settings import EngineSettings

    model, layout = read_config(folder), Layout(LAYOUT.world_size, LAYOUT.ep_size)
    sizes = {"max_batch_size": 1, "max_num_tokens": 1, "max_seq_len": 2}
    settings = EngineSettings(model=model, checkpoint=folder, layout=layout, dtype="bfloat16", **sizes)
    weights = Weights.allocate(settings, rank, CPU)
    return weights, partial(load_checkpoint, weights, folder, len(model.layers), lambda _: None)


def read_plainly(folder: Path, rank: int, flags: int) -> None:
    """All threads of all ranks take the files' pieces in turn, and do nothing with the bytes."""
    pieces = [(path, at) for path in shards_in(folder) for at in range(0, path.stat().st_size, PLAIN_READ_BYTES)]

    def read_share(thread: int) -> None:
        buffer = mmap.mmap(-1, PLAIN_READ_BYTES)
        for path, offset in pieces[rank * PLAIN_THREADS + thread :: LAYOUT.world_size * PLAIN_THREADS]:
            descriptor = os.open(path, os.O_RDONLY | flags)
            os.preadv(descriptor, [buffer], offset)
            os.close(descriptor)

    with ThreadPoolExecutor(PLAIN_THREADS) as pool:
        list(pool.map(read_share, range(PLAIN_THREADS)))


def run_rank(method: str, folder: Path, delay_s: float, baseline: Path, port: int, rank: int) -> Run:
    torch.set_num_threads(1)
    own_state = parallel_state.connect(LAYOUT, rank, CPU, "127.0.0.1", port)
    settings = engine_settings(folder, "bfloat16", LAYOUT)
    work: Callable[[], None]
    held = []
    if method in (PLAIN, PLAIN_DIRECT):
        work = partial(read_plainly, folder, rank, os.O_DIRECT if method == PLAIN_DIRECT else 0)
    else:
        if method == NEW:
            weights, layers = Weights.allocate(settings, rank, CPU), len(settings.model.layer_types)
            work = partial(load_checkpoint, weights, folder, layers, lambda _: None, own_state)
        else:
            weights, work = baseline_load(baseline, folder, rank)
        # A GPU's memory takes no page faults, so these are kept out of both loaders' times.
        held = [tensor.view(torch.uint8).fill_(255) for tensor in weights.tensors.values()]
    own_state.cpu_group.gather_numbers(0)
    began, cpu_began, fetched = time.perf_counter(), time.process_time(), fetched_bytes()
    with delayed_reads(delay_s):
        work()
    own_state.cpu_group.gather_numbers(0)
    seconds, cpu_seconds = time.perf_counter() - began, time.process_time() - cpu_began
    fetched = fetched_bytes() - fetched
    checksum = 0
    for tensor in held:
        checksum = zlib.crc32(tensor.numpy(), checksum)
    parallel_state.disconnect()
    return Run(seconds, cpu_seconds, fetched, (checksum,))


def run_cold(method: str, folder: Path, delay_s: float, baseline: Path) -> Run:
    shards = shards_in(folder)
    for path in shards:
        drop_from_page_cache(path)
    if sum(map(cached_bytes, shards)):
        sys.exit(f"the files in {folder} do not leave the page cache; give --folder a place on a disk")
    store = parallel_state.open_rendezvous("127.0.0.1")
    with ProcessPoolExecutor(LAYOUT.world_size, multiprocessing.get_context("forkserver")) as pool:
        runs = list(
            pool.map(partial(run_rank, method, folder, delay_s, baseline, store.port), range(LAYOUT.world_size))
        )
    return Run(
        max(run.seconds for run in runs),
        sum(run.cpu_seconds for run in runs),
        sum(run.read_bytes for run in runs),
        tuple(run.checksums[0] for run in runs),
        sum(map(cached_bytes, shards)),
    )


def report(runs: dict[tuple[str, float], list[Run]], size: int) -> bool:
    """Prints the figures, and returns whether all targets are met."""
    print(f"{size / 1e9:.2f} GB as {LAYOUT.name}, on {os.cpu_count()} cores of {processor_name()}\n")
    print("| | delay | seconds | GB/s | CPU seconds | read, of its size | left cached |\n|---|--:|--:|--:|--:|--:|--:|")
    seconds = {case: statistics.median(run.seconds for run in each) for case, each in runs.items()}
    read = {case: max(run.read_bytes for run in each) / size for case, each in runs.items()}
    cached = {case: max(run.cached_bytes for run in each) / size for case, each in runs.items()}
    for case, each in runs.items():
        print(
            f"| {case[0]} | {case[1] * 1e3:g} ms | {median_and_range([run.seconds for run in each])} "
            f"| {size / 1e9 / seconds[case]:.2f} | {statistics.median(run.cpu_seconds for run in each):.1f} "
            f"| {read[case]:.3f} | {cached[case]:.1%} |"
        )
    pace = min(seconds[PLAIN, 0], seconds[PLAIN_DIRECT, 0]) / seconds[NEW, 0]
    gain = seconds[OLD, DELAY_S] / seconds[NEW, DELAY_S]
    checksums = {run.checksums for (method, _), each in runs.items() if method in (NEW, OLD) for run in each}
    targets = {
        "the checkpoint has at least 4 GB": size >= 4e9,
        "both loaders give the same weights": len(checksums) == 1,
        f"the node reads {read[NEW, 0]:.3f} times its size (at most 1.1)": 0.99 <= read[NEW, 0] <= 1.1,
        f"the load has {pace:.0%} of the faster plain read's speed (at least 70%)": pace >= 0.7,
        f"{cached[NEW, 0]:.1%} stays cached (under 10%)": cached[NEW, 0] < 0.1,
        f"with the delay it is {gain:.1f} times as fast as before (at least 4)": gain >= 4,
    }
    print()
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return all(targets.values())


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--folder", type=Path, help="where the checkpoint is written and kept, or already lies")
    parser.add_argument(
        "--narrowing",
        type=int,
        choices=(1, 2, 4),
        default=4,
        help="divides both widths of K3's experts: 4 gives K3's 896 in each layer, and 1 gives 56 of K3's size",
    )
    parser.add_argument("--repeats", type=positive, default=3)
    arguments = parser.parse_args()
    multiprocessing.set_forkserver_preload(["kimi_launch.workers.model.loader"])
    cases = [(PLAIN, 0.0), (PLAIN_DIRECT, 0.0), (NEW, 0.0), (OLD, 0.0), (NEW, DELAY_S), (OLD, DELAY_S)]
    runs: dict[tuple[str, float], list[Run]] = {case: [] for case in cases}
    with baseline_package() as baseline, checkpoint_in(arguments.folder, arguments.narrowing) as folder:
        for repeat in range(arguments.repeats):
            for method, delay_s in cases:
                progress(f"round {repeat + 1} of {arguments.repeats}: {method}, {delay_s * 1e3:g} ms")
                runs[method, delay_s].append(run_cold(method, folder, delay_s, baseline))
        progress("")
        return 0 if report(runs, sum(path.stat().st_size for path in shards_in(folder))) else 1


if __name__ == "__main__":
    sys.exit(main())
