"""Runs the trials of a range of seeds, goes on past a failure, and counts what they exercised."""

import argparse
import os
import sys
import traceback
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from tests.matrix.trial import run_trial


def main():
    parser = argparse.ArgumentParser("python -m tests.matrix", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, help="one past the last seed")
    parser.add_argument("--backend", choices=("torch", "numba"), default="torch", help="of the trials without Triton")
    arguments, tally, failed = parser.parse_args(), Counter(), []
    os.environ["TRITON_INTERPRET"] = "1"
    torch.set_num_threads(1)
    for seed in range(arguments.first, arguments.end):
        print(f"seed {seed}, {len(failed)} failed", file=sys.stderr, flush=True)
        try:
            with TemporaryDirectory() as scratch:
                tally += run_trial(seed, Path(scratch), arguments.backend)
        except Exception:
            traceback.print_exc()
            failed.append(seed)
    print(*(f"{count:>8,}  {name}" for name, count in tally.items()), f"failed seeds: {failed or 'none'}", sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
