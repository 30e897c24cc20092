"""This counts nano-k3's exact answers to held-out conversations, decoded greedily with no Ray and no HTTP.

    .venv/bin/python benchmarks/nano_k3_accuracy.py

Exits 1 if a target is missed.
"""

import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.harness import parser_for, positive
from training.data.conversations import TASKS
from training.evaluation import PRECISIONS, Examiner, held_out
from training.shape import SHIPPED

TARGET_TASKS = ("recall", "tool call", "tool result")
LEAST_PERCENT = 90
MOST_POINTS_APART = 2


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--model", type=Path, default=SHIPPED)
    parser.add_argument("--count", type=positive, default=500, help="conversations for each task")
    parser.add_argument("--mistakes", action="store_true", help="print each wrong answer of the first precision")
    parser.add_argument(
        "--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS), help="the first is the baseline"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    examiners = {precision: Examiner(arguments.model, precision) for precision in arguments.precisions}
    baseline = arguments.precisions[0]
    print(f"| task | {' | '.join(examiners)} |\n|---|{'--:|' * len(examiners)}")
    missed = []
    for task in TASKS:
        dialogues = held_out(task, arguments.count)
        mistakes = {precision: examiner.mistakes(dialogues) for precision, examiner in examiners.items()}
        percents = [100 * (len(dialogues) - len(wrong)) / len(dialogues) for wrong in mistakes.values()]
        cells = (
            f"{percent:.1f}% ({len(wrong)} wrong)" for percent, wrong in zip(percents, mistakes.values(), strict=True)
        )
        print(f"| {task} | {' | '.join(cells)} |", flush=True)
        if arguments.mistakes:
            for wanted, given in mistakes[baseline]:
                print(f"  wanted {wanted}\n  given  {given}", file=sys.stderr)
        drift = max(abs(percent - percents[0]) for percent in percents)
        if task in TARGET_TASKS and (min(percents) < LEAST_PERCENT or drift > MOST_POINTS_APART):
            missed.append(task)
    if missed:
        print(f"under {LEAST_PERCENT}%, or over {MOST_POINTS_APART} points from {baseline}: {', '.join(missed)}")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
