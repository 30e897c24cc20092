"""A deployment beside llama.cpp's server, on the 181M model in BF16, both over HTTP, taking turns.

    tests/support/isolated.sh .venv/bin/python benchmarks/beside_llama_cpp.py LLAMA_CPP_SOURCE LLAMA_SERVER

Both stream greedy completions of the same fresh prompts, with the same threads and no prefix cache. Prefill is the
time from sending to the first token. Decode runs from when every stream has a token until the last has ended.
Exits 1 if a target is missed.
"""

import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from common.harness import median_and_range, parser_for, positive, processor_name, progress
from common.light_client import PATIENCE_S, Stream, read_to_end
from common.model_181m import WORKLOADS, Workload, random_checkpoint
from kimi_launch import launch
from kimi_launch.orchestrator.cluster.machine import usable_cores

TARGETS = dict(zip(WORKLOADS, (1.5, 1.0, 0.75), strict=True))
BATCH, CONTEXT = 16, 640
RECIPE = f"""
model: .
cluster: {{gpu: cpu}}
dtype: bfloat16
max_batch_size: {BATCH}
max_num_tokens: 512
max_seq_len: {CONTEXT}
kv_cache_config: {{enable_block_reuse: false}}
"""
LLAMA_OPTIONS = f"--parallel {BATCH} --ctx-size {BATCH * CONTEXT} --no-cache-prompt --cache-ram 0 --ctx-checkpoints 0"


class Server(NamedTuple):
    address: tuple[str, int]
    api_key: str | None = None

    def speed(self, workload: Workload, prompts: list[list[int]]) -> float:
        """Tokens a second."""
        tokens = workload.new_tokens
        body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}
        streams = [Stream(self.address, "/v1/completions", body | {"prompt": each}, self.api_key) for each in prompts]
        began = time.perf_counter()
        for stream in streams:
            stream.send()
        read_to_end(streams)
        if any(stream.events()[-1]["usage"]["completion_tokens"] != tokens for stream in streams):
            raise RuntimeError(f"an answer did not have {tokens} tokens")
        times = [stream.event_times()[:-1] for stream in streams]  # the last event has only the usage
        all_begun, ended = max(each[0] for each in times), max(each[-1] for each in times)
        if tokens == 1:
            return workload.batch * workload.prompt_tokens / (all_begun - began)
        earlier = sum(when <= all_begun for each in times for when in each)
        return (workload.batch * tokens - earlier) / (ended - all_begun)


@contextmanager
def llama_cpp(source: Path, program: Path, folder: Path, options: list[str]) -> Iterator[Server]:
    model, converter = folder / "model.gguf", Path(__file__).with_name("convert_to_gguf.py")
    converted = subprocess.run([sys.executable, converter, source, folder, model], capture_output=True, text=True)
    if converted.returncode:
        sys.exit(f"llama.cpp's converter failed:\n{converted.stderr[-2000:]}")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    command = [str(program), "--model", str(model), "--host", host, "--port", str(port), "--log-disable"]
    with subprocess.Popen([*command, "--threads", str(usable_cores()), *LLAMA_OPTIONS.split(), *options]) as process:
        try:
            _wait_for_health(process, host, port)
            yield Server((host, port))
        finally:
            process.terminate()


def _wait_for_health(process: subprocess.Popen[bytes], host: str, port: int) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError):
            (connection := HTTPConnection(host, port)).request("GET", "/health")
            if connection.getresponse().status == 200:
                return
        time.sleep(0.2)
    sys.exit(f"llama.cpp's server did not start; run it yourself to see why: {process.args}")


def compare(ours: Server, theirs: Server, workload: Workload, rounds: int) -> bool:
    rng, pairs = random.Random(0), []
    for number in range(1 + rounds):  # the first warms up
        progress(f"{workload.name}: round {number} of {rounds}")
        prompts = workload.prompts(rng)
        speeds = {each: each.speed(workload, prompts) for each in ((ours, theirs) if number % 2 else (theirs, ours))}
        pairs.append((speeds[ours], speeds[theirs]))
    progress("")
    ratios = [a / b for a, b in pairs[1:]]
    medians = " | ".join(f"{statistics.median(speeds):,.0f}" for speeds in zip(*pairs[1:], strict=True))
    print(f"| {workload.name} | {medians} | {median_and_range(ratios)} | {TARGETS[workload]} |", flush=True)
    return statistics.median(ratios) >= TARGETS[workload]


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source folder, for its converter")
    parser.add_argument("program", type=Path, help="llama-server, built with GGML_NATIVE=ON")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--llama-options", type=str.split, default=[], help="more for llama-server, in one string")
    arguments = parser.parse_args()
    print(f"{processor_name()}, {usable_cores()} threads")
    print("writing the model and starting both servers", file=sys.stderr)
    with random_checkpoint() as folder:
        (folder / "recipe.yaml").write_text(RECIPE)
        with (
            llama_cpp(arguments.source, arguments.program, folder, arguments.llama_options) as theirs,
            launch(folder / "recipe.yaml", port=0, quiet=True) as deployment,
        ):
            url = urlsplit(deployment.local_url)
            ours = Server((url.hostname or "", url.port or 0), deployment.api_key)
            print("\n| tokens a second | kimi-launch | llama.cpp | ratio (range) | target |\n|---|--:|--:|--:|--:|")
            met = [compare(ours, theirs, workload, arguments.rounds) for workload in WORKLOADS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
