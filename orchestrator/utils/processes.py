"""These functions make sure that the processes we start also end."""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
KILL_TIMEOUT_S = 30  # a process with much GPU memory takes seconds to go

_libc = ctypes.CDLL(None)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    """Inherits descendants whose parents die. In a container, nothing else may be there to reap them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def let_session_trace() -> None:
    """Under Yama only an ancestor may read a process's stacks. This admits whatever the session's leader starts."""
    _prctl(_PR_SET_PTRACER, os.getsid(0))


def end_own_session() -> None:
    """Kills and reaps the rest of this session. Its leader calls this, having adopted its orphans, as it exits."""
    end_session(os.getpid())
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def has_exited(process: psutil.Process) -> bool:
    """Checks the threads too, since a killed process shows as a zombie as soon as its first thread has gone."""
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1


def session_members(session: int) -> list[psutil.Process]:
    """Returns the processes of a session, other than the caller, that have not yet exited."""
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid != os.getpid() and os.getsid(pid) == session:
                process = psutil.Process(pid)
                if not has_exited(process):
                    members.append(process)
    return members


def end_session(session: int) -> None:
    """Kills a session that we started. Unlike a process tree, it keeps hold of orphans."""
    kill_until_gone(lambda: session_members(session))


def kill_until_gone(survivors: Callable[[], list[psutil.Process]]) -> None:
    deadline = time.monotonic() + KILL_TIMEOUT_S
    while (members := survivors()) and time.monotonic() < deadline:
        for process in members:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.02)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0)
