"""In a Slurm job, the launcher runs `kimi-launch join` on each of the other nodes as a job step."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from kimi_launch.orchestrator.cluster.ray_env import importable
from kimi_launch.orchestrator.cluster.run_folder import RunFolder
from kimi_launch.orchestrator.cluster.slurm_allocation import NOT_FOR_STEPS, WHOLE_NODE_STEP
from kimi_launch.orchestrator.utils.processes import end_session, session_members

_SRUN = ("srun", "--nodes=1", "--ntasks=1", "--job-name=kimi-launch-join", "--input=none", *WHOLE_NODE_STEP)
# srun answers SIGTERM by killing its step, which would take ranks away from requests that are draining, and it cannot
# be told not to. Where Slurm signals a job's whole process tree, a shell that exits at once keeps srun out of that
# tree. The step itself stays Slurm's to end, and srun ends with it.
_ORPHANED = ("/bin/sh", "-c", '"$@" &', "sh")
_LEAVE_TIMEOUT_S = 10  # a join notices within a second that the head has gone
_KILL_TIMEOUT_S = 2


class JoinSteps:
    """This class starts one `srun` step for each node, notices those that end, and cleans up after them."""

    def __init__(self, run_folder: RunFolder) -> None:
        self._run_folder = run_folder
        self._sessions: dict[str, int] = {}  # each node's srun session, until it is seen to have ended
        self._ended: list[str] = []
        self._earlier_bytes: dict[str, int] = {}  # what earlier runs had left in each node's log

    def start(self, nodes: Sequence[str], head: str, token: str) -> None:
        join = [sys.executable, "-P", "-m", "kimi_launch", "join", head]
        environment = {name: value for name, value in os.environ.items() if name not in NOT_FOR_STEPS}
        environment["RAY_AUTH_TOKEN"] = token
        for node in nodes:
            with self._run_folder.node_log(node).open("ab") as log:
                self._earlier_bytes[node] = log.tell()
                with subprocess.Popen(
                    [*_ORPHANED, *_SRUN, f"--nodelist={node}", *join],
                    env=importable(environment),
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                ) as shell:
                    self._sessions[node] = shell.pid

    def failures(self) -> dict[str, str]:
        """Returns the last message in the log of each node whose step has ended."""
        self._note_endings()
        return {node: self._last_message(node) for node in self._ended}

    def close(self) -> None:
        """Waits for the steps to leave, and ends any that do not. Call this once the head has gone."""
        self._wait(_LEAVE_TIMEOUT_S)
        for session in self._sessions.values():
            for process in session_members(session):
                with suppress(psutil.Error):
                    process.terminate()
        self._wait(_KILL_TIMEOUT_S)
        for session in self._sessions.values():
            end_session(session)

    def _wait(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        self._note_endings()
        while self._sessions and time.monotonic() < deadline:
            time.sleep(0.1)
            self._note_endings()

    def _note_endings(self) -> None:
        for node, session in list(self._sessions.items()):
            if not session_members(session):
                del self._sessions[node]
                self._ended.append(node)

    def _last_message(self, node: str) -> str:
        written = self._run_folder.node_log(node).read_bytes()[self._earlier_bytes[node] :]
        lines = written.decode(errors="replace").strip().splitlines()
        ours = [line.removeprefix("kimi-launch: ") for line in lines if line.startswith("kimi-launch: ")]
        return (ours or lines or ["srun ended without a word"])[-1]
