"""Every rank of a launch must have the same weights, so the model's files are compared whenever one reads them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from kimi_launch.orchestrator.controller.group.worker_handle import join_findings
from kimi_launch.orchestrator.node.fingerprints import Fingerprints, take_fingerprints
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.checkpoint import INDEX_FILE, shard_paths

_FIRST_WAIT_S, _LONGEST_WAIT_S = 1.0, 10.0


class FilesAway(LaunchError):
    """Some of the model's files cannot be read, and may come back."""


class FilesChanged(LaunchError):
    """Some of the model's files are not those that the launch began with, which no restart can mend."""

    def __init__(self, findings: str, found: Fingerprints) -> None:
        super().__init__(findings)
        self.found = found


class ModelFiles:
    """These are the shards, indexes and configs of a model and its drafter, as they were when the launch began."""

    def __init__(self, settings: EngineSettings) -> None:
        """This reads from each file, so call it in a thread."""
        self.paths = list(_paths(settings))
        self._first = take_fingerprints(self.paths)
        self._first_on_node: dict[str, Fingerprints] = {}  # A node's own copy has its own times.
        _require_readable(self._first)

    async def check_here(self) -> None:
        """Raises `FilesAway` or `FilesChanged` unless the controller's node still has the same files."""
        found = await asyncio.to_thread(take_fingerprints, self.paths)
        _require_readable(found)
        _require_unchanged(found, self._first)

    def check_node(self, address: str, found: Fingerprints) -> None:
        """Does the same for what a rank has found on its node."""
        _require_readable(found, f" on node {address}", "; every node needs the model at the same path")
        if address not in self._first_on_node:
            if differing := [path for path in found if found[path][:2] != self._first[path][:2]]:
                findings = [f"{path} on node {address} is not the launcher's file" for path in differing]
                raise FilesChanged(f"{join_findings(findings)}; copy it again", found)
            self._first_on_node[address] = found
        _require_unchanged(found, self._first_on_node[address], f" on node {address}")


async def wait_for_files(check: Callable[[], Awaitable[None]], note_waiting: Callable[[str], None]) -> None:
    """Repeats the check, less and less often, for as long as files are away.

    Files that come back may still be being copied, so a difference then counts only once it has stopped changing.
    """
    wait_s, was_away, differing = _FIRST_WAIT_S, False, None
    while True:
        try:
            await check()
            break
        except FilesAway as away:
            was_away, differing = True, None
            note_waiting(f"the restart waits for the model's files: {away}")
        except FilesChanged as changed:
            if not was_away or changed.found == differing:
                raise
            wait_s, differing = _LONGEST_WAIT_S, changed.found
        await asyncio.sleep(wait_s)
        wait_s = min(2 * wait_s, _LONGEST_WAIT_S)
    if was_away:
        note_waiting("the model's files are back, and the ranks are restarting")


def _paths(settings: EngineSettings) -> Iterator[Path]:
    for folder in filter(None, (settings.checkpoint, settings.drafter_checkpoint)):
        try:
            yield from shard_paths(folder, len(settings.model.layer_types))
            yield from (path for path in (folder / INDEX_FILE, folder / "config.json") if path.exists())
        except OSError as error:
            raise LaunchError(f"cannot read {error.filename}: {error.strerror}") from None


def _require_readable(found: Fingerprints, where: str = "", remedy: str = "") -> None:
    if findings := [f"cannot read {path}{where}: {why}" for path, why in found.items() if isinstance(why, str)]:
        raise FilesAway(join_findings(findings, limit=1) + remedy)


def _require_unchanged(found: Fingerprints, first: Fingerprints, where: str = "") -> None:
    if changed := [path for path in found if found[path] != first[path]]:
        findings = join_findings([f"{path}{where} has changed since the launch began" for path in changed])
        remedy = "put the earlier files back with their times, or launch again to serve the new ones"
        raise FilesChanged(f"{findings}\n  {remedy}", found)
