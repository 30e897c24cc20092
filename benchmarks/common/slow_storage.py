"""Every read of a shard is made to wait, as it would for a file server.

A call that reads a shard waits once, whatever its size. A mapping makes no calls, so it waits once for each major
fault that it takes, which is each time that the kernel has to wait for the disk. Read-ahead stays free.
"""

import io
import os
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch


@contextmanager
def delayed_reads(delay_s: float) -> Iterator[None]:
    if not delay_s:
        yield
        return
    real_open, real_preadv, faults = Path.open, os.preadv, _major_faults()

    class SlowFile(io.FileIO):
        def readinto(self, buffer: Any) -> int | None:
            time.sleep(delay_s)
            return super().readinto(buffer)

    def slow_open(path: Path, mode: str = "r", buffering: int = -1, *arguments: Any, **options: Any) -> Any:
        if path.suffix != ".safetensors":
            return real_open(path, mode, buffering, *arguments, **options)
        return io.BufferedReader(SlowFile(path)) if buffering else SlowFile(path)

    def slow_preadv(*arguments: Any) -> int:
        time.sleep(delay_s)
        return real_preadv(*arguments)

    with patch.object(Path, "open", slow_open), patch.object(os, "preadv", slow_preadv):
        yield
    time.sleep(delay_s * (_major_faults() - faults))


def _major_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
