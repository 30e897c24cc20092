"""Serves a checkpoint with Kimi K3's real widths as TEP2 on the Triton kernels, and judges its answers in FP64.

It uses two GPUs if the machine has them, and else Triton's interpreter. Exit status: 0 agreed, 1 did not.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from kimi_launch.orchestrator.config.hardware import GPUS
from tests.real_widths.checkpoint import holds_checkpoint, real_width_config, write_checkpoint
from tests.real_widths.serving import greedy_requests, serve, usable_gpu
from tests.real_widths.verdict import TOLERANCES, judge_answers, reject_faults

# The longer prompt is cut into chunks and crosses a page, and its last chunk runs beside the other's decodes.
PROMPT_LENGTHS = (12, 66)
STEP_TOKENS = 48
NEW_TOKENS = 4


def parse():
    parser = argparse.ArgumentParser("python -m tests.real_widths", description=__doc__)
    parser.add_argument("--dtype", choices=TOLERANCES, default="bfloat16")
    parser.add_argument(
        "--experts", type=int, choices=(4, 8, 16, 32), default=4, help="a token takes half of them; K3's takes 16"
    )
    parser.add_argument("--gpu", choices=[*GPUS, "cpu"], help="default: this machine's, if it has two")
    parser.add_argument("--folder", type=Path, help="keep the checkpoint here, and use it again")
    parser.add_argument("--no-self-check", action="store_true", help="skip the launch's check of its kernels")
    return parser.parse_args()


def run(arguments, folder):
    config, gpu, dtype = real_width_config(arguments.experts), arguments.gpu or usable_gpu(), arguments.dtype
    if not holds_checkpoint(folder, config):
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            sys.exit(f"{folder} holds something other than this checkpoint; give --folder a new or an empty folder")
        write_checkpoint(config, folder)
    requests = greedy_requests(PROMPT_LENGTHS, NEW_TOKENS)
    outputs = serve(
        folder, requests, gpu=gpu, dtype=dtype, step_tokens=STEP_TOKENS, self_check=not arguments.no_self_check
    )
    print(f"served as TEP2 on {gpu} in {dtype}, with every operator on Triton and no fallback", flush=True)
    answers = list(zip(requests, outputs, strict=True))
    print(judge_answers(folder, answers, dtype), flush=True)
    for line in reject_faults(folder, answers[0], dtype):
        print(line, flush=True)


if __name__ == "__main__":
    arguments = parse()
    with tempfile.TemporaryDirectory(prefix="kimi-real-widths-") as scratch:
        run(arguments, arguments.folder or Path(scratch))
