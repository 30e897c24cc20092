"""These functions submit jobs to this machine's Slurm, and ask it about them."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kimi_launch.orchestrator.slurm.resources import Options
from kimi_launch.workers.spec.errors import LaunchError

_QUERY_TIMEOUT_S = 15
# By default Slurm accepts a job that is over a limit, and leaves it in the queue until someone changes the limit.
_LASTING_REASONS = re.compile(r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|(Assoc|QOS)Max\w+Per(Job|Node)\w*")


class Queued(NamedTuple):
    """This is what Slurm says of a job that has been submitted."""

    log: Path  # a directive or the site may have moved it
    obstacle: str | None  # Slurm's reason for not starting the job, if waiting will not remove it


def has_segments() -> bool:
    """Returns whether sbatch has `--segment`. One without the option stops at it, and prints no version."""
    return "--segment" in _query("sbatch", "--help") or _query("sbatch", "--segment=1", "--version").startswith("slurm")


def kill_wait_s() -> int | None:
    """Returns the seconds that this cluster leaves between SIGTERM and SIGKILL, if it can be asked."""
    match = re.search(r"^KillWait\s*= ([0-9]+) sec", _query("scontrol", "show", "config"), re.MULTILINE)
    return int(match[1]) if match else None


def submit(script: str, insisted: Options) -> tuple[str, list[str]]:
    """Returns the job's id and sbatch's warnings. `insisted` outranks SBATCH_* variables, as directives do not."""
    command = ["sbatch", "--parsable", *(f"--{name}={value}" for name, value in insisted.items())]
    try:
        done = subprocess.run(command, input=script, capture_output=True, encoding="utf-8", errors="replace")
    except FileNotFoundError:
        raise LaunchError(
            "sbatch is not on PATH; run this on a login node, or drop --submit to print the job"
        ) from None
    except OSError as error:
        raise LaunchError(f"cannot run sbatch: {error.strerror}") from None
    remarks = [line.strip() for line in done.stderr.splitlines() if line.strip()]
    if done.returncode:
        reasons = "; ".join(re.sub(r"^sbatch: (error: )?", "", line) for line in remarks)
        raise LaunchError(f"sbatch rejected the job: {reasons or f'exit status {done.returncode}'}")
    # A site's wrapper may print a banner, or drop --parsable.
    if not (match := re.search(r"^(?:Submitted batch job )?([0-9]+)(?:;\S+)?$", done.stdout, re.MULTILINE)):
        raise LaunchError(f"sbatch gave no job id, so look in squeue: {' '.join([*done.stdout.split(), *remarks])}")
    return match[1], remarks


def look_up(job_id: str) -> Queued:
    description = _query("scontrol", "show", "job", job_id)
    log = re.search(r"^\s*StdOut=(.+)$", description, re.MULTILINE)
    reason = re.search(r"^\s*JobState=PENDING Reason=(\w+)", description, re.MULTILINE)
    obstacle = reason[1] if reason and _LASTING_REASONS.fullmatch(reason[1]) else None
    return Queued(Path(log[1] if log else f"slurm-{job_id}.out").absolute(), obstacle)


def require_writable(run_folder: Path) -> None:
    """Refuses a run folder that cannot be written now, and not after hours in the queue. It makes nothing."""
    existing = next(path for path in (run_folder, *run_folder.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):
        fault = "is not a folder"
    elif not os.access(existing, os.W_OK | os.X_OK):
        fault = "is not writable"
    else:
        return
    raise LaunchError(f"cannot write the run folder: {str(existing)!r} {fault}; choose another with --run-dir")


def _query(*command: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        return os.fsdecode(
            subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_QUERY_TIMEOUT_S).stdout
        )
    return ""
