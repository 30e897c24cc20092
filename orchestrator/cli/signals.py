"""This module stops a command in good order when a signal arrives."""

import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from kimi_launch.workers.spec.errors import LaunchError

_RETRY_S = 0.01


class _Signalled(BaseException):
    """This exception unwinds whatever the launcher is doing, past any `except Exception`."""


def stop_signals() -> list[signal.Signals]:
    signals = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signals.append(signal.SIGHUP)
    return signals


@contextmanager
def until_signalled() -> Iterator[list[int]]:
    """Ends the block quietly at the first signal, which joins the list. Later ones must not cut the clean-up short.

    A failure that was being cleaned up after is still raised.
    """
    caught: list[int] = []
    signals = stop_signals()

    def unwind(first: int, frame: FrameType | None) -> None:
        if _is_importing(frame):  # An import might swallow the exception, or turn it into an error of its own.
            retry = threading.Timer(_RETRY_S, signal.pthread_kill, (threading.get_ident(), first))
            retry.daemon = True
            retry.start()
            return
        caught.append(first)
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        raise _Signalled

    previous = {number: signal.signal(number, unwind) for number in signals}
    try:
        yield caught
    except _Signalled as signalled:  # they stay ignored, for the moment that this process has left
        if failure := _interrupted_failure(signalled):
            raise failure from None
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is unwind:
                signal.signal(number, handler)


def _is_importing(frame: FrameType | None) -> bool:
    return any(each.f_code.co_filename == "<frozen importlib._bootstrap>" for each, _ in traceback.walk_stack(frame))


def _interrupted_failure(error: BaseException | None) -> LaunchError | None:
    while error is not None and not isinstance(error, LaunchError):
        error = error.__context__
    return error
