"""This trains nano-k3 from nothing on one CPU core, and writes it in K3's format.

.venv/bin/python training/train_nano_k3.py
"""

import argparse
import random
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from kimi_launch.orchestrator.tokenizer.vocabulary import read_vocabulary
from kimi_launch.workers.spec.model_config import parse_config
from training.data.conversations import generate
from training.data.examples import Encoder, render
from training.data.merges import learn_merges
from training.export import write_model, write_tokenizer
from training.layers import Fused
from training.loop import Training
from training.model import TrainableK3
from training.shape import ORDINARY_TOKENS, SHIPPED, nano_config

STEPS = 5000
SCORE_STEPS = 500
TOKENIZER_DIALOGUES = 4000


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=SHIPPED, help="the model's folder (default: the shipped one)")
    parser.add_argument("--state", type=Path, help="a file to keep the full-precision state in, and to resume from")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--eager", action="store_true", help="skip torch.compile, which needs a C++ compiler")
    parser.add_argument("--float32", action="store_true", help="multiply in FP32: faster on a CPU without BF16")
    return parser.parse_args(argv)


def learn_tokenizer(seed: int) -> list[bytes]:
    rng = random.Random(f"tokenizer {seed}")
    parts = (part for _ in range(TOKENIZER_DIALOGUES) for part in render(generate(rng)))
    return learn_merges((piece for part in parts for piece in part if isinstance(piece, str)), ORDINARY_TOKENS)


def main(argv: list[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    write_tokenizer(learn_tokenizer(arguments.seed), arguments.output)
    dtype = torch.float32 if arguments.float32 else torch.bfloat16
    model = TrainableK3(parse_config(nano_config()), dtype, arguments.seed)
    training = Training(model, Encoder(read_vocabulary(arguments.output)), arguments.seed, arguments.steps)
    if arguments.state and arguments.state.exists():
        training.resume(arguments.state)
    write_model(model, arguments.output)  # so that the folder's weights always belong to its tokenizer
    if not arguments.eager:
        print("compiling", flush=True)
        Fused.compile_all()
    for progress in training.run():
        if arguments.state:
            training.save(arguments.state)
        write_model(model, arguments.output)
        if training.step % SCORE_STEPS == 0:
            progress += "".join(f"  {task} {score:.0%}" for task, score in training.held_out_scores().items())
        print(progress, flush=True)
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the products are too small to share, and their sums keep one order
    torch.set_flush_denormal(True)  # decayed states would otherwise take the processor's slow path
    main()
