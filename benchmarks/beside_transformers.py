"""This times the engine and transformers' `generate` in turns, on one checkpoint and in one process.

    .venv/bin/pip install 'transformers>=5.27'
    .venv/bin/python benchmarks/beside_transformers.py

Both decode greedily from the same prompts, and a clock is read as each step's tokens arrive. Prefill is the
time to the first token; decode is the time from the first token to the last. Exits 1 if a target is missed.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from common.harness import median_and_range, parser_for, positive, processor_name, progress
from common.model_181m import Workload, engine_settings, random_checkpoint
from common.one_rank import ready_rank
from kimi_launch.workers.messages import Request
from kimi_launch.workers.spec.parallel_config import ParallelConfig

TARGETS = {  # times transformers' speed
    Workload("prefill, 512 tokens", 1, 512, 1): 3.0,
    Workload("decode, batch 1", 1, 32, 33): 1.5,
    Workload("decode, batch 16", 16, 32, 33): 1.5,
}


class Run(NamedTuple):
    times: list[float]  # the start, then each step's end
    token_ids: list[list[int]]

    def speed(self, workload: Workload) -> float:
        """Tokens a second."""
        if workload.new_tokens == 1:
            return workload.batch * workload.prompt_tokens / (self.times[1] - self.times[0])
        return workload.batch * (workload.new_tokens - 1) / (self.times[-1] - self.times[1])


Generate = Callable[[list[list[int]], int], Run]


def ours(folder: Path, dtype: Literal["bfloat16", "float32"]) -> Generate:
    engine = ready_rank(engine_settings(folder, dtype, ParallelConfig(1, 1))).engine()

    def generate(prompts: list[list[int]], new_tokens: int) -> Run:
        run = Run([time.perf_counter()], [[] for _ in prompts])
        for index, prompt in enumerate(prompts):
            engine.scheduler.add_request(Request(id=index, prompt=prompt, max_tokens=new_tokens))
        for _ in range(new_tokens):
            for output in engine.step():
                run.token_ids[output.request_id] += output.token_ids
            run.times.append(time.perf_counter())
        assert all(len(token_ids) == new_tokens for token_ids in run.token_ids)
        return run

    return generate


def theirs(folder: Path, dtype: str) -> Generate:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).eval()
    model.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]], new_tokens: int) -> Run:
        def clock(token_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            times.append(time.perf_counter())
            return torch.zeros(len(token_ids), dtype=torch.bool)

        ids = torch.tensor(prompts)
        times = [time.perf_counter()]
        with torch.inference_mode():
            out = model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=new_tokens,
                do_sample=False,
                stopping_criteria=[clock],
            )
        return Run(times, out[:, ids.shape[1] :].tolist())

    return generate


def compare(workload: Workload, engines: tuple[Generate, Generate], rounds: int) -> bool:
    """Print the workload's row, and return whether its target is met."""
    rng = random.Random(0)
    speeds: list[list[float]] = []
    agreeing = 0
    for index in range(1 + rounds):  # the first warms both up
        progress(f"{workload.name}: round {index} of {rounds}")
        prompts = workload.prompts(rng)
        runs = [generate(prompts, workload.new_tokens) for generate in engines]
        if index:
            speeds.append([run.speed(workload) for run in runs])
            agreeing += sum(a == b for a, b in zip(*(run.token_ids for run in runs), strict=True))
    progress("")
    ratios = [a / b for a, b in speeds]
    met = statistics.median(ratios) >= TARGETS[workload]
    cells = (
        workload.name,
        *(f"{statistics.median(column):,.0f}" for column in zip(*speeds, strict=True)),
        median_and_range(ratios),
        f"{TARGETS[workload]}{'' if met else ', missed'}",
        f"{agreeing} of {rounds * workload.batch}",
    )
    print("|", " | ".join(cells), "|", flush=True)
    return met


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], action="append", help="default: both")
    parser.add_argument("--rounds", type=positive, default=3)
    arguments = parser.parse_args()
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"{processor_name()}, {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    met = []
    with random_checkpoint() as folder:
        for dtype in arguments.dtype or ["bfloat16", "float32"]:
            engines = ours(folder, dtype), theirs(folder, dtype)
            print(f"\n| {dtype}, tokens/s | kimi-launch | transformers | ratio, median | target | same answers |")
            print("|---|--:|--:|--:|--:|--:|")
            met += [compare(workload, engines, arguments.rounds) for workload in TARGETS]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
