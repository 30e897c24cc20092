"""This module writes the request log: one line of JSON for each request, in files that rotate."""

import logging
import os
import threading
from collections import deque
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from kimi_launch.orchestrator.monitoring.request_record import RequestRecord

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 64 * 2**20  # A file is rotated once it has this many.
OLDER_FILES = 4
MAX_WAITING_LINES = 2**15
WRITE_INTERVAL_S = 0.25
CLOSE_TIMEOUT_S = 2.0


class RequestLog:
    """The log's own thread does all that touches the disk. Lines that it cannot write are dropped and counted.

    `logging`'s rotating handler is not used, since on a full disk it leaves half a line and prints a traceback for
    each record.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines: deque[bytes] = deque()
        self._num_refused = self._num_unwritten = 0  # Each has one thread that adds to it.
        self._failing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, name="request-log", daemon=True)
        self._thread.start()

    @property
    def num_dropped(self) -> int:
        return self._num_refused + self._num_unwritten

    def add(self, record: RequestRecord) -> None:
        if len(self._lines) < MAX_WAITING_LINES:
            self._lines.append(_line(record))
        else:
            self._num_refused += 1

    def close(self) -> None:
        """Writes the last lines, unless the disk hangs."""
        self._closing.set()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _keep_writing(self) -> None:
        closing = False
        while not closing:
            closing = self._closing.wait(WRITE_INTERVAL_S)
            if lines := [self._lines.popleft() for _ in range(len(self._lines))]:
                self._write(lines)

    def _write(self, lines: list[bytes]) -> None:
        try:
            if self._path.exists() and self._path.stat().st_size >= MAX_FILE_BYTES:
                _rotate(self._path)
            _append(self._path, b"".join(lines))
        except OSError as error:
            self._num_unwritten += len(lines)
            if not self._failing:
                logger.warning("cannot write %s: %s; requests go unlogged meanwhile", self._path, error.strerror)
            self._failing = True
        else:
            self._failing = False


def _line(record: RequestRecord) -> bytes:
    error = {"status": record.error_status, "code": record.error_code, "param": record.error_param}
    times = {name: getattr(record, name) for name in ("prepare_s", "queue_s", "first_token_s", "total_s")}
    fields = {
        "time": datetime.fromtimestamp(record.arrived_at, UTC).isoformat(timespec="milliseconds"),
        "request_id": record.request_id,
        "trace_id": record.trace_id,
        "key_name": record.key_name,
        "method": record.method,
        "route": record.route,
        "stream": record.stream,
        "status": record.status,
        "client_left": record.client_left,
        "error": error if record.error_status else None,
        "finish_reasons": record.finish_reasons,
        "prompt_tokens": record.prompt_tokens,
        "cached_tokens": record.cached_tokens,
        "output_tokens": record.output_tokens,
        **{name: seconds and round(seconds, 6) for name, seconds in times.items()},
    }
    return msgspec.json.encode(fields) + b"\n"


def _rotate(path: Path) -> None:
    paths = [path, *(path.with_name(f"{path.name}.{age}") for age in range(1, OLDER_FILES + 1))]
    for age in reversed(range(OLDER_FILES)):
        if paths[age].exists():
            paths[age].replace(paths[age + 1])


def _append(path: Path, data: bytes) -> None:
    """Writes all of `data` or none. The file is opened anew each time, so it may be moved or deleted at any moment."""
    with path.open("a+b", buffering=0) as file:
        size = file.tell()
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # An earlier launch was killed while it wrote.
            data = b"\n" + data
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise
