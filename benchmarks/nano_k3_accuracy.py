"""nano-k3's exact answers to held-out conversations, decoded greedily by the engine. No Ray and no HTTP.

    .venv/bin/python benchmarks/nano_k3_accuracy.py

Exits 1 if a target is missed.
"""

import argparse
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from training.conversations import TASKS
from training.evaluation import PRECISIONS, Examiner, held_out
from training.shape import SHIPPED

TARGET_TASKS = ("recall", "tool call", "tool result")
LEAST_PERCENT = 90
MOST_POINTS_FROM_FP32 = 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, default=SHIPPED)
    parser.add_argument("--count", type=int, default=500, help="conversations for each task")
    parser.add_argument("--mistakes", action="store_true", help="print each wrong FP32 answer")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    examiners = {precision: Examiner(arguments.model, precision) for precision in PRECISIONS}
    print(f"| task | {' | '.join(examiners)} |\n|---|{'--:|' * len(examiners)}")
    missed = []
    for task in TASKS:
        dialogues = held_out(task, arguments.count)
        mistakes = {precision: examiner.mistakes(dialogues) for precision, examiner in examiners.items()}
        percents = [100 * (len(dialogues) - len(wrong)) / len(dialogues) for wrong in mistakes.values()]
        print(f"| {task} | {' | '.join(f'{percent:.1f}%' for percent in percents)} |", flush=True)
        if arguments.mistakes:
            for wanted, given in mistakes["FP32"]:
                print(f"  wanted {wanted}\n  given  {given}", file=sys.stderr)
        drift = max(abs(percent - percents[0]) for percent in percents)
        if task in TARGET_TASKS and (min(percents) < LEAST_PERCENT or drift > MOST_POINTS_FROM_FP32):
            missed.append(task)
    if missed:
        print(f"under {LEAST_PERCENT}%, or over {MOST_POINTS_FROM_FP32} points from FP32: {', '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
