"""The kernels' times are kept in the kernel cache, so that only the first start on a kind of GPU measures them."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from uuid import uuid4

from kimi_launch.kernels.registry.dispatch import CallClass
from kimi_launch.workers.startup.measuring.times import Times

logger = logging.getLogger(__name__)

_FOLDER = "kernel-times"  # in the kernel cache


class TimesRecord:
    """This is one file, which a node's ranks share. Its first line is a checksum of the rest."""

    def __init__(self, cache_dir: Path, conditions: Mapping[str, Any]) -> None:
        self._conditions = conditions
        self._path = cache_dir / _FOLDER / f"{_digest(json.dumps(conditions, sort_keys=True).encode())[:32]}.txt"

    def read(self) -> Times | None:
        """Returns None if the file is absent or damaged."""
        try:
            checksum, _, text = self._path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != self._checksum(text):
            logger.warning("%s is damaged, so the kernels will be timed again", self._path)
            return None
        return {CallClass(*calls): seconds for calls, seconds in json.loads(text)["times"]}

    def write(self, times: Times) -> None:
        text = json.dumps({"conditions": self._conditions, "times": list(times.items())}).encode()
        partial = self._path.with_suffix(f".{uuid4().hex}")
        try:
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            partial.write_bytes(self._checksum(text) + b"\n" + text)
            os.replace(partial, self._path)
        except OSError as error:
            logger.warning(
                "the kernels will be timed again, since %s cannot be written: %s", self._path, error.strerror
            )

    def _checksum(self, text: bytes) -> bytes:
        """It covers the name too, so that a file of other conditions cannot pass for this one."""
        return _digest(self._path.name.encode() + text).encode()


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()
