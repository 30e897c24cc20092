"""This module tells whether this machine can run FlashInfer's MLA decode without fetching anything."""

import os
import re
from importlib import import_module, metadata
from types import ModuleType

from kimi_launch.kernels.registry.support import Capability

OLDEST, TOO_NEW = (0, 7, 6), (0, 8)  # as the `flashinfer` extra has them
KERNEL_PACKAGES = ("flashinfer-cubin", "flashinfer-jit-cache")  # trtllm-gen's kernels, and their compiled launcher
HOW_TO_INSTALL = "pip install 'kimi-launch[flashinfer]' && flashinfer download-kernels"


def flashinfer_module(name: str) -> ModuleType:
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"  # or a rank would go to the network for a kernel that it lacks
    return import_module(f"flashinfer.{name}")


def missing_for(backend: str, capability: Capability) -> str | None:
    """Returns what keeps this backend from running here, or None."""
    version = _release("flashinfer-python")
    if version is None:
        return "FlashInfer is not installed"
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version))) < TOO_NEW:
        oldest, too_new = (".".join(map(str, numbers)) for numbers in (OLDEST, TOO_NEW))
        return f"FlashInfer is {version}, but must be at least {oldest} and below {too_new}"
    if backend == "trtllm-gen" and (absent := [name for name in KERNEL_PACKAGES if _release(name) != version]):
        return f"FlashInfer {version} lacks {' and '.join(absent)} of the same version"
    try:
        flashinfer_module("mla")
        if backend == "cute-dsl":
            flashinfer_module("cute_dsl.attention.monolithic.mla_decode")
            if not flashinfer_module("cute_dsl.availability").is_cute_dsl_arch_supported(*capability):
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
