"""These checks find whether a node's driver, torch and Triton are there, new enough, and made for each other."""

import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec

from kimi_launch.orchestrator.node.needs.need import Need
from kimi_launch.workers.spec import stack

OLDEST_TORCH, OLDEST_TRITON = "2.11", "3.6"

_OLDEST_DRIVERS = {12: 525, 13: 580}  # by CUDA's major version, from NVIDIA's "Minor Version Compatibility"
_INSTALL = "pip install 'kimi-launch[gpu]'"
_ASK_LIBCUDA = """
import ctypes
version = ctypes.c_int()
assert ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version)) == 0
print(version.value)
"""
_TIMEOUT_S = 60


def torch_need(*, on_gpu: bool) -> Need:
    version, cuda = stack.package_version("torch"), stack.torch_cuda_version()
    install = _INSTALL if on_gpu else f"pip install 'torch>={OLDEST_TORCH}'"
    if fault := _absent_or_old("torch", OLDEST_TORCH):
        return Need("torch", fault, f"run `{install}`")
    if on_gpu and cuda is None:
        # pip would be content with the build that is there.
        return Need("torch", f"{version} is not built for CUDA", f"run `pip uninstall torch && {install}`")
    return Need("torch", f"{version}, built for CUDA {cuda}" if cuda else str(version))


def triton_need() -> Need:
    if fault := _absent_or_old("triton", OLDEST_TRITON):
        return Need("Triton", fault, f"run `{_INSTALL}`")
    return Need("Triton", stack.package_version("triton") or "of an unknown version")


def driver_need() -> Need:
    """Goes by libcuda and not by the kernel module, which may be older under NVIDIA's forward compatibility."""
    module, offered, cuda = stack.driver_version(), _cuda_of_driver(), stack.torch_cuda_version()
    wanted = _release(cuda)[0] if cuda else 0
    oldest = _OLDEST_DRIVERS.get(wanted)
    driver = f"NVIDIA driver {oldest} or later" if oldest else "a current NVIDIA driver"
    in_container = "give a container the GPUs (NVIDIA_VISIBLE_DEVICES=all, NVIDIA_DRIVER_CAPABILITIES=compute,utility)"
    if offered is None and module is None:
        return Need("driver", "no NVIDIA driver is loaded", f"install {driver}, and {in_container}")
    if offered is None:
        remedy = f"install that driver's libraries or add them to LD_LIBRARY_PATH in cluster.env, and {in_container}"
        return Need("driver", f"{module} is loaded, but no libcuda.so.1 answers", remedy)
    found = f"{module or 'the driver'} runs CUDA up to {offered[0]}.{offered[1]}"
    if offered[0] < wanted:
        remedy = f"install {driver}, or NVIDIA's cuda-compat package, or a torch that is built for CUDA {offered[0]}"
        return Need("driver", f"{found}, and torch is built for CUDA {cuda}", remedy)
    return Need("driver", found)


def triton_warnings() -> Iterator[str]:
    installed, wanted = stack.package_version("triton"), stack.triton_of_torch()
    if installed and wanted and _release(installed)[: len(_release(wanted))] != _release(wanted):
        yield (
            f"Triton is {installed}, but this torch was built with {wanted}; "
            f"if kernels fail, run `pip install 'triton=={wanted}.*'`"
        )


def nccl_warnings() -> Iterator[str]:
    """Applies to a deployment that replays CUDA graphs across nodes."""
    package = stack.nccl_package()
    if package and stack.package_version(package) == "2.28.9":
        yield (
            "NCCL 2.28.9 is reported to deadlock when CUDA graphs are replayed across nodes; "
            f"run `pip install '{package}>=2.30.4'`, or pass --set cuda_graph_config=null"
        )


def _absent_or_old(package: str, oldest: str) -> str | None:
    if find_spec(package) is None:
        return "it is not installed"
    version = stack.package_version(package)  # None for a build that goes by another name, as pytorch-triton does
    if version and _release(version) < _release(oldest):
        return f"{version} is older than {oldest}, the oldest that is supported"
    return None


def _release(version: str) -> tuple[int, ...]:
    """Returns (2, 11, 0) for `2.11.0a0+git1234`."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def _cuda_of_driver() -> tuple[int, int] | None:
    """Asks in another process, so that a rank loads libcuda only once its environment is complete."""
    command = [sys.executable, "-I", "-S", "-c", _ASK_LIBCUDA]
    try:
        number = int(subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_S).stdout)
    except (subprocess.SubprocessError, ValueError):
        return None
    return (number // 1000, number % 1000 // 10) if number else None
