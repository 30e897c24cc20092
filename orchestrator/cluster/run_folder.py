"""A launch leaves its recipe, endpoint and logs in a run folder."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import yaml

from kimi_launch.orchestrator.cluster.slurm_allocation import job_id, restart_count
from kimi_launch.workers.spec.errors import LaunchError


class DeploymentFailed(LaunchError):
    """The controller or a rank has failed, and the logs have more to say about it."""


@dataclass(frozen=True)
class JobRun:
    """This is one run of a Slurm job, which has another each time that it is requeued."""

    job_id: str
    restart_count: int
    port: int


@dataclass(frozen=True)
class RunFolder:
    """This class names the files of a run folder, and writes those by which other nodes find the launch."""

    path: Path

    @property
    def controller_log(self) -> Path:
        return self.path / "controller.log"

    @property
    def request_log(self) -> Path:
        return self.path / "requests.jsonl"

    @property
    def ray_logs(self) -> Path:
        return self.path / "ray-logs"

    @property
    def endpoint(self) -> Path:
        return self.path / "endpoint.json"

    @property
    def api_key(self) -> Path:
        return self.path / "api_key"

    @property
    def ca_file(self) -> Path:
        return self.path / "ca.pem"

    @property
    def profiles(self) -> Path:
        return self.path / "profiles"

    @property
    def ray_token(self) -> Path:
        return self.path / "ray_token"

    def stacks(self, number: int, instance: int | None = None) -> Path:
        return self.path / (f"stacks-{number}.txt" if instance is None else f"stacks-{number}-instance-{instance}.txt")

    def node_log(self, node: str) -> Path:
        return self.path / f"node-{node}.log"

    def rank_log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def keep_ray_logs(self, scratch: Path) -> None:
        """Copies a private Ray's own logs out of the folder that is about to go."""
        with suppress(OSError):
            shutil.copytree(scratch / "session_latest" / "logs", self.ray_logs, dirs_exist_ok=True)

    def begin(self, recipe: Mapping[str, Any], report: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for name in ("endpoint.json", "head", "ended", "node-*.failed"):  # these are left from an earlier run
            for stale in self.path.glob(name):
                stale.unlink(missing_ok=True)
        (self.path / "preflight.json").write_text(report + "\n")
        (self.path / "recipe.yaml").write_text(yaml.safe_dump(dict(recipe), sort_keys=False))

    def write_endpoint(self, **fields: object) -> None:
        publish(self.endpoint, json.dumps(fields, indent=2) + "\n")

    def withdraw_endpoint(self, launcher_pid: int) -> None:
        """Removes the endpoint, unless a later launch has taken the folder over and written its own."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            if json.loads(self.endpoint.read_bytes())["pid"] == launcher_pid:
                self.endpoint.unlink()

    def record_run(self, port: int) -> None:
        """Leaves what this Slurm job's next run needs. Outside a job it does nothing."""
        if job := job_id():
            publish(self.path / "job.json", json.dumps(asdict(JobRun(job, restart_count(), port))) + "\n")

    def earlier_run(self) -> JobRun | None:
        """Returns the run that last used the folder, if that was this Slurm job before it was requeued."""
        with suppress(OSError, ValueError, TypeError):
            run = JobRun(**json.loads((self.path / "job.json").read_bytes()))
            if run.job_id == job_id() and run.restart_count < restart_count() and run.port in range(1, 2**16):
                return run
        return None

    def invite(self, head: str, token: str) -> None:
        """Leaves what `kimi-launch join RUN_FOLDER` waits for."""
        publish(self.ray_token, token, mode=0o600)
        publish(self.path / "head", head)

    def withdraw_invitation(self) -> None:
        with suppress(OSError):
            (self.path / "head").unlink(missing_ok=True)
            self.ray_token.unlink(missing_ok=True)
            (self.path / "ended").touch()

    def head_address(self) -> str | None:
        with suppress(OSError):
            os.listdir(self.path)  # or NFS may go on remembering that the file was absent
            if self.earlier_run() is None:  # that run's head may still answer, from a node that Slurm has lost
                return (self.path / "head").read_text(errors="replace")
        return None

    def ended_at(self) -> int | None:
        with suppress(OSError):
            return (self.path / "ended").stat().st_mtime_ns
        return None

    def report_join_failure(self, node: str, reason: str) -> None:
        with suppress(LaunchError):
            publish(self.path / f"node-{quote(node, safe='')}.failed", reason)

    def join_failures(self) -> dict[str, str]:
        notes = sorted(self.path.glob("node-*.failed"))
        return {unquote(note.stem.removeprefix("node-")): note.read_text(errors="replace") for note in notes}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Gives a failure to write this file of a run folder as one line."""
    try:
        yield
    except OSError as error:
        raise LaunchError(
            f"cannot write {path}: {error.strerror}; make room there, or choose another folder with --run-dir"
        ) from None


def open_log(path: Path) -> BinaryIO:
    with writing(path):
        return path.open("ab")


def publish(path: Path, text: str, mode: int = 0o666) -> None:
    """Writes a file so that it appears whole, and never has wider permissions than `mode`. Scripts wait for it."""
    temporary = path.with_name(f"{path.name}.tmp")
    with writing(path):
        temporary.unlink(missing_ok=True)
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w") as file:
            file.write(text)
        temporary.replace(path)


def lasting_run_folder(path: str | os.PathLike[str] | None) -> RunFolder | None:
    """Returns the folder at `path`, or else the Slurm job's, if there is either."""
    if path is None and (job := job_id()):
        path = Path("runs", job)
    return None if path is None else RunFolder(Path(path).absolute())


@contextmanager
def open_run_folder(lasting: RunFolder | None, recipe: Mapping[str, Any], report: str) -> Iterator[RunFolder]:
    """Opens that folder, or else a temporary one that is kept only after a failure."""
    path = lasting.path if lasting else None
    try:
        folder = lasting or RunFolder(Path(tempfile.mkdtemp(prefix="kimi-launch-")).absolute())
        folder.begin(recipe, report)
    except OSError as error:
        raise LaunchError(
            f"cannot write the run folder {path or error.filename}: {error.strerror}; choose another with --run-dir"
        ) from None
    keep = path is not None
    try:
        yield folder
    except DeploymentFailed as failure:
        keep = True
        failure.args = (f"{failure}\nThe logs are in {folder.path}",)
        raise
    finally:
        if not keep:
            shutil.rmtree(folder.path, ignore_errors=True)
