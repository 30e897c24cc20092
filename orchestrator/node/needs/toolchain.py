"""Triton needs a toolchain to build and load its C modules. Each part is looked for the way that Triton looks."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kimi_launch.orchestrator.node.kernel_cache.opening import allows_code
from kimi_launch.orchestrator.node.needs.need import Need

_TIMEOUT_S = 120
_LIBCUDA = "libcuda.so.1"


def toolchain_needs(triton_folder: Path, *, with_libcuda: bool) -> Iterator[Need]:
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    yield (compiler_need := _compiler(compiler))
    working = compiler if compiler_need.met else None
    yield _python_headers(working)
    if with_libcuda:
        yield _libcuda(working)
    yield _cache_folder(triton_folder)


def _compiler(compiler: str | None) -> Need:
    name, install = "C compiler", "install gcc with the C library's headers (`apt install gcc libc6-dev`)"
    if compiler is None:
        return Need(name, "neither gcc nor clang is on PATH", f"{install}, or name a compiler as CC in cluster.env")
    if (fault := _build(compiler, "#include <stdlib.h>")) is None:
        return Need(name, compiler)
    if "CC" in os.environ:
        remedy = "set CC in cluster.env to the path of a working compiler, with no arguments"
        return Need(name, f"CC={compiler!r} cannot build a library: {fault}", remedy)
    return Need(name, f"{compiler} cannot build a library: {fault}", f"{install}, or name another as CC in cluster.env")


def _python_headers(compiler: str | None) -> Need:
    scheme = sysconfig.get_default_scheme()
    folder = sysconfig.get_path("include", "posix_prefix" if scheme == "posix_local" else scheme)  # Debian's has none
    if compiler:
        fault = _build(compiler, "#include <Python.h>", f"-I{folder}")
    else:
        fault = None if Path(folder, "Python.h").is_file() else "it is not there"
    if fault is None:
        return Need("Python headers", folder)
    version = "{}.{}".format(*sys.version_info)
    return Need(
        "Python headers",
        f"Python.h cannot be included from {folder}: {fault}",
        f"install python{version}-dev (python{version}-devel on RHEL), or name their folder as CPATH in cluster.env",
    )


def _libcuda(compiler: str | None) -> Need:
    remedy = f"set TRITON_LIBCUDA_PATH in cluster.env to the folder that holds {_LIBCUDA}, or run ldconfig as root"
    try:
        folders = _libcuda_folders()
    except (OSError, subprocess.SubprocessError):
        return Need("libcuda", "Triton asks /sbin/ldconfig for it, which does not run", remedy)
    if not folders:
        return Need("libcuda", f"Triton finds no {_LIBCUDA} by ldconfig or LD_LIBRARY_PATH", remedy)
    if compiler and (fault := _build(compiler, "", f"-l:{_LIBCUDA}", *(f"-L{folder}" for folder in folders))):
        return Need("libcuda", f"{_LIBCUDA} cannot be linked from {', '.join(folders)}: {fault}", remedy)
    return Need("libcuda", ", ".join(folders))


def _libcuda_folders() -> list[str]:
    if named := os.environ.get("TRITON_LIBCUDA_PATH"):
        return [named]
    listing = subprocess.check_output(["/sbin/ldconfig", "-p"], text=True, errors="ignore", timeout=_TIMEOUT_S)
    listed = [os.path.dirname(line.split()[-1]) for line in listing.splitlines() if _LIBCUDA in line]
    folders = listed or os.environ.get("LD_LIBRARY_PATH", "").split(":")
    return [folder for folder in folders if os.path.exists(os.path.join(folder, _LIBCUDA))]


def _cache_folder(folder: Path) -> Need:
    if allows_code(folder):
        return Need("cache folder", str(folder))
    return Need(
        "cache folder",
        f"no library can be loaded from {folder}, as on a file system that is mounted noexec",
        "point kernels.cache_dir, and TRITON_CACHE_DIR if cluster.env has it, at a file system without noexec",
    )


def _build(compiler: str, includes: str, *flags: str) -> str | None:
    """Builds a shared library with Triton's flags. Returns the compiler's complaint, or None."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(folder, "trial.c"), Path(folder, "trial.so")
            source.write_text(f"{includes}\nint trial(void) {{ return 0; }}\n")
            command = [compiler, str(source), "-O3", "-shared", "-fPIC", "-Wno-psabi", "-o", str(library), *flags]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
            if done.returncode == 0:
                return None if library.exists() else "it writes no file"
    except OSError as error:
        return error.strerror
    except subprocess.TimeoutExpired:
        return f"it did not finish in {_TIMEOUT_S} s"
    lines = done.stderr.replace(f"{folder}/", "").strip().splitlines() or [f"it exits with status {done.returncode}"]
    return next((line for line in lines if "error" in line or "cannot" in line), lines[0])
