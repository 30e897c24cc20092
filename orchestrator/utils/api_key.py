"""These functions read and check an API key. `source` is the name under which the user gave it."""

import os
from pathlib import Path

from kimi_launch.workers.spec.errors import LaunchError


def read_api_key(path: str | os.PathLike[str], source: str) -> str:
    try:
        key = Path(path).read_bytes().decode("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise LaunchError(f"cannot read {source} {path}: {error.strerror}") from None
    return sendable(key, f"{source} {path}")


def sendable(key: str, source: str) -> str:
    if not (key and key.isascii() and key.isprintable()):  # it has to fit in an HTTP header
        raise LaunchError(f"{source} must hold the key alone, as one line of ASCII")
    return key
