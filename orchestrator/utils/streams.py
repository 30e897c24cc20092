"""A launch goes on when nobody reads its messages any more, as after a pipe's reader or a terminal has gone."""

import os
import sys
from contextlib import suppress
from typing import Any, TextIO, cast


class _LossyStream:
    """This stream drops the text that the one beneath it cannot take."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError, ValueError):  # A closed file raises the latter.
            if self._stream:
                self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError, ValueError):
            if self._stream:
                self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def lossy_stderr() -> TextIO:
    """Returns a stderr on which no write fails."""
    return cast(TextIO, _LossyStream(sys.stderr))


def protect_standard_streams() -> None:
    """Makes this process's stderr lossy, and fills any closed standard descriptor, which a socket would else take."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stderr = lossy_stderr()
