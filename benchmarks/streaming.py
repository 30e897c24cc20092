"""This times 64 streams through Ray and HTTP beside the bare engine, on the 181M model in BF16.

    tests/support/isolated.sh .venv/bin/python benchmarks/streaming.py

Both have one CPU rank, the same settings and the same threads, and take the same greedy requests in turn. A turn runs
from the first request to the last token. The idle deployment stays up during the bare engine's turns, which flatters
the ratio by at most Ray's share of the CPU time, shown last. Exits 1 if the target is missed.
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import psutil
import torch

from common.harness import median_and_range, parser_for, positive, processor_name
from common.light_client import Stream, read_to_end
from common.model_181m import CONFIG, random_checkpoint
from common.one_rank import ready_rank
from kimi_launch.orchestrator.cluster.machine import usable_cores
from kimi_launch.orchestrator.launcher.deployment import Deployment, launch
from kimi_launch.orchestrator.preflight.verdict import prepare, require_feasible
from kimi_launch.orchestrator.utils.http_client import ServerClient, server_url
from kimi_launch.workers.messages import Request

TARGET = 0.9
WARM_UP_TOKENS = 4
RECIPE = """
model: .
cluster: {{gpu: cpu}}
tensor_parallel_size: 1
dtype: bfloat16
max_batch_size: {clients}
max_num_tokens: 2048
max_seq_len: {tokens}
"""
SPENDERS = ("rank", "controller", "client", "Ray")

Prompts = list[list[int]]


@dataclass
class Turn:
    seconds: float
    steps: int
    answers: list[list[int]]
    cpu_s: Counter[str] = field(default_factory=Counter)

    @property
    def tokens_per_s(self) -> float:
        return sum(map(len, self.answers)) / self.seconds


class Bare:
    def __init__(self, deployment: Deployment) -> None:
        self._engine = ready_rank(prepare(require_feasible(deployment.recipe)[0]).settings).engine()

    def answer(self, prompts: Prompts, tokens: int) -> Turn:
        engine, answers = self._engine, [list[int]() for _ in prompts]
        steps, unfinished, began = engine.runner.steps, len(prompts), time.perf_counter()
        for index, prompt in enumerate(prompts):
            engine.scheduler.add_request(Request(id=index, prompt=prompt, max_tokens=tokens))
        while unfinished:
            for output in engine.step():
                answers[output.request_id] += output.token_ids
                if output.finish_reason:
                    unfinished -= 1
        return Turn(time.perf_counter() - began, engine.runner.steps - steps, answers)


class Served:
    def __init__(self, deployment: Deployment) -> None:
        url = urlsplit(deployment.local_url)
        assert url.hostname
        assert url.port
        self._address, self._deployment = (url.hostname, url.port), deployment
        self._rank_pid = self._rank()["pid"]

    def answer(self, prompts: Prompts, tokens: int) -> Turn:
        fields = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        key = self._deployment.api_key
        streams = [Stream(self._address, "/v1/completions", fields | {"prompt": prompt}, key) for prompt in prompts]
        steps, cpu_s = self._rank()["steps"], self._cpu_s()
        began, client_s = time.perf_counter(), time.thread_time()
        for stream in streams:
            stream.send()
        read_to_end(streams)
        seconds, client_s = time.perf_counter() - began, time.thread_time() - client_s
        cpu_s = self._cpu_s() - cpu_s + Counter(client=client_s)
        answers = [[t for event in stream.events() for t in event["choices"][0]["token_ids"]] for stream in streams]
        return Turn(seconds, self._rank()["steps"] - steps, answers, cpu_s)

    def _rank(self) -> dict[str, int]:
        with closing(ServerClient(server_url(self._deployment.local_url), self._deployment.api_key)) as server:
            return server.get("/status")["ranks"][0]

    def _cpu_s(self) -> Counter[str]:
        spent = Counter[str]()
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                spender = "rank" if process.pid == self._rank_pid else "Ray"
                times = process.cpu_times()
                spent["controller" if process.ppid() == os.getpid() else spender] += times.user + times.system
        return spent


def measure(bare: Bare, served: Served, arguments: argparse.Namespace) -> list[tuple[Turn, Turn]]:
    rng, rounds = random.Random(0), list[tuple[Turn, Turn]]()
    deadline = psutil.Process().create_time() + arguments.seconds
    for number in range(1 + arguments.rounds):
        if number > 1 and time.time() + sum(turn.seconds for turn in rounds[-1]) > deadline:
            break
        print(f"round {number} of at most {arguments.rounds}" if number else "warming up", file=sys.stderr)
        # New prompts each round, which neither prefix cache holds.
        prompts = [rng.choices(range(CONFIG["vocab_size"]), k=arguments.input_tokens) for _ in range(arguments.clients)]
        tokens = arguments.output_tokens if number else min(WARM_UP_TOKENS, arguments.output_tokens)
        turns = {side: side.answer(prompts, tokens) for side in ((bare, served) if number % 2 else (served, bare))}
        if any(len(answer) != tokens for turn in turns.values() for answer in turn.answers):
            raise RuntimeError(f"an answer did not have {tokens} tokens")
        rounds.append((turns[bare], turns[served]))
    return rounds[1:]


def report(rounds: list[tuple[Turn, Turn]]) -> bool:
    print("\n| round | bare, tokens/s | streamed, tokens/s | ratio | steps, bare and streamed |\n|--:|--:|--:|--:|--:|")
    ratios = [served.tokens_per_s / bare.tokens_per_s for bare, served in rounds]
    for number, ((bare, served), ratio) in enumerate(zip(rounds, ratios, strict=True), 1):
        speeds = f"{bare.tokens_per_s:,.0f} | {served.tokens_per_s:,.0f}"
        print(f"| {number} | {speeds} | {ratio:.3f} | {bare.steps}, {served.steps} |")
    ratio = statistics.median(ratios)
    verdict = "met" if ratio >= TARGET else "missed"
    print(f"\nMedian ratio {median_and_range(ratios, 3)}; the target of {TARGET} is {verdict}.")
    pairs = [pair for bare, served in rounds for pair in zip(bare.answers, served.answers, strict=True)]
    print(f"{sum(a == b for a, b in pairs)} of {len(pairs)} answers are the same (BF16's rounding follows the batch).")
    seconds, tokens = sum(served.seconds for _, served in rounds), sum(len(answer) for _, answer in pairs)
    print(f"\n| in {seconds:.1f} s of streaming | CPU seconds | microseconds a token |\n|---|--:|--:|")
    for spender in SPENDERS:
        cpu_s = sum(served.cpu_s[spender] for _, served in rounds)
        print(f"| {spender} | {cpu_s:.2f} | {cpu_s / tokens * 1e6:,.0f} |")
    return ratio >= TARGET


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--clients", type=positive, default=64)
    parser.add_argument("--input-tokens", type=positive, default=16)
    parser.add_argument("--output-tokens", type=positive, default=48)
    parser.add_argument("--rounds", type=positive, default=6, help="at most")
    parser.add_argument("--seconds", type=positive, default=135, help="no further round starts that would end later")
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())  # as the deployment's rank does
    print(f"{processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"{arguments.clients} clients, {arguments.input_tokens} tokens in, {arguments.output_tokens} out", flush=True)
    print("writing the model and starting the deployment", file=sys.stderr)
    with random_checkpoint() as folder:
        recipe, tokens = folder / "recipe.yaml", arguments.input_tokens + arguments.output_tokens
        recipe.write_text(RECIPE.format(clients=arguments.clients, tokens=max(tokens, 256)))
        with launch(recipe, port=0, quiet=True) as deployment:
            rounds = measure(Bare(deployment), Served(deployment), arguments)
    return 0 if report(rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
