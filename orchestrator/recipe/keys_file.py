"""This module reads the named keys of `server.api_keys_file`.

Any text in that file may be a key, so its errors give the number of a line or an entry, and quote nothing.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kimi_launch.orchestrator.recipe import document
from kimi_launch.orchestrator.recipe.errors import RecipeError
from kimi_launch.workers.spec.errors import LaunchError

MAX_KEYS = 1000
MAX_NAME_LENGTH = 64
MAX_KEY_LENGTH = 1024

_FORM = "write each key as `- {name: NAME, key: KEY, admin: false}`"
_FLAG = TypeAdapter(bool)


@dataclass(frozen=True)
class ApiKey:
    """An API key has a name, under which its requests are logged. Only an admin's may change the deployment."""

    name: str
    key: str = field(repr=False)
    admin: bool = False


def read_keys_file(path: str) -> tuple[ApiKey, ...]:
    return parse_keys(read_bytes(path), path)


def read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(document.MAX_BYTES + 1)
    except OSError as error:
        raise LaunchError(f"cannot read server.api_keys_file {path}: {error.strerror}") from None


def parse_keys(data: bytes, path: str) -> tuple[ApiKey, ...]:
    try:
        return _keys_of(_entries_of(data))
    except ValueError as problem:
        raise LaunchError(f"server.api_keys_file {path}: {problem}") from None


def _entries_of(data: bytes) -> list[Any]:
    too_large = ValueError(f"it is past the limit of {MAX_KEYS:,} keys and 1 MB")
    if len(data) > document.MAX_BYTES:
        raise too_large
    try:
        entries = document.parse(document.decode(data, ""), "").value
    except RecipeError as error:
        if f"more than {document.MAX_VALUES:,} values" in str(error):
            raise too_large from None
        line = re.match(r", (line \d+)", str(error))
        raise ValueError(f"{line[1] if line else 'it'} is not valid YAML; {_FORM}, with KEY in quotes") from None
    if not entries or not isinstance(entries, list):
        raise ValueError(f"it {'is not a list' if entries else 'is empty'}; {_FORM}")
    if len(entries) > MAX_KEYS:
        raise too_large
    return entries


def _keys_of(entries: list[Any]) -> tuple[ApiKey, ...]:
    numbers: dict[str, int] = {}
    keys = []
    for number, entry in enumerate(entries, 1):
        try:
            keys.append(key := _key_of(entry))
        except ValueError as problem:
            raise ValueError(f"entry {number} {problem}") from None
        if numbers.setdefault(key.key, number) != number:
            raise ValueError(f"entry {number} has the same key as entry {numbers[key.key]}; give each its own")
    return tuple(keys)


def _key_of(entry: Any) -> ApiKey:
    if not isinstance(entry, dict) or entry.keys() - {"name", "key", "admin"}:
        raise ValueError(f"may have only the fields name, key and admin; {_FORM}")
    name, key = (value.strip() if isinstance(value := entry.get(each), str) else "" for each in ("name", "key"))
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"needs a name, as one line of up to {MAX_NAME_LENGTH} characters")
    if not (0 < len(key) <= MAX_KEY_LENGTH and key.isascii() and key.isprintable()):  # It has to fit in a header.
        raise ValueError(f"needs a key, as one line of up to {MAX_KEY_LENGTH:,} ASCII characters; put it in quotes")
    try:
        return ApiKey(name, key, _FLAG.validate_python(entry.get("admin") or False))
    except ValidationError:
        raise ValueError("must have true or false for admin") from None
