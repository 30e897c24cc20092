"""This module makes a folder whose files no other user can read, write or swap."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_OTHERS_MAY_WRITE = stat.S_IWGRP | stat.S_IWOTH
_ALL_UIDS = 2**32 - 1


class UnsafeFolder(Exception):
    """Another user could put files in the folder, or put another folder in its place."""


def private_folder(parent: Path) -> Path:
    """Returns this user's own folder in `parent`, by a path without links. Folders that are missing are made.

    `parent` itself is left as it is, since it may hold other things. Raises `UnsafeFolder` or `OSError`.
    """
    _secure_path(parent)
    real_parent = Path(os.path.realpath(parent, strict=True))
    _secure_path(real_parent)
    folder = real_parent / f"kimi-launch-{_host_uid()}"
    status = _made_if_missing(folder)
    if status.st_uid != os.getuid():
        raise UnsafeFolder(f"{folder} belongs to another user")
    if not stat.S_ISDIR(status.st_mode):
        raise UnsafeFolder(f"{folder} is {'a link' if stat.S_ISLNK(status.st_mode) else 'a file'}, not a folder")
    if status.st_mode & _OTHERS_MAY_WRITE:  # closing it now would not take back what they have written
        raise UnsafeFolder(f"others can write to {folder}, so it should be removed")
    if stat.S_IMODE(status.st_mode) & 0o077:
        folder.chmod(0o700)
    return folder


def _secure_path(path: Path) -> None:
    """Goes down from the root, so that nothing is made in a folder that cannot be trusted."""
    owners = _trusted_owners()
    for step in (*reversed(path.parents), path):
        status = _made_if_missing(step)
        if status.st_uid not in owners:
            raise UnsafeFolder(f"{step} belongs to another user")
        # In a sticky folder, such as /var/tmp, others can add entries but cannot move ours.
        if stat.S_ISDIR(status.st_mode) and status.st_mode & _OTHERS_MAY_WRITE and not status.st_mode & stat.S_ISVTX:
            raise UnsafeFolder(f"others can write to {step}, which has no sticky bit")


def _made_if_missing(folder: Path) -> os.stat_result:
    if not os.path.lexists(folder):
        with suppress(FileExistsError):  # another node or launch was quicker
            folder.mkdir(mode=0o700)
    return folder.lstat()


def _trusted_owners() -> set[int]:
    """Returns root and this user. A rootless container sees the host's root under the id of all unmapped users."""
    if _uid_map() == [(0, 0, _ALL_UIDS)]:
        return {0, os.getuid()}
    return {0, os.getuid(), int(Path("/proc/sys/kernel/overflowuid").read_text())}


def _host_uid() -> int:
    """Returns the id outside any container. Inside Pyxis's, every user may be root."""
    uid = os.getuid()
    return next((outer + uid - inner for inner, outer, count in _uid_map() if inner <= uid < inner + count), uid)


def _uid_map() -> list[tuple[int, ...]]:
    try:
        return [tuple(map(int, line.split())) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    except OSError:  # a system with no user namespaces
        return [(0, 0, _ALL_UIDS)]
