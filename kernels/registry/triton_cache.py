"""Under this cache manager for Triton, a damaged or unwritable cache costs only a recompile.

Triton's own trusts whatever it reads: a cut cubin fails like a faulty kernel, a garbled one may run, and a cut launcher
kills the process. This one keeps each file in a folder named for its checksum, as `KEY/SHA256/NAME`. Ranks that compile
the same kernel at once therefore never pair one's file with another's checksum, even over NFS.
"""

import atexit
import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import CacheManager, FileCacheManager

logger = logging.getLogger(__name__)


class CheckedCache(CacheManager):  # type: ignore[misc]
    """This object is the cache of one compilation. Triton makes it when `TRITON_CACHE_MANAGER` names this class."""

    def __new__(cls, key: str, override: bool = False, dump: bool = False) -> Any:
        if override or dump:  # these folders are for people to read and edit
            return FileCacheManager(key, override, dump)
        return super().__new__(cls)

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        self._folder = Path(knobs.cache.dir, key)
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)  # the controller takes this for a sign of progress

    def get_file(self, filename: str) -> str | None:
        return next(map(str, self._intact_copies(filename)), None)

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        name = Path(_checksum(content), filename)
        try:
            return str(_store(self._folder / name, content))
        except OSError as error:
            return str(_store(_spare_folder(self._folder.parent, error.strerror) / name, content))

    def get_group(self, filename: str) -> dict[str, str] | None:
        for listing in self._intact_copies(f"{filename}.group"):
            with suppress(OSError):
                paths = {name: self._folder / place for name, place in json.loads(listing.read_bytes()).items()}
                if all(map(_is_intact, paths.values())):
                    return {name: str(path) for name, path in paths.items()}
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        places = {name: "/".join(Path(path).parts[-2:]) for name, path in group.items()}
        self.put(json.dumps(places), f"{filename}.group")

    def _intact_copies(self, filename: str) -> Iterator[Path]:
        try:
            return filter(_is_intact, [folder / filename for folder in self._folder.iterdir()])
        except OSError:
            return iter(())


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _is_intact(path: Path) -> bool:
    """Returns whether the file matches its checksum, and removes it if it is damaged."""
    try:
        if _checksum(path.read_bytes()) == path.parent.name:
            return True
        logger.warning("%s is damaged, and will be compiled again", path)
        path.unlink()
    except OSError:
        pass
    return False


def _store(path: Path, content: bytes) -> Path:
    if not _is_intact(path):  # replacing a good file would take it from under a reader on another node
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(content)
            draft.replace(path)
    return path


@cache
def _spare_folder(unwritable: Path, reason: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="kimi-launch-triton-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    logger.warning("cannot write to %s (%s), so new kernels go to %s and will not be kept", unwritable, reason, folder)
    return folder
