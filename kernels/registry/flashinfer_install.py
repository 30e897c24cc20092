"""This module tells whether this machine can run one of FlashInfer's kernels without fetching anything."""

import os
import re
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

from kimi_launch.kernels.registry.candidate import TOO_NEW_FLASHINFER, Capability, FlashInferKernel

HOW_TO_INSTALL = "pip install 'kimi-launch[flashinfer]' && flashinfer download-kernels"


def flashinfer_module(name: str) -> ModuleType:
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"  # or a rank would go to the network for a kernel that it lacks
    return import_module(f"flashinfer.{name}")


def missing_for(kernel: FlashInferKernel[Any], capability: Capability) -> str | None:
    """Returns what keeps this kernel from running here, or None."""
    version = _release("flashinfer-python")
    if version is None:
        return "FlashInfer is not installed"
    if not kernel.oldest <= tuple(map(int, re.findall(r"\d+", version))) < TOO_NEW_FLASHINFER:
        oldest, too_new = (".".join(map(str, numbers)) for numbers in (kernel.oldest, TOO_NEW_FLASHINFER))
        return f"FlashInfer is {version}, but must be at least {oldest} and below {too_new}"
    if absent := [name for name in kernel.packages if _release(name) != version]:
        return f"FlashInfer {version} lacks {' and '.join(absent)} of the same version"
    try:
        for module in kernel.modules:
            flashinfer_module(module)
        if kernel.cute_dsl and not flashinfer_module("cute_dsl.availability").is_cute_dsl_arch_supported(*capability):
            return f"the installed nvidia-cutlass-dsl cannot compile for sm_{capability[0]}{capability[1]}"
    except Exception as error:  # its native libraries fail in many ways
        return f"FlashInfer {version} cannot be imported ({type(error).__name__}: {error})"
    return None


def _release(package: str) -> str | None:
    """Returns the package's version, without a suffix like +cu130."""
    try:
        return metadata.version(package).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
