"""The metadata of packages that are not installed, and a driver's library without its GPU."""

import shutil
import subprocess

from tests.support.needs import skip_or_fail


def write_metadata(folder, name, version, *requirements):
    """With `folder` first on the path, this is the version that `importlib.metadata` finds."""
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {each}" for each in requirements)]
    (info / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", *lines, ""]))


def require_gcc():
    if not shutil.which("gcc"):
        skip_or_fail("needs gcc")


def write_libcuda(folder, cuda_number):
    """It answers only the question of its version: 13000 is CUDA 13.0."""
    require_gcc()
    folder.mkdir(exist_ok=True)
    source = f"int cuDriverGetVersion(int *version) {{ *version = {cuda_number}; return 0; }}"
    command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return folder
