"""This module writes a model in both servers' formats, and keeps the files for the next run."""

import json
import subprocess
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from common.harness import progress
from common.models import MODELS
from kimi_launch.workers.model.loader.random_weights import write_random_checkpoint

_CONVERTER = Path(__file__).parents[1] / "convert_to_gguf.py"


class ModelFiles(NamedTuple):
    """These files hold the same weights."""

    checkpoint: Path
    gguf: Path


def model_files(name: str, folder: Path, llama_source: Path) -> ModelFiles:
    """The files are named after the model's config, so a changed config is written afresh."""
    stem = f"{name}-{zlib.crc32(json.dumps(MODELS[name]).encode()):08x}"
    files = ModelFiles(folder / stem, folder / f"{stem}.gguf")
    if not files.gguf.exists():
        progress(f"{name}: writing and converting the model")
        write_random_checkpoint(MODELS[name], files.checkpoint)
        partial = files.gguf.with_suffix(".partial")
        command = [sys.executable, _CONVERTER, llama_source, files.checkpoint, partial]
        if (converted := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(f"llama.cpp's converter failed:\n{converted.stderr[-2000:]}")
        partial.rename(files.gguf)
    return files
