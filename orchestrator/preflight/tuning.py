"""Add a recipe's file of launch configurations to its case."""

import os
from dataclasses import replace
from pathlib import Path

from kimi_launch.kernels.registry.tuning_file import TuningError, read_tuning
from kimi_launch.orchestrator.preflight.input import PreflightInput

MAX_BYTES = 16 * 2**20  # far above any that the tuner writes, and far below a shard named by mistake


def with_tuning(case: PreflightInput) -> PreflightInput:
    if (name := case.recipe.kernels.tuning) is None:
        return case
    if os.path.exists(name) and not (os.path.isfile(name) and os.path.getsize(name) <= MAX_BYTES):
        wanted = "the tuning.json that `python -m benchmarks.gpu tune` writes"
        return replace(case, tuning_fault=f"{name} is not a file of up to {MAX_BYTES >> 20} MiB; name {wanted}")
    try:
        return replace(case, tuned_on=read_tuning(Path(name)).card)
    except TuningError as error:
        return replace(case, tuning_fault=str(error))
