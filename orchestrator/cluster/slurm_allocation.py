"""These functions describe the Slurm job that this process is in, if any."""

import os
import signal
import socket
import subprocess

from kimi_launch.orchestrator.utils.addresses import address_towards
from kimi_launch.workers.spec.errors import LaunchError

# For an srun whose one task a node gets all that the job holds there, whatever else it runs.
WHOLE_NODE_STEP = ("--ntasks-per-node=1", "--overlap", "--whole", "--cpu-bind=none", "--export=ALL", "--mpi=none")
# srun would read these as the step's own request. The first is the whole job's count, which no one node has. A count
# of CPUs overrides --whole, and could leave the step with no cores on some GPUs' NUMA node.
NOT_FOR_STEPS = (
    "SLURM_GPUS",
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
)

# Slurm may send these to every process of a job. They start a drain, which all but the launcher must outlast.
DRAIN_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_ANSWER_TIMEOUT_S = 60


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or None


def restart_count() -> int:
    """Returns how many times the job has been requeued."""
    count = os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def node_name() -> str:
    """Returns Slurm's name for this node, which need not be its host name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def require_nodes(needed: int) -> None:
    held = os.environ.get("SLURM_JOB_NUM_NODES", "")
    if held.isdecimal() and int(held) < needed:
        raise LaunchError(_too_small(needed, int(held)))


def other_nodes(needed: int) -> list[str]:
    """Returns the nodes that make up `needed` together with this one."""
    names = _ask("scontrol", "show", "hostnames").split()
    if len(names) < needed:
        raise LaunchError(_too_small(needed, len(names)))
    own = next((name for name in (node_name(), node_name().partition(".")[0]) if name in names), None)
    if own is None:
        raise LaunchError(
            f"this machine, {node_name()}, is not a node of job {job_id()}; "
            "run this on one of them, as with `srun --overlap --nodes=1 --ntasks=1 kimi-launch ...`"
        )
    return [name for name in names if name != own][: needed - 1]


def address_facing(node: str) -> str:
    """Returns this machine's address on the network over which Slurm reaches `node`."""
    listed = _ask("sinfo", "--all", "--noheader", "--Node", f"--nodes={node}", "--format=%o").split()
    return address_towards(listed[0] if listed else node)


def _too_small(needed: int, held: int) -> str:
    return f"this recipe spans {needed} nodes, and job {job_id()} has {held}; ask Slurm for --nodes={needed}"


def _ask(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=_ANSWER_TIMEOUT_S).stdout
    except OSError as error:
        raise LaunchError(
            f"cannot run {command[0]} to find the job's other nodes: {error.strerror}; "
            "start `kimi-launch join RUN_FOLDER` on each yourself, and pass --nodes-started"
        ) from None
    except subprocess.TimeoutExpired:
        raise LaunchError(f"Slurm did not answer {command[0]} within {_ANSWER_TIMEOUT_S} s") from None
    except subprocess.CalledProcessError as error:
        raise LaunchError(f"{command[0]} failed: {' '.join(error.stderr.split())}") from None
