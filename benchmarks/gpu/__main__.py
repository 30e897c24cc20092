"""`python -m benchmarks.gpu [STAGE ...]`, in a checkout's root, tests, times and tunes the kernels on one GPU.

  serve    the engine from end to end: right answers from one rank and from two, and the step time of a Kimi K3 rank
  collectives  with two GPUs or more: the all-reduces and the dispatches, checked against NCCL and then timed
  kernels  each operator at Kimi K3's shapes: checked against torch, then timed beside its roofline and its peers
  layers   whole steps of one rank with a layer of each kind, eager and in CUDA graphs
  tests    tests/kernels and tests/workers, a file at a time
  tune     searches launch configurations, and saves them for a recipe's `kernels.tuning`

Results are saved as they come, and a second run goes on where the first stopped. Times use the saved tuning.
They are also fitted into profile.json, for `kimi-launch simulate --profile`.
Exit status: 0 done, 1 no GPU or something failed, 3 the time ran out first.
"""

import argparse
import math
import sys
import time
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.gpu import ROOT
from benchmarks.gpu.collectives import time_collectives
from benchmarks.gpu.kernel_times import target_lines, time_kernels
from benchmarks.gpu.layer_times import time_layers
from benchmarks.gpu.profile import save_profile
from benchmarks.gpu.results import OutOfTime, Results, ResultsError, summary
from benchmarks.gpu.run_tests import run_tests
from benchmarks.gpu.serve.stage import run_checks
from benchmarks.gpu.session import Session
from benchmarks.gpu.tuner import tune
from benchmarks.gpu.workload import DEPLOYMENTS
from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.kernels.registry.tuning import this_card
from kimi_launch.kernels.registry.tuning_file import TuningError
from kimi_launch.kernels.suite import load_kernels

SESSION_STAGES = {"kernels": time_kernels, "layers": time_layers, "tests": run_tests, "tune": tune}
# These need no session, which would use the GPU in this process.
PROCESS_STAGES = {"serve": run_checks, "collectives": time_collectives}
STAGES = (*PROCESS_STAGES, *SESSION_STAGES)
OUT_OF_TIME = 3


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="default: all, in the order above")
    parser.add_argument("--minutes", type=float, default=math.inf, help="start nothing new after this long")
    parser.add_argument("--out", type=Path, help="the folder for the results, tuning and profile; default: under runs/")
    parser.add_argument("--again", action="store_true", help="first drop these stages' saved results")
    parser.add_argument("--deployments", nargs="+", choices=DEPLOYMENTS, default=list(DEPLOYMENTS))
    parser.add_argument("--operators", nargs="+", choices=OPERATORS, default=OPERATORS, metavar="OPERATOR")
    parser.add_argument("--rehearse", action="store_true", help="a miniature on the CPU, whose times mean nothing")
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)!r}; choose from {', '.join(STAGES)}")
    if not arguments.minutes > 0:
        parser.error("--minutes must be above 0")
    arguments.stages = arguments.stages or list(STAGES)
    arguments.out = arguments.out or ROOT / "runs" / ("gpu-rehearsal" if arguments.rehearse else "gpu-benchmark")
    return arguments


def run_stage(stage: str, device: torch.device, results: Results, session: Callable[[], Session]) -> list[str]:
    """Returns why it stopped early, if it did: a rank that cannot be built should not keep the tests from running."""
    print(f"\n== {stage}", flush=True)
    try:
        if stage in PROCESS_STAGES:
            PROCESS_STAGES[stage](device, results)
        else:
            SESSION_STAGES[stage](session())
    except (OutOfTime, TuningError):
        raise
    except Exception as error:
        traceback.print_exc()
        return [f"FAILED {stage}: it stopped at {summary(error)}"]
    return []


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argv)
    deadline = time.monotonic() + 60 * arguments.minutes
    if not (arguments.rehearse or torch.cuda.is_available()):
        print("torch sees no GPU, so there is nothing to measure; --rehearse tries this on a CPU", file=sys.stderr)
        return 1
    device = torch.device("cpu" if arguments.rehearse else "cuda:0")
    kernels = load_kernels(dict.fromkeys(OPERATORS, "triton"), device)  # first: it decides whether Triton interprets
    stopped: list[str] = []
    try:
        results = Results(arguments.out, this_card(device), deadline, rehearsal=arguments.rehearse)
        if arguments.again:
            results.drop(arguments.stages)
        session = cache(partial(Session.start, device, kernels, results, arguments.deployments, arguments.operators))
        for stage in arguments.stages:
            stopped += run_stage(stage, device, results, session)
        status = 0
    except (ResultsError, TuningError) as error:
        print(error, file=sys.stderr)
        return 1
    except OutOfTime:
        print("\nThe time is up. Run it again, without --again, to go on from here.")
        status = OUT_OF_TIME
    failures = results.failures() + stopped
    print("", *target_lines(results), *failures, f"Results: {results.file}", sep="\n")
    print(save_profile(results, device))
    if arguments.rehearse:
        print("This was a rehearsal on the CPU: its times are meaningless.")
    elif results.tuning_file.exists():
        print(f"Serve with --set kernels.tuning={results.tuning_file}; `--again kernels layers` times with it.")
    return 1 if failures else status


if __name__ == "__main__":
    sys.exit(main())
