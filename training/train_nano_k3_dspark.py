"""This trains a DSpark drafter for an exported nano-k3 on one CPU core, and writes it in the published format.

.venv/bin/python training/train_nano_k3_dspark.py
"""

import argparse
import random
import sys
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from kimi_launch.orchestrator.tokenizer.vocabulary import read_vocabulary
from training.data.conversations import TASKS, generate
from training.data.examples import Encoder
from training.dspark.acceptance import answer_traces, replay
from training.dspark.checkpoint import read_drafter, write_drafter
from training.dspark.confidence import calibrate, calibration_error
from training.dspark.loop import distil
from training.dspark.model import TrainableDSpark
from training.dspark.shape import SHIPPED_DRAFTER
from training.dspark.traces import trace_all
from training.evaluation import held_out
from training.model import TrainableK3
from training.restore import read_model
from training.shape import SHIPPED

STEPS = 2800
DIALOGUES = 3000
CALIBRATION_DIALOGUES = 600
HELD_OUT_DIALOGUES = 100  # of each task


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train nano-k3's DSpark drafter.")
    parser.add_argument("--target", type=Path, default=SHIPPED, help="the folder that train_nano_k3.py wrote")
    parser.add_argument("--output", type=Path, default=SHIPPED_DRAFTER)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--dialogues", type=int, default=DIALOGUES, help="how many to learn from")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--float32", action="store_true", help="for processors without BF16 instructions")
    parser.add_argument("--measure", action="store_true", help="train nothing, and measure the drafter in --output")
    arguments = parser.parse_args(argv)
    if min(arguments.steps, arguments.dialogues) < 1:
        parser.error("--steps and --dialogues must be at least 1")
    return arguments


def train(target: TrainableK3, encoder: Encoder, dialogues: int, steps: int, seed: int) -> TrainableDSpark:
    started, rng = time.monotonic(), random.Random(f"drafter's dialogues {seed}")

    def report(line: str) -> None:
        print(f"{(time.monotonic() - started) / 60:.1f} min  {line}", flush=True)

    traces = trace_all(target, (encoder.example(generate(rng)) for _ in range(dialogues)))
    report(f"{sum(len(trace.anchors) for trace in traces)} anchors")
    drafter = TrainableDSpark(target, seed)
    for line in distil(drafter, traces, steps, seed):
        report(line)
    unseen = answer_traces(target, encoder, (generate(rng) for _ in range(CALIBRATION_DIALOGUES)))
    calibrate(drafter, replay(drafter, unseen))
    report("calibrated")
    return drafter


def measure(drafter: TrainableDSpark, target: TrainableK3, encoder: Encoder) -> None:
    answers = {task: answer_traces(target, encoder, held_out(task, HELD_OUT_DIALOGUES)) for task in TASKS}
    answers["all"] = [trace for traces in answers.values() for trace in traces]
    print("| task | answers | tokens a step | calibration error |\n|---|--:|--:|--:|")
    for task, traces in answers.items():
        if traces:
            result = replay(drafter, traces)
            error = calibration_error(drafter.confidence(result.features), result.passed)
            print(f"| {task} | {len(traces)} | {result.tokens / result.steps:.2f} | {error:.3f} |")


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    encoder = Encoder(read_vocabulary(arguments.target))
    if not arguments.measure:
        teacher = read_model(arguments.target, torch.float32 if arguments.float32 else torch.bfloat16)
        write_drafter(train(teacher, encoder, arguments.dialogues, arguments.steps, arguments.seed), arguments.output)
    target = read_model(arguments.target, torch.float32)
    measure(read_drafter(arguments.output, target), target, encoder)


if __name__ == "__main__":
    torch.set_num_threads(1)  # the products are too small to share, and their sums keep one order
    torch.set_flush_denormal(True)  # tiny probabilities would otherwise take the processor's slow path
    main()
