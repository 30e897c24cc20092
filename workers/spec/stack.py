"""This module reads the versions of the GPU software on this node, and imports none of it."""

import platform
import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_PACKAGES = {"torch": "torch", "triton": "triton", "numpy": "numpy", "flashinfer": "flashinfer-python"}
_DRIVER_FILE = Path("/proc/driver/nvidia/version")


def installed_stack() -> dict[str, str | None]:
    """Returns each part's version by its name, with None for a part that is absent."""
    packages = {name: package_version(package) for name, package in _PACKAGES.items()}
    return {"python": platform.python_version(), **packages, "driver": driver_version()}


def package_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def driver_version() -> str | None:
    """Returns the version of the loaded NVIDIA driver, such as `580.82.07`."""
    try:
        words = _DRIVER_FILE.read_text().partition("\n")[0].split()
    except OSError:
        return None
    return next((word for word in words if "." in word and word.replace(".", "").isdigit()), None)


def torch_cuda_version() -> str | None:
    """Returns the CUDA that torch was built for, such as `13.0`. PyPI's version numbers do not say."""
    torch = find_spec("torch")
    if torch is None or torch.origin is None:
        return None
    try:
        text = Path(torch.origin).with_name("version.py").read_text()
    except OSError:
        return None
    cuda = re.search(r"""^cuda\b.*= *['"]([\d.]+)['"]""", text, re.MULTILINE)
    return cuda[1] if cuda else None


def nccl_package() -> str | None:
    """Returns the name of the wheel from which torch takes NCCL, unless it uses the system's."""
    cuda = torch_cuda_version()
    return f"nvidia-nccl-cu{cuda.partition('.')[0]}" if cuda else None


def triton_of_torch() -> str | None:
    """Returns the Triton that torch's wheel asks for: `3.7.1` for `==3.7.1`, and `3.8` for `~=3.8.0`."""
    try:
        requirements = metadata.requires("torch") or []
    except metadata.PackageNotFoundError:
        return None
    for requirement in requirements:
        if pin := re.match(r"triton *(==|~=) *(\d+(?:\.\d+)*)", requirement):
            return pin[2] if pin[1] == "==" else pin[2].rpartition(".")[0]
    return None
