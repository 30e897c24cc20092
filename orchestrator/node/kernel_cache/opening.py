"""This module opens the folder in which a node keeps compiled kernels and passed self-checks between launches."""

import mmap
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kimi_launch.orchestrator.node.kernel_cache.private_folder import UnsafeFolder, private_folder
from kimi_launch.workers.spec.errors import LaunchError

# The home folder is often on NFS, and Slurm or a private Ray removes TMPDIR. This is local, and outlasts a reboot.
DEFAULT_PARENT = Path("/var/tmp")

_SUBFOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "torchinductor",
    "NUMBA_CACHE_DIR": "numba",
    "CUDA_CACHE_PATH": "cuda",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}
_TRITON_MANAGER = "kimi_launch.kernels.registry.triton_cache:CheckedCache"


@dataclass(frozen=True)
class KernelCache:
    """This is a node's open kernel cache, with the environment that makes the compilers use it."""

    folder: Path
    environment: dict[str, str]  # points each compiler at its folder
    warnings: tuple[str, ...]

    @property
    def triton_folder(self) -> Path:
        return Path(self.environment["TRITON_CACHE_DIR"])

    @property
    def flashinfer_folder(self) -> Path:
        """Returns FlashInfer's subfolder of `folder`, even if `cluster.env` has sent FlashInfer elsewhere."""
        return self.folder / _SUBFOLDERS["FLASHINFER_WORKSPACE_BASE"]


def open_kernel_cache(
    cache_dir: str | None, cluster_env: Mapping[str, str], temporary: Path, *, loads_code: bool
) -> KernelCache:
    """Opens the cache in `cache_dir`, or else one in `temporary`, with a warning."""
    parent, warnings = Path(cache_dir or DEFAULT_PARENT), []
    try:
        folder = _with_subfolders(private_folder(parent))
        # Hardened hosts mount the default so. A folder that the recipe names is kept, and fails as one of the needs.
        if cache_dir is None and loads_code and not allows_code(folder):
            raise UnsafeFolder("it is mounted noexec")
    except (UnsafeFolder, OSError) as error:
        folder = _temporary_cache(temporary)
        warnings.append(
            f"the kernel cache cannot be kept in {parent}: {_reason(error)}. Kernels are compiled and checked afresh "
            "in a temporary folder; to keep them, mend that or set kernels.cache_dir to another folder"
        )
    environment = {name: str(folder / subfolder) for name, subfolder in _SUBFOLDERS.items()}
    for name in sorted(_SUBFOLDERS.keys() & cluster_env.keys()):
        try:
            _try_writing(Path(cluster_env[name]))
            environment[name] = cluster_env[name]
        except OSError as error:
            warnings.append(f"{name} in cluster.env cannot be written: {_reason(error)}. Using {environment[name]}")
    environment["TRITON_CACHE_MANAGER"] = os.environ.get("TRITON_CACHE_MANAGER") or _TRITON_MANAGER
    return KernelCache(folder, environment, tuple(warnings))


def allows_code(folder: Path) -> bool:
    """Returns whether a library can be loaded from `folder`, by trying what the dynamic loader does."""
    with tempfile.TemporaryFile(dir=folder) as file:
        file.truncate(mmap.PAGESIZE)
        try:
            mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC).close()
        except OSError:
            return False
    return True


def _temporary_cache(temporary: Path) -> Path:
    try:
        return _with_subfolders(private_folder(temporary))  # by a name that a restart finds again
    except (UnsafeFolder, OSError):
        try:
            return _with_subfolders(Path(tempfile.mkdtemp(prefix="kimi-launch-kernels-", dir=temporary)))
        except OSError as error:
            raise LaunchError(
                f"neither the kernel cache nor {temporary} can be written: {error.strerror}; "
                "set kernels.cache_dir to a folder that can be"
            ) from None


def _with_subfolders(folder: Path) -> Path:
    _try_writing(folder)
    for subfolder in _SUBFOLDERS.values():
        _try_writing(folder / subfolder)
    return folder


def _try_writing(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(mmap.PAGESIZE))  # a full disk may still take an empty file
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from None


def _reason(error: Exception) -> str:
    return f"{error.strerror} ({error.filename})" if isinstance(error, OSError) else str(error)
