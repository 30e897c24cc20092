"""This races a deployment against llama.cpp's server over HTTP, in turns, with the same weights and threads.

    tests/support/isolated.sh .venv/bin/python benchmarks/beside_llama_cpp.py LLAMA_CPP_SOURCE LLAMA_SERVER

The models are two Kimi-Linears in BF16 (181m, uneven) and a small K3 with MXFP4 experts (k3). The races are prefill
and decode, in tokens a second, and 16 agents with equal cache memory, in turns a minute. It exits 1 if a target is
missed, or if the servers' log-probabilities differ by more than rounding explains.
"""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from common.harness import parser_for, positive, processor_name, progress
from common.model_181m import WORKLOADS
from common.models import MODELS
from kimi_launch.orchestrator.cluster.machine import usable_cores
from races import agents, agreement, tokens
from races.model_files import model_files
from races.rounds import HEADER, Result
from races.servers import LlamaCpp

TOKEN_RACES = dict(zip(("prefill", "batch16", "batch1"), WORKLOADS, strict=True))
RACES = [*TOKEN_RACES, "agents"]

# A target is our speed over llama.cpp's.
_BF16_TARGETS = {"prefill": 1.6, "batch16": 1.2, "batch1": 1.0, "agents": 1.5}
_MXFP4_TARGETS = _BF16_TARGETS | dict.fromkeys(TOKEN_RACES, 1.0)
TARGETS = {"181m": _BF16_TARGETS, "uneven": _BF16_TARGETS, "k3": _MXFP4_TARGETS}


def parse_arguments() -> argparse.Namespace:
    parser = parser_for(__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source folder, for its converter")
    parser.add_argument("program", type=Path, help="llama-server, built with GGML_NATIVE=ON")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--races", nargs="+", choices=RACES, default=RACES)
    parser.add_argument("--rounds", type=positive, default=7, help="of prefill and decode (default: 7)")
    parser.add_argument("--agent-rounds", type=positive, default=3, help="of the agents' race (default: 3)")
    parser.add_argument("--keep-models", type=Path, metavar="FOLDER", help="keep the models there, for the next run")
    parser.add_argument("--llama-options", type=str.split, default=[], help="more for llama-server, in one string")
    arguments = parser.parse_args()
    if not (arguments.source / "convert_hf_to_gguf.py").is_file():
        parser.error(f"{arguments.source} has no convert_hf_to_gguf.py; give llama.cpp's source folder")
    if not (arguments.program.is_file() and os.access(arguments.program, os.X_OK)):
        parser.error(f"{arguments.program} is not a program; build llama.cpp's target llama-server, and give its path")
    return arguments


def run_races(
    model: str, folder: Path, arguments: argparse.Namespace, notes: list[str]
) -> Iterator[tuple[str, Result]]:
    checkpoint, gguf = model_files(model, folder, arguments.source)
    llama = LlamaCpp(arguments.program, gguf, arguments.llama_options)
    if chosen := [race for race in TOKEN_RACES if race in arguments.races]:
        progress(f"{model}: starting the servers")
        with tokens.servers(checkpoint, llama) as (ours, theirs):
            notes.append(f"{model}: {agreement.check(ours, theirs.values())}.")
            for race in chosen:
                yield race, tokens.race(TOKEN_RACES[race], ours, theirs, arguments.rounds)
    if "agents" in arguments.races:
        progress(f"{model}: starting the servers, with caches")
        yield "agents", agents.race(checkpoint, llama, arguments.agent_rounds)


def main() -> int:
    arguments = parse_arguments()
    print(f"{processor_name()}, {usable_cores()} threads\n\n{HEADER}", flush=True)
    notes: list[str] = []
    all_met = True
    with nullcontext(arguments.keep_models) if arguments.keep_models else TemporaryDirectory() as folder:
        for model in arguments.models:
            for race, result in run_races(model, Path(folder), arguments, notes):
                progress("")
                print(result.row(model, TARGETS[model][race]), flush=True)
                all_met &= result.meets(TARGETS[model][race])
                if result.note:
                    notes.append(f"{model}: {result.note}.")
    print("", *notes, sep="\n")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
