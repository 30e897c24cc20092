"""`kimi-launch join` adds this machine to a launch as one of its nodes, for as long as the launch lasts."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from kimi_launch.orchestrator.cluster import slurm_allocation
from kimi_launch.orchestrator.cluster.protocol import Failed, JoinArgs, Ready
from kimi_launch.orchestrator.cluster.ray_env import importable, make_scratch, private_environment
from kimi_launch.orchestrator.cluster.run_folder import RunFolder
from kimi_launch.orchestrator.utils.addresses import (
    address_towards,
    host_and_port,
    own_address,
    silence_at,
    split_address,
)
from kimi_launch.orchestrator.utils.api_key import read_api_key, sendable
from kimi_launch.orchestrator.utils.pipes import readable
from kimi_launch.orchestrator.utils.processes import end_session
from kimi_launch.orchestrator.utils.proxy import bypassing_proxy
from kimi_launch.workers.spec.errors import LaunchError

_MODULE = "kimi_launch.orchestrator.node.daemon"
_POLL_S = 0.2
_LEAVE_TIMEOUT_S = 10

Head = tuple[str, int]
Say = Callable[[str], None]


def join_address(head: Head, token_file: Path | None, node_address: str | None, say: Say) -> None:
    token = _token(token_file)
    if problem := silence_at(head):
        raise LaunchError(f"no launch answers at {host_and_port(*head)}: {problem}; use the line that it printed")
    _serve_as_node(head, token, node_address, say)


def join_folder(path: Path, node_address: str | None, timeout_s: float, say: Say) -> None:
    """Joins the launch that uses this run folder. The launch need not have started, nor the folder exist."""
    folder = RunFolder(path.absolute())
    earlier_ending = folder.ended_at()
    deadline = time.monotonic() + timeout_s
    say(f"waiting for a launch in {folder.path}")
    try:
        # An address that does not answer may be that of an earlier launch, which was killed.
        while (head := split_address(folder.head_address() or "")) is None or (problem := silence_at(head)):
            if folder.ended_at() not in (None, earlier_ending):
                say("the launch has ended")
                return
            if time.monotonic() > deadline:
                seen = f"{host_and_port(*head)} does not answer: {problem}" if head else "it names no head"
                raise LaunchError(f"found no launch in {folder.path} within {timeout_s:g} s; {seen}")
            time.sleep(_POLL_S)
        _serve_as_node(head, _token(folder.ray_token), node_address, say)
    except LaunchError as error:
        folder.report_join_failure(slurm_allocation.node_name(), str(error))
        raise


def _token(token_file: Path | None) -> str:
    if token_file is not None:
        return read_api_key(token_file, "the token file")
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return sendable(token.strip(), "RAY_AUTH_TOKEN")
    if path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return read_api_key(path, "RAY_AUTH_TOKEN_PATH")
    raise LaunchError("joining needs the launch's token: pass --token-file, or set RAY_AUTH_TOKEN")


def _serve_as_node(head: Head, token: str, node_address: str | None, say: Say) -> None:
    """Runs the daemon. Whichever of this process and that child is killed, the other ends the rest."""
    address = address_towards(head[0]) if node_address is None else own_address(node_address)
    name = slurm_allocation.node_name()
    with ExitStack() as stack:
        scratch = make_scratch()
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        pipe, far_end = multiprocessing.Pipe()
        with far_end:
            child = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", _MODULE, str(far_end.fileno())],
                env=importable(bypassing_proxy(private_environment(scratch, token), address, head[0])),
                stdin=subprocess.DEVNULL,
                pass_fds=(far_end.fileno(),),
                start_new_session=True,
            )
        stack.callback(_end, child)
        stack.enter_context(pipe)
        try:
            pipe.send(JoinArgs(head=head, address=address, name=name, scratch=scratch))
            while readable(pipe) and isinstance(event := pipe.recv(), Ready):
                if slurm_allocation.job_id():  # Slurm signals every process, and the head has requests to finish
                    for number in slurm_allocation.DRAIN_SIGNALS:
                        signal.signal(number, signal.SIG_IGN)
                say(f"joined {host_and_port(*head)} as {name} ({address})")
        except (EOFError, OSError):
            event = Failed(f"the process that held this node's Ray (pid {child.pid}) has died")
    if isinstance(event, Failed):
        raise LaunchError(event.reason)
    say("the launch has ended")


def _end(child: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        child.wait(_LEAVE_TIMEOUT_S)
    end_session(child.pid)
    child.wait()
