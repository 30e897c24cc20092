"""A real two-node Slurm, n1 and n2, inside network and PID namespaces of its own.

Its daemons authenticate nobody and listen on every address, so they must never run outside those namespaces.
"""

import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.deployments.networks import network_of
from tests.support.needs import skip_or_fail

PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"])
_UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
_PROGRAMS = ("slurmctld", "slurmd", "sbatch", "srun", "unshare", "nsenter", "ip")
_UNFINISHED = {"PENDING", "CONFIGURING", "RUNNING", "COMPLETING"}

_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/ctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
GresTypes=gpu
KillWait=30
NodeName=n[1-2] NodeAddr=127.0.0.1,127.0.0.1 Port=[17001-17002] CPUs=8 RealMemory=8000 Gres=gpu:8
PartitionName=batch Nodes=ALL Default=YES
"""

# Process 1 reaps orphans, and takes the namespace with it when its stdin closes: even if pytest is killed.
_INIT = """\
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, Slurm's clients resolve no address and hang
slurmctld -D >ctld.log 2>&1 &
slurmd -D -N n1 >n1.log 2>&1 &
slurmd -D -N n2 >n2.log 2>&1 &
echo started
read -r
"""


def until(condition, timeout, describe):
    """The first true value of `condition()`. `describe()` gives the message if there is none in time."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, describe()
        time.sleep(0.2)
    return value


class Slurm:
    """Each node has 8 CPUs, 8000 MB and 8 pretend GPUs. Files are shared with the host; process ids are not."""

    def __init__(self, folder, env, init):
        self.folder, self.env, self._init = folder, env, init

    def command(self, *words, cwd=None):
        """The command line that runs `words` inside. Start it with `self.env`."""
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--pid", "--mount", f"--wd={cwd or self.folder}"]
        return [*enter, "--", *map(str, words)]

    def run(self, *words, cwd=None, env=None, check=True, timeout=120, input=""):
        command, env = self.command(*words, cwd=cwd), self.env | (env or {})
        done = subprocess.run(command, env=env, input=input, capture_output=True, text=True, timeout=timeout)
        assert not check or done.returncode == 0, f"{words} exited {done.returncode}:\n{done.stdout}{done.stderr}"
        return done

    def submit(self, *words, **options):
        """Give `words` to sbatch, and return the job's id."""
        return self.run("sbatch", "--parsable", *words, **options).stdout.strip()

    def job(self, job_id):
        """What scontrol shows, such as JobState, ExitCode ("3:0") and NodeList."""
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job_id).stdout))

    def finished(self, job_id):
        job = self.job(job_id)
        return None if job["JobState"] in _UNFINISHED else job

    def wait(self, job_id, timeout=300):
        """`job(job_id)`, once it has ended."""
        return until(lambda: self.finished(job_id), timeout, lambda: f"still going: {self.job(job_id)}")

    def start_again(self, job_id, *changes, timeout=120):
        """Waits for the job to be requeued, and spares it the two minutes for which Slurm would hold it back."""
        until(lambda: self.job(job_id)["JobState"] == "PENDING", timeout, lambda: f"not requeued: {self.job(job_id)}")
        time.sleep(1)  # a node refuses a run whose credential is of the second in which it revoked the last one's
        self.run("scontrol", "update", f"JobId={job_id}", "StartTime=now", *changes)

    def processes(self):
        """The command lines of all that jobs have started or left behind, by their process ids on the host."""
        found = {}
        for process in self._init.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.name() not in ("slurmctld", "slurmscriptd", "slurmd") and (words := process.cmdline()):
                    found[process.pid] = " ".join(words)
        return found

    def network(self):
        return network_of(self._init.pid)


def _require_slurm():
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=PATH)]:
        skip_or_fail(f"needs {', '.join(missing)} (Debian's slurmctld, slurmd, slurm-client and iproute2)")
    if os.geteuid() != 0 or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        skip_or_fail("needs root, with the right to make network and PID namespaces for a private Slurm")


def _configure(folder):
    for name in ("state", "n1", "n2"):
        (folder / name).mkdir(parents=True)
    for index in range(8):
        (folder / f"gpu{index}").symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))


@contextmanager
def two_node_slurm(folder):
    """Start a cluster that keeps its state and logs in `folder`. Leaving ends every process in it."""
    _require_slurm()
    _configure(folder)
    env = {key: value for key, value in os.environ.items() if not key.startswith(("SLURM", "SBATCH_", "SRUN_"))}
    env |= {"PATH": PATH, "SLURM_CONF": str(folder / "slurm.conf")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*_UNSHARE, "bash", "-c", _INIT], cwd=folder, env=env, **pipes) as holder:
        assert holder.stdout.readline(), "the cluster's namespaces could not be set up"
        slurm = Slurm(folder, env, psutil.Process(holder.pid).children()[0])
        until(
            lambda: slurm.run("sinfo", "-hN", "-o", "%t", check=False).stdout.split() == ["idle", "idle"],
            60,
            lambda: "\n".join(log.read_text() for log in folder.glob("*.log")),
        )
        yield slurm
