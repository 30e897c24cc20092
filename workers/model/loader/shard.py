"""Reads from a shard leave nothing in the page cache, where it would count against the job and a GB200's memory."""

import errno
import fcntl
import mmap
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from kimi_launch.workers.model.loader.plan import whole_pages
from kimi_launch.workers.spec.errors import LaunchError


class ShardFile:
    """A shard file is one open safetensors file, which several threads may read at once.

    It uses O_DIRECT until the file system refuses that.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._direct = path, False
        with self._naming_errors():
            self._file = path.open("rb", buffering=0)
        _advise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # read-ahead would fetch other ranks' blocks
        with suppress(OSError):
            self._set_direct(direct=True)

    def read_into(self, pages: memoryview, offset: int, size: int) -> None:
        """Reads at least `size` bytes into `pages`. Both that buffer and `offset` are aligned to pages."""
        done = 0
        with self._naming_errors():
            while done < size:
                if not (count := self._read(pages[done:], offset + done)):
                    raise LaunchError(f"shard {self._path} was cut off during the load; fetch it again")
                done += count
        _advise(self._file.fileno(), offset, whole_pages(size), os.POSIX_FADV_DONTNEED)

    def close(self) -> None:
        self._file.close()

    def _read(self, buffer: memoryview, offset: int) -> int:
        was_direct = self._direct
        try:
            return os.preadv(self._file.fileno(), [buffer], offset)
        except OSError as error:  # some file systems take the flag, and then refuse the read
            if error.errno != errno.EINVAL or not was_direct:
                raise
        self._set_direct(direct=False)
        return os.preadv(self._file.fileno(), [buffer], offset)

    def _set_direct(self, *, direct: bool) -> None:
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_DIRECT if direct else 0)
        self._direct = direct

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LaunchError(
                f"shard {self._path} cannot be read: {error.strerror}; check the file system on that node"
            ) from None


def read_range(path: Path, offset: int, size: int) -> bytearray:
    """Reads a few bytes that are needed apart from the node's stream."""
    skipped = offset % mmap.PAGESIZE
    pages = memoryview(mmap.mmap(-1, whole_pages(skipped + size)))
    with closing(ShardFile(path)) as shard:
        shard.read_into(pages, offset - skipped, skipped + size)
    return bytearray(pages[skipped : skipped + size])


def drop_from_page_cache(path: Path) -> None:
    with suppress(OSError), path.open("rb", buffering=0) as file:
        _advise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _advise(descriptor: int, offset: int, size: int, advice: int) -> None:
    with suppress(OSError):  # a file system that takes no advice can still be read
        os.posix_fadvise(descriptor, offset, size, advice)
