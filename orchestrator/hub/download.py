"""This module downloads one large file so that no interruption loses what has arrived."""

import fcntl
import hashlib
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import httpx

TRIES = 5  # a download fails after this many tries in a row that bring nothing
FIRST_PAUSE_S = 0.5


class DownloadError(Exception):
    """A file could not be downloaded, or arrived damaged."""


@dataclass(frozen=True, kw_only=True)
class Download:
    """This is a resumable download of one file, which reaches `target` only once it is whole and verified."""

    name: str
    url: str
    size: int
    sha256: str | None
    target: Path

    @property
    def partial(self) -> Path:
        return self.target.with_name(f"{self.target.name}.partial")

    def bytes_here(self) -> int:
        with suppress(FileNotFoundError):
            return self.size if self.target.exists() else min(self.partial.stat().st_size, self.size)
        return self.size if self.target.exists() else 0  # it may just have been renamed

    def run(self, http: httpx.Client, stop: threading.Event) -> None:
        """Returns early, with the target absent, once `stop` is set."""
        if self.target.exists():
            return
        # Not in append mode: where locks do nothing, as on some Lustre mounts, two writers then write the same bytes.
        with open(os.open(self.partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_EX)
            if self.target.exists():  # another process had the lock
                self.partial.unlink(missing_ok=True)
                return
            self._fill(file, http, stop)
            if stop.is_set():
                return
            if not self._is_intact(file):
                self.partial.unlink(missing_ok=True)
                raise DownloadError(f"{self.name} did not match its size and checksum, and was removed")
            os.fsync(file.fileno())
            with suppress(FileNotFoundError):  # the other writer was first
                self.partial.replace(self.target)

    def _fill(self, file: BinaryIO, http: httpx.Client, stop: threading.Event) -> None:
        failures = 0
        while (start := file.seek(0, os.SEEK_END)) < self.size and not stop.is_set():
            try:
                self._receive(file, start, http, stop)
                reason = "the answer ended early"
            except httpx.RequestError as error:
                reason = str(error) or type(error).__name__
            except httpx.HTTPStatusError as error:
                reason = f"the server answered {error.response.status_code}"  # its own text has the signed address
                if error.response.status_code not in (408, 429) and not error.response.is_server_error:
                    raise DownloadError(f"{self.name}: {reason}") from None
            failures = 0 if file.seek(0, os.SEEK_END) > start else failures + 1
            if failures == TRIES:
                raise DownloadError(f"{self.name}: {reason}")
            if failures:
                stop.wait(FIRST_PAUSE_S * 2 ** (failures - 1))

    def _receive(self, file: BinaryIO, start: int, http: httpx.Client, stop: threading.Event) -> None:
        headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
        with http.stream("GET", self.url, headers=headers) as response:
            response.raise_for_status()
            file.seek(start if response.status_code == 206 else 0)  # a server may ignore the range
            for chunk in response.iter_bytes():
                file.write(chunk)
                file.flush()
                if stop.is_set() or file.tell() > self.size:
                    return

    def _is_intact(self, file: BinaryIO) -> bool:
        if file.seek(0, os.SEEK_END) != self.size:
            return False
        file.seek(0)
        digest = hashlib.sha256()
        while self.sha256 and (chunk := file.read(2**23)):
            digest.update(chunk)
        return self.sha256 in (None, digest.hexdigest())
