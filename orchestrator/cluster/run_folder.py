"""A launch leaves its recipe, endpoint and logs in a run folder."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import yaml

from kimi_launch.orchestrator.cluster.slurm_allocation import job_id
from kimi_launch.workers.spec.errors import LaunchError


class DeploymentFailed(LaunchError):
    """The controller or a rank has failed, and the logs have more to say about it."""


@dataclass(frozen=True)
class RunFolder:
    """This class names the files of a run folder, and writes those by which other nodes find the launch."""

    path: Path

    @property
    def controller_log(self) -> Path:
        return self.path / "controller.log"

    @property
    def ray_logs(self) -> Path:
        return self.path / "ray-logs"

    @property
    def api_key(self) -> Path:
        return self.path / "api_key"

    @property
    def ray_token(self) -> Path:
        return self.path / "ray_token"

    def stacks(self, number: int, instance: int | None = None) -> Path:
        return self.path / (f"stacks-{number}.txt" if instance is None else f"stacks-{number}-instance-{instance}.txt")

    def node_log(self, node: str) -> Path:
        return self.path / f"node-{node}.log"

    def rank_log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def begin(self, recipe: Mapping[str, Any], report: str) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for name in ("endpoint.json", "head", "ended", "node-*.failed"):  # these are left from an earlier run
            for stale in self.path.glob(name):
                stale.unlink(missing_ok=True)
        (self.path / "preflight.json").write_text(report + "\n")
        (self.path / "recipe.yaml").write_text(yaml.safe_dump(dict(recipe), sort_keys=False))

    def write_endpoint(self, **fields: object) -> None:
        publish(self.path / "endpoint.json", json.dumps(fields, indent=2) + "\n")

    def invite(self, head: str, token: str) -> None:
        """Leave what `kimi-launch join RUN_FOLDER` waits for."""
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


@contextmanager
def open_run_folder(path: Path | None, recipe: Mapping[str, Any], report: str) -> Iterator[RunFolder]:
    """Opens the folder at `path`, or the Slurm job's, or else a temporary one that is kept only after a failure."""
    if path is None and (job := job_id()):
        path = Path("runs", job)
    try:
        folder = RunFolder(Path(path or tempfile.mkdtemp(prefix="kimi-launch-")).absolute())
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
