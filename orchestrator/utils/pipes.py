"""This module waits on a pipe without sleeping through a signal."""

import math
import time
from multiprocessing.connection import Connection

# Python runs handlers between calls, so a signal that comes just before a wait, or to another thread, does not end it.
_SIGNAL_CHECK_S = 0.5


def readable(pipe: Connection, timeout_s: float | None = None) -> bool:
    """Returns whether a message, or the end of the pipe, comes in time. With no timeout, it waits until one does."""
    deadline = math.inf if timeout_s is None else time.monotonic() + timeout_s
    while not pipe.poll(max(0.0, min(deadline - time.monotonic(), _SIGNAL_CHECK_S))):
        if time.monotonic() >= deadline:
            return False
    return True
