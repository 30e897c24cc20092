"""This module holds the API keys that are in force, and follows the changes of `server.api_keys_file`."""

import asyncio
import hashlib
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from kimi_launch.orchestrator.recipe.keys_file import ApiKey, parse_keys, read_bytes
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.workers.spec.errors import LaunchError

logger = logging.getLogger(__name__)

DEFAULT_NAME = "default"
POLL_S = 0.25


class KeyRing:
    """A key ring has the launch's own key, which is an admin's, and the named keys of a file."""

    def __init__(
        self,
        own_key: str,
        named_keys: Iterable[ApiKey] = (),
        path: str | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`named_keys` are those that the file at `path` had at the start. `warn` is given what is logged as one."""
        self._own_key = ApiKey(DEFAULT_NAME, own_key, admin=True)
        self._path, self._warn = path, warn
        self._keys = self._by_digest(named_keys)

    def find(self, given: bytes) -> ApiKey | None:
        """Keys are looked up by their digests, so the time that this takes says nothing about them."""
        return self._keys.get(hashlib.sha256(given).digest())

    async def follow_file(self) -> None:
        """Takes the file's keys whenever it has changed. It ends only by cancellation.

        It compares contents, since times and notifications are unreliable on a shared file system. They count once
        two reads in a row agree, as a file that is half written may end in half a key.
        """
        if self._path is None:
            await asyncio.Event().wait()
            return
        loop, reader = asyncio.get_running_loop(), ThreadPoolExecutor(1, "keys")
        previous = settled = None
        try:
            while True:
                contents = await loop.run_in_executor(reader, _contents_or_fault, self._path)
                if contents == previous != settled:
                    settled = contents
                    self._take(await loop.run_in_executor(reader, _keys_or_fault, contents, self._path))
                previous = contents
                await asyncio.sleep(POLL_S)
        finally:
            reader.shutdown(wait=False)  # The disk may hang.

    def _take(self, keys: tuple[ApiKey, ...] | str) -> None:
        if isinstance(keys, str):
            warning = f"{keys}\n  the keys from before stay in force"
            logger.warning("%s", warning)
            self._warn(warning)
        else:
            self._keys = self._by_digest(keys)
            logger.info("read %s from %s", counted(len(keys), "key"), self._path)

    def _by_digest(self, named_keys: Iterable[ApiKey]) -> dict[bytes, ApiKey]:
        return {hashlib.sha256(each.key.encode()).digest(): each for each in (*named_keys, self._own_key)}


def _contents_or_fault(path: str) -> bytes | str:
    try:
        return read_bytes(path)
    except LaunchError as fault:
        return str(fault)


def _keys_or_fault(contents: bytes | str, path: str) -> tuple[ApiKey, ...] | str:
    try:
        return contents if isinstance(contents, str) else parse_keys(contents, path)
    except LaunchError as fault:
        return str(fault)
