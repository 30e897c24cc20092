"""The versions of the GPU software on this node. Reading them imports none of it."""

import platform
from importlib import metadata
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
