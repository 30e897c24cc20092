"""A passed self-check is remembered beside the compiled kernels, so that the next start can skip it."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from kimi_launch import kernels, workers
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.stack import installed_stack, package_version

logger = logging.getLogger(__name__)

_FOLDER = "self-check"  # in the kernel cache
# These compile or carry FlashInfer's kernels, and are released apart from it.
_KERNEL_PACKAGES = ("nvidia-cutlass-dsl", "flashinfer-cubin", "flashinfer-jit-cache")
# Variables with these prefixes change what Triton compiles, except for those that name its folders.
_COMPILER_VARIABLES = ("TRITON_", "PTXAS_", "DISABLE_PTXAS_", "DISABLE_LLVM_", "DISABLE_MMA_", "LLVM_", "MLIR_")
_FOLDER_VARIABLES = ("TRITON_CACHE_DIR", "TRITON_HOME")


def conditions_of(settings: EngineSettings, gpu: str, backends: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """Returns all that could change how these kernels do, in the self-check or against the clock."""
    return {
        "gpu": gpu,
        "stack": installed_stack() | {name: package_version(name) for name in _KERNEL_PACKAGES},
        "compiler_options": _compiler_options(),
        "source": _source_digest(),
        "tuning": settings.tuning and hashlib.sha256(settings.tuning.read_bytes()).hexdigest(),
        "backends": backends,
        "settings": repr(_shapes_only(settings)),
    }


class PassRecord:
    """This records one rank's self-check on this node, under all the conditions that could change its outcome."""

    def __init__(self, cache_dir: Path, conditions: Mapping[str, Any], rank: int) -> None:
        self._text = json.dumps({**conditions, "rank": rank}, indent=1, sort_keys=True).encode()
        self._passed = cache_dir / _FOLDER / f"{hashlib.sha256(self._text).hexdigest()[:32]}.json"
        self._failed = self._passed.with_suffix(".failed")

    def has_passed(self) -> bool:
        """A file that is damaged, or was cut short while it was being written, does not count."""
        with suppress(OSError):
            return self._passed.read_bytes() == self._text and not self._failed.exists()
        return False

    def note_pass(self) -> None:
        """After a failure no pass counts, since a race can pass by luck."""
        if os.path.exists(self._failed):
            logger.warning("these kernels failed before, so every start checks them until %s is gone", self._failed)
        else:
            self._write(self._passed)

    def note_failure(self) -> None:
        with suppress(OSError):
            self._passed.unlink()
        self._write(self._failed)

    def _write(self, path: Path) -> None:
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            path.write_bytes(self._text)
        except OSError as error:
            logger.warning("the self-check will run again, since %s cannot be written: %s", path, error.strerror)


def forget_passes(cache_dir: Path) -> None:
    """Makes the next start of every recipe on this node run its self-check."""
    for path in (cache_dir / _FOLDER).glob("*.json"):
        with suppress(OSError):
            path.unlink()


def _compiler_options() -> dict[str, str]:
    names = {name for name in os.environ if name.startswith(_COMPILER_VARIABLES)}.difference(_FOLDER_VARIABLES)
    return {name: os.environ[name] for name in names}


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
        settings,
        checkpoint=None,
        drafter_checkpoint=None,
        host_cache_size=0,
        kernels=replace(settings.kernels, on_mismatch="fallback"),
        tuning=None,
        kv_cache_max_tokens=None,
        free_gpu_memory_fraction=1.0,
        cache_events="none",
    )
