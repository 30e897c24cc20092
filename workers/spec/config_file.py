"""This module reads a checkpoint's JSON files, with errors that name the key."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from kimi_launch.workers.spec.errors import LaunchError

MAX_CONFIG_BYTES = 16 * 2**20

T = TypeVar("T")


class UnsupportedConfig(LaunchError):
    """A config was read, and describes something that the engine cannot run."""


class ConfigSection:
    """A section is one JSON object of a config. Its errors give a key's whole path."""

    def __init__(self, values: Mapping[str, Any], path: str = "") -> None:
        self.values = values
        self.path = path

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def wrong(self, key: str, expected: str) -> LaunchError:
        found = f"is {json.dumps(self.values[key])[:80]}" if key in self.values else "is missing"
        return LaunchError(f"{self.path}{key} {found}; it must be {expected}")

    def unsupported(self, key: str, feature: str) -> LaunchError:
        value = json.dumps(self.values.get(key))[:80]
        return LaunchError(
            f"{self.path}{key} is {value}: {feature} is not supported; use a Kimi K3, K3.1 or Kimi-Linear checkpoint"
        )

    def section(self, key: str) -> "ConfigSection":
        if not isinstance(self.values.get(key), dict):
            raise self.wrong(key, "an object")
        return ConfigSection(self.values[key], f"{self.path}{key}.")

    def size(self, key: str, least: int = 1) -> int:
        value = self.values.get(key)
        if type(value) is not int or value < least:
            raise self.wrong(key, f"a whole number, at least {least}")
        return value

    def optional_size(self, key: str) -> int | None:
        return self.size(key) if self.has(key) else None

    def sizes(self, key: str) -> list[int]:
        values = self.values.get(key)
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise self.wrong(key, "a list of whole numbers")
        return values

    def number(self, key: str, sign: int = 1) -> float:
        value = self.values.get(key)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < sign * value < math.inf:
            raise self.wrong(key, f"a number {'above' if sign > 0 else 'below'} 0")
        return float(value)

    def flag(self, key: str, *, required: bool = False) -> bool:
        if (required or self.has(key)) and not isinstance(self.values.get(key), bool):
            raise self.wrong(key, "true or false")
        return bool(self.values.get(key))


def read_json_object(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    """Reads a checkpoint's JSON file, in any Unicode encoding, with or without a byte-order mark."""
    try:
        if path.stat().st_size > limit:
            raise LaunchError(f"{path} is larger than the limit of {limit // 2**20} MiB; download it again")
        values = json.loads(path.read_bytes())
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}; is this a whole checkpoint?") from None
    except (ValueError, RecursionError) as error:
        raise LaunchError(f"{path} is not valid JSON ({error}); download it again") from None
    if not isinstance(values, dict):
        raise LaunchError(f"{path} does not hold a JSON object; download it again")
    return values


def parse_config_file(folder: Path, parse: Callable[[ConfigSection], T]) -> T:
    path = folder / "config.json"
    top = ConfigSection(read_json_object(path))
    try:
        return parse(top)
    except LaunchError as error:
        raise UnsupportedConfig(f"{path}: {error}") from None
