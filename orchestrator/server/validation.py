"""This module is the one validator of requests: it checks parsed JSON against msgspec types.

Nothing is coerced, members that a struct does not name are ignored, and a refusal names the field at fault.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from kimi_launch.orchestrator.chat.errors import InvalidRequest

Fields = TypeVar("Fields", bound=msgspec.Struct)

# msgspec gives the place and the kind of a fault only in its message.
_PLACE = re.compile(r" - at (?P<key>`key` in )?`\$(?P<path>[^`]*)`$")
_MISSING = re.compile(r"Object missing required field `(?P<name>\w+)`")
_UNKNOWN_WORD = re.compile(r"Invalid (enum )?value (?P<word>.{1,60})")


def typed(value: Any, kind: Any, path: str) -> Any:
    """Converts `value`, which stands at `path` in the request. A refusal's `param` is the whole path to the fault."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _refusal(str(error), kind, path) from None


def typed_members(values: Mapping[str, Any], schema: type[Fields], prefix: str = "") -> Fields:
    """Converts the members that `schema` names, and reads no others. Null means the default."""
    members = {}
    for field in _fields_of(schema):
        if (value := values.get(field.name)) is not None:
            members[field.name] = typed(value, field.type, prefix + field.name)
        elif field.required:
            raise InvalidRequest(prefix + field.name, "this field is required")
    return schema(**members)


def typed_fields(values: Mapping[str, Any], schema: type[Fields]) -> Fields:
    """Converts a request's plain options. A refusal's `param` is the option's name, however deep the fault lies."""
    try:
        return typed_members(values, schema)
    except InvalidRequest as error:
        error.param = re.split(r"[.\[]", error.param)[0]
        raise


@cache
def _fields_of(schema: type[msgspec.Struct]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(schema)


def _refusal(reason: str, kind: Any, path: str) -> InvalidRequest:
    inside = ""
    if place := _PLACE.search(reason):
        reason, inside = reason[: place.start()], place["path"]
        if place["key"]:
            reason += ", as a key"
    if missing := _MISSING.fullmatch(reason):
        reason, inside = "this field is required", f"{inside}.{missing['name']}"
    elif unknown := _UNKNOWN_WORD.match(reason):
        reason = f"{unknown['word']} is not known"
    if words := dict.fromkeys(_words_allowed(inspect.type_info(kind), re.findall(r"\.(\w+)", inside))):
        reason += f"; use one of {', '.join(words)}"
    return InvalidRequest(path + inside, reason)


def _words_allowed(kind: inspect.Type, names: list[str]) -> Iterator[str]:
    """Yields the tags and literals that may stand in the field to which `names` lead."""
    match kind:
        case inspect.UnionType():
            for option in kind.types:
                yield from _words_allowed(option, names)
        case inspect.ListType():
            yield from _words_allowed(kind.item_type, names)
        case inspect.LiteralType() if not names:
            yield from map(str, kind.values)
        case inspect.StructType() if names == [kind.tag_field]:
            yield str(kind.tag)
        case inspect.StructType() if names:
            for field in kind.fields:
                if field.name == names[0]:
                    yield from _words_allowed(field.type, names[1:])
