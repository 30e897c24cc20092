"""Signs of progress where a rank loads nothing and enters no collective: its self-check, or a lone warm-up."""

import logging
import os

Signs = tuple[int, int]  # only a change in them means anything


class Activity(logging.Handler):
    """Add it to a logger."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = 0

    def emit(self, record: logging.LogRecord) -> None:
        self._lines += 1

    def signs(self) -> Signs:
        """The lines logged, and when Triton last began to compile a kernel: it makes a folder for each."""
        try:
            return self._lines, os.stat(os.environ["TRITON_CACHE_DIR"]).st_mtime_ns
        except (KeyError, OSError):
            return self._lines, 0
