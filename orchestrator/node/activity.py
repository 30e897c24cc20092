"""A rank shows signs of progress even where it loads nothing and enters no collective, as in its self-check."""

import logging
import os

Signs = tuple[int, int]  # only a change in them means anything


class Activity(logging.Handler):
    """This logging handler counts a rank's log lines, so that a slow start can be told from a stuck one."""

    def __init__(self) -> None:
        super().__init__()
        self._lines = 0

    def emit(self, record: logging.LogRecord) -> None:
        self._lines += 1

    def signs(self) -> Signs:
        """Returns the lines logged, and when Triton last began to compile a kernel: it makes a folder for each."""
        try:
            return self._lines, os.stat(os.environ["TRITON_CACHE_DIR"]).st_mtime_ns
        except (KeyError, OSError):
            return self._lines, 0
