"""Real file systems with faults, which only one process sees."""

import subprocess

from tests.support.needs import skip_or_fail

_UNSHARE = ("unshare", "--mount", "--map-root-user")


def mounting(options_by_folder):
    """A wrapper for a command, which then finds a tmpfs with the given options on each folder."""
    mounts = " && ".join(f"mount -t tmpfs -o mode=700,{how} test {at}" for at, how in options_by_folder.items())
    for folder in options_by_folder:
        folder.mkdir(exist_ok=True)
    if subprocess.run(["sh", "-c", '"$@"', "sh", *_UNSHARE, "sh", "-c", mounts], capture_output=True).returncode:
        skip_or_fail("needs unshare, and the right to make mount namespaces")
    return (*_UNSHARE, "sh", "-c", f'{mounts} && exec "$@"', "sh")
