"""Compiled kernels are kept as object files with checksums. A damaged or unwritable cache costs only a recompile.

Numba's own cache would not do: reading it imports Numba, it misses a change to a subroutine, and it trusts its files.
"""

import fcntl
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any

from llvmlite import binding as llvm

from kimi_launch.kernels.common.jit.target import DESCRIPTION, target_machine

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 32
_LOADING = Lock()


def entry_address(function: Callable[..., Any], kinds: Sequence[str]) -> int:
    """Returns the address of a kernel's code for arguments of these kinds, which it compiles if it must."""
    variant = repr((_conditions(), function.__module__, function.__qualname__, kinds))
    name = f"{function.__name__.strip('_')}_{hashlib.sha256(variant.encode()).hexdigest()[:24]}"
    with _LOADING:
        engine = _engine()
        if not engine.get_function_address(name):
            engine.add_object_file(llvm.ObjectFileRef.from_data(_code(function, kinds, name)))
            engine.finalize_object()
        address: int = engine.get_function_address(name)
    return address


def cache_folder() -> Path:
    """A launch points Numba's variable into the kernel cache. Without it, the code lies beside its source."""
    return Path(os.environ.get("NUMBA_CACHE_DIR") or Path(__file__).with_name("__pycache__"))


def _code(function: Callable[..., Any], kinds: Sequence[str], name: str) -> bytes:
    path = cache_folder() / f"{name}.o"
    if code := _read(path):
        return code
    with _in_turn(path):
        if code := _read(path):  # another rank has just compiled it
            return code
        if os.path.exists(path):
            logger.warning("%s is damaged, and will be compiled again", path)
        from kimi_launch.kernels.common.jit.compiler import compile_kernel  # late: it imports Numba

        began = time.monotonic()
        code = compile_kernel(function, kinds, name)
        logger.info("compiled the CPU kernel %s in %.1f s", function.__name__.strip("_"), time.monotonic() - began)
        _write(path, code)
    return code


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        content = path.read_bytes()
        if content[-_CHECKSUM_BYTES:] == _checksum(path, code := content[:-_CHECKSUM_BYTES]):
            return code
    return None


def _write(path: Path, code: bytes) -> None:
    """A reader that comes too early finds a wrong checksum, and waits for its turn."""
    try:
        path.write_bytes(code + _checksum(path, code))
    except OSError as error:
        _warn_of_unwritable(path.parent, error.strerror)


@cache
def _warn_of_unwritable(folder: Path, reason: str) -> None:
    logger.warning("cannot write to %s (%s), so the CPU's kernels will be compiled at every start", folder, reason)


@contextmanager
def _in_turn(path: Path) -> Iterator[None]:
    """Lets one of the ranks that start together compile a kernel for all. Without a lock, each compiles its own."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        yield


@cache
def _conditions() -> str:
    """Any source of `kernels/` counts, since a kernel's code holds the constants and subroutines that it imports."""
    digest = hashlib.sha256(DESCRIPTION.encode())
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def _engine() -> llvm.ExecutionEngine:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target_machine())
