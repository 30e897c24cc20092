"""This measures how well `simulate` predicts `bench`, for the 181M model on two CPU ranks. It needs a quiet machine.

    tests/support/isolated.sh .venv/bin/python benchmarks/prediction.py

One calibration, of TEP2, predicts three workloads on TEP2 and on DEP2. The hit rate must be within 2 points, and the
throughput and the median time to the first token within 25%. Exits 1 if a target is missed.
"""

import json
import os
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

from common.harness import parser_for, positive, processor_name
from common.model_181m import random_checkpoint
from kimi_launch.orchestrator.launcher.deployment import launch

HIT_POINTS, RELATIVE = 0.02, 0.25
LAYOUTS = {"TEP2": "false", "DEP2": "true"}
RECIPE = """
model: .
cluster: {{gpu: cpu}}
tensor_parallel_size: 2
enable_attention_dp: {dp}
dtype: bfloat16
max_batch_size: 16
max_num_tokens: 1024
max_seq_len: 4096
"""
BLOCK = 512  # tokens that one of a trace's hash ids stands for


def chats(seconds: int) -> list[dict[str, Any]]:
    """Returns unrelated short requests, which arrive at random and mostly decode."""
    rng, lines, at_s = random.Random(1), [], 0.0
    while at_s < seconds:
        lengths = {"input_length": rng.randint(64, 320), "output_length": rng.randint(24, 96)}
        lines.append({"timestamp": round(1e3 * at_s), **lengths, "hash_ids": [len(lines)]})
        at_s += rng.expovariate(0.6)
    return lines


def questions(seconds: int) -> list[dict[str, Any]]:
    """Returns questions on three documents, which arrive faster than they are served and mostly prefill."""
    rng, lines = random.Random(2), []
    for index in range(max(seconds * 2 // 3, 2)):
        document = rng.randrange(3)
        lengths = {"input_length": 2 * BLOCK + rng.randint(64, 448), "output_length": rng.randint(8, 32)}
        lines.append({"timestamp": 500 * index, **lengths, "hash_ids": [2 * document, 2 * document + 1, 100 + index]})
    return lines


def workloads(folder: Path, seconds: int) -> dict[str, list[str]]:
    """Returns each workload's options. Their seeds differ, so that none finds another's prompts in the cache."""
    options = {}
    for seed, make in enumerate((chats, questions), 1):
        trace = folder / f"{make.__name__}.jsonl"
        trace.write_text("".join(json.dumps(line) + "\n" for line in make(seconds)))
        options[make.__name__] = f"--trace {trace} --seed {seed}".split()
    sizes = "--system-tokens 512 --own-tokens 128 --tool-tokens 96 --answer-tokens 24 --context-tokens 2048"
    times = f"--pause 1 --sigma 0.5 --duration {seconds * 4 / 3} --max-warm-up {seconds}"
    return options | {"agents": f"--agents 4 {sizes} {times} --seed 3".split()}


def kimi_launch(*arguments: object, key: str | None = None) -> str:
    command = [sys.executable, "-m", "kimi_launch", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | ({"OPENAI_API_KEY": key} if key else {})
    )
    if done.returncode:
        raise SystemExit(f"{' '.join(command[2:])} failed:\n{done.stderr}")
    return done.stdout


def compare(name: str, measured: dict[str, Any], simulated: dict[str, Any]) -> bool:
    hits = [report["hit_rate"] for report in (measured, simulated)]
    if None in hits or not all(report["output_tokens_per_s"] for report in (measured, simulated)):
        print(f"| {name} | | | | | missed: nothing was answered in time; raise --seconds |")
        return False
    met, cells = abs(hits[1] - hits[0]) <= HIT_POINTS, [f"{hits[0]:.1%}; {hits[1]:.1%}"]
    for read in (lambda report: report["output_tokens_per_s"], lambda report: report["first_token_s"]["p50"]):
        real, predicted = read(measured), read(simulated)
        met &= abs(predicted / real - 1) <= RELATIVE
        cells.append(f"{real:.3g}; {predicted:.3g} ({predicted / real - 1:+.0%})")
    print(f"| {name} | {measured['answered']} | {' | '.join(cells)} | {'met' if met else 'missed'} |", flush=True)
    return met


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--seconds", type=positive, default=60, help="about how long each workload lasts")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--profile", type=Path, help="keep the profile here; one that exists is used as it is")
    arguments, met = parser.parse_args(), True
    with random_checkpoint() as folder:
        recipes = {name: folder / f"{name}.yaml" for name in LAYOUTS}
        for name, recipe in recipes.items():
            recipe.write_text(RECIPE.format(dp=LAYOUTS[name]))
        print(f"{processor_name()}, at a load average of {os.getloadavg()[0]:.1f}", flush=True)
        if not (profile := arguments.profile or folder / "profile.json").exists():
            print(kimi_launch("calibrate", recipes["TEP2"], "-o", profile, "--seconds", arguments.seconds * 4 // 3))
        print("| measured; simulated | requests | hit rate | output tokens/s | median first token, s | targets |")
        print("|---|--:|--:|--:|--:|---|")
        for layout in arguments.layouts:
            with launch(recipes[layout], port=0, quiet=True) as deployment:
                for name, options in workloads(folder, arguments.seconds).items():
                    simulated = kimi_launch("simulate", recipes[layout], *options, "--profile", profile, "--json")
                    measured = kimi_launch("bench", deployment.local_url, *options, "--json", key=deployment.api_key)
                    met &= compare(f"{layout}, {name}", json.loads(measured), json.loads(simulated))
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
