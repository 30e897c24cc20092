"""The Slurm job steps that run `kimi-launch join` on an allocation's other nodes."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from kimi_launch.orchestrator.cluster.processes import end_session
from kimi_launch.orchestrator.cluster.ray_settings import importable
from kimi_launch.orchestrator.cluster.run_folder import RunFolder
from kimi_launch.workers.spec.errors import LaunchError

_SRUN = (
    *("srun", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--job-name=kimi-launch-join"),
    *("--overlap", "--whole", "--cpu-bind=none"),  # all that the job holds there, whatever else it runs
    *("--export=ALL", "--input=none", "--mpi=none"),
)
_LEAVE_TIMEOUT_S = 10  # a join notices within a second that the head has gone


class JoinSteps:
    def __init__(self, run_folder: RunFolder) -> None:
        self._run_folder = run_folder
        self._sruns: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, nodes: Sequence[str], head: str, token: str) -> None:
        join = [sys.executable, "-P", "-m", "kimi_launch", "join", head]
        for node in nodes:
            with self._run_folder.node_log(node).open("wb") as log:
                try:
                    self._sruns[node] = subprocess.Popen(
                        [*_SRUN, f"--nodelist={node}", *join],
                        env=importable({**os.environ, "RAY_AUTH_TOKEN": token}),
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,
                    )
                except OSError as error:
                    raise LaunchError(f"cannot run srun to start node {node}: {error.strerror}") from None

    def failures(self) -> dict[str, str]:
        """The last words of each node whose step has ended."""
        return {node: self._last_words(node) for node, srun in self._sruns.items() if srun.poll() is not None}

    def close(self) -> None:
        """For when the head has gone."""
        deadline = time.monotonic() + _LEAVE_TIMEOUT_S
        for srun in self._sruns.values():
            with suppress(subprocess.TimeoutExpired):
                srun.wait(max(0.0, deadline - time.monotonic()))
            srun.terminate()  # on which srun kills its step
            with suppress(subprocess.TimeoutExpired):
                srun.wait(1)
            end_session(srun.pid)
            srun.wait()

    def _last_words(self, node: str) -> str:
        lines = self._run_folder.node_log(node).read_text(errors="replace").strip().splitlines()
        ours = [line.removeprefix("kimi-launch: ") for line in lines if line.startswith("kimi-launch: ")]
        return (ours or lines or [f"srun exited with status {self._sruns[node].returncode}"])[-1]
