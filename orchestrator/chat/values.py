"""Typed access to a request's JSON, which names the path of whatever is wrong."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

from kimi_launch.orchestrator.chat.errors import InvalidRequest

MAX_DEPTH = 64  # of a schema or of arguments

Json = Mapping[str, Any]
Kind = TypeVar("Kind")

_NAMES: dict[type, str] = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


def _path(where: str, key: str) -> str:
    return f"{where}.{key}" if where else key


def optional(parent: Json, key: str, kind: type[Kind], where: str = "") -> Kind | None:
    value = parent.get(key)
    if value is None or isinstance(value, kind):
        return value
    raise InvalidRequest(_path(where, key), f"it must be {_NAMES[kind]}")


def required(parent: Json, key: str, kind: type[Kind], where: str = "") -> Kind:
    value = optional(parent, key, kind, where)
    if value is None or value == "":
        raise InvalidRequest(_path(where, key), f"this field is required, as {_NAMES[kind]}")
    return value


def one_of(parent: Json, key: str, words: Collection[str], where: str = "", *, needed: bool = False) -> str | None:
    value = optional(parent, key, str, where)
    if value not in words and (needed or value is not None):
        given = "it is missing" if value is None else f"{value!r:.60} is not known"
        raise InvalidRequest(_path(where, key), f"{given}; use one of {', '.join(words)}")
    return value


def objects(parent: Json, key: str, where: str = "") -> Iterator[tuple[Json, str]]:
    """The members of an optional list, each with its path."""
    for index, member in enumerate(optional(parent, key, list, where) or []):
        path = f"{_path(where, key)}[{index}]"
        if not isinstance(member, dict):
            raise InvalidRequest(path, "it must be an object")
        yield member, path


def limit_depth(value: Any, param: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for some in children for child in some if isinstance(child, dict | list)]
        if not level:
            return
    raise InvalidRequest(param, f"it is nested more than {MAX_DEPTH} levels deep")
