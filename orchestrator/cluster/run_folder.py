"""Where a launch leaves its recipe, endpoint and logs."""

import json
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kimi_launch.workers.spec.errors import LaunchError


class DeploymentFailed(LaunchError):
    """A failure of the controller or of a rank, on which the logs have more to say."""


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def controller_log(self) -> Path:
        return self.path / "controller.log"

    @property
    def ray_logs(self) -> Path:
        return self.path / "ray-logs"

    def rank_log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def begin(self, recipe: Mapping[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / "endpoint.json").unlink(missing_ok=True)  # an earlier run's
        (self.path / "recipe.yaml").write_text(yaml.safe_dump(dict(recipe), sort_keys=False))

    def write_endpoint(self, **fields: object) -> None:
        """Appears whole, so that a script may wait for the file and then read it."""
        draft = self.path / "endpoint.json.tmp"
        draft.write_text(json.dumps(fields, indent=2) + "\n")
        draft.replace(self.path / "endpoint.json")


@contextmanager
def open_run_folder(path: Path | None, recipe: Mapping[str, Any]) -> Iterator[RunFolder]:
    """The folder at `path`, or else a temporary one that outlasts only a failed deployment."""
    try:
        folder = RunFolder(Path(path or tempfile.mkdtemp(prefix="kimi-launch-")).absolute())
        folder.begin(recipe)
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
