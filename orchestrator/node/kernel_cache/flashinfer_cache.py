"""This module keeps checksums of what FlashInfer has compiled.

FlashInfer compiles again if an object is absent or does not load, but would run one that is garbled and still loads.
"""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger(__name__)


def record_checksums(folder: Path) -> None:
    """Call this once the ranks have started, and so have used the objects."""
    for path in _objects(folder):
        with suppress(OSError):
            _checksum_file(path).write_bytes(_checksum(path))


def discard_damaged(folder: Path) -> None:
    """Removes objects that fail their checksums. One with none stays: another launch may have just compiled it."""
    for path in _objects(folder):
        with suppress(OSError):
            if _checksum_file(path).read_bytes() != _checksum(path):
                logger.warning("%s is damaged, and will be compiled again", path)
                path.unlink()
                _checksum_file(path).unlink()


def _objects(folder: Path) -> Iterator[Path]:
    with suppress(OSError):  # FlashInfer, in another launch, may remove a stale module under the walk
        yield from (path for path in folder.rglob("*") if path.suffix in (".o", ".so"))


def _checksum_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
