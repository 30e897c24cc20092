"""Remembers a passed self-check beside the compiled kernels, so that the next start can skip it."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from kimi_launch import kernels, workers
from kimi_launch.workers.distributed.parallel_state import ParallelState
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.stack import installed_stack, package_version
from kimi_launch.workers.startup.dummy_rank import few_layers

logger = logging.getLogger(__name__)

# These compile or carry FlashInfer's kernels, and are released apart from it.
_KERNEL_PACKAGES = ("nvidia-cutlass-dsl", "flashinfer-cubin", "flashinfer-jit-cache")


class PassRecord:
    """A file that exists if these kernels have passed here. It holds all that could change the outcome."""

    def __init__(
        self, cache_dir: Path, settings: EngineSettings, parallel_state: ParallelState, backends: Mapping[str, str]
    ) -> None:
        conditions = {
            "gpu": _gpu(parallel_state.device),
            "stack": installed_stack() | {name: package_version(name) for name in _KERNEL_PACKAGES},
            "compiler_options": _compiler_options(),
            "source": _source_digest(),
            "tuning": settings.tuning and hashlib.sha256(settings.tuning.read_bytes()).hexdigest(),
            "backends": backends,
            "settings": repr(_shapes_only(settings)),
            "rank": parallel_state.rank,
        }
        self._text = json.dumps(conditions, indent=1, sort_keys=True).encode()
        self._path = cache_dir / "self-check" / f"{hashlib.sha256(self._text).hexdigest()[:32]}.json"

    def exists(self) -> bool:
        """A file that is damaged, or was cut short while it was being written, does not count."""
        with suppress(OSError):
            return self._path.read_bytes() == self._text
        return False

    def forget(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def write(self) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            self._path.write_bytes(self._text)
        except OSError as error:
            logger.warning("the self-check will run again, since %s cannot be written: %s", self._path, error.strerror)


def _gpu(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"


def _compiler_options() -> dict[str, str]:
    """Triton's own variables can choose another ptxas, among other things. The others only name folders."""
    folders = ("TRITON_CACHE_DIR", "TRITON_HOME")
    return {name: value for name, value in os.environ.items() if name.startswith("TRITON_") and name not in folders}


def _source_digest() -> str:
    """The workers count too, since they decide the kernels' arguments and what the check compares."""
    digest = hashlib.sha256()
    for package in (kernels, workers):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _shapes_only(settings: EngineSettings) -> EngineSettings:
    """Leaves out paths, and the settings that operators most often change and that no kernel sees."""
    return replace(
        few_layers(settings),
        kernels=replace(settings.kernels, on_mismatch="fallback"),
        tuning=None,
        kv_cache_max_tokens=None,
        free_gpu_memory_fraction=1.0,
        cache_events="none",
    )
