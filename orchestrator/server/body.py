"""From a request's bytes to typed fields."""

import json
from functools import cache
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.chat.json_limits import JsonSize
from kimi_launch.orchestrator.server.errors import ApiError

MAX_BODY_BYTES = 64 * 2**20  # a million tokens take under a quarter of it, which leaves the rest for images

Fields = TypeVar("Fields", bound=msgspec.Struct)


async def read_body(request: Request) -> bytes:
    # Starlette's own limit answers in plain text, whatever the app's error handlers say.
    too_large = ApiError(f"the body is larger than {MAX_BODY_BYTES // 2**20} MiB", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise ApiError("the connection closed before the body ended") from None
    return bytes(body)


def parse_object(body: bytes) -> dict[str, Any]:
    """The body's members, less those that are null: null means the default."""
    if excess := JsonSize().excess(body):
        raise ApiError(f"the body holds {excess}; split the request")
    try:
        values = _parse_json(body)
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(values, dict):
        raise ApiError("the body must be a JSON object")
    return {name: value for name, value in values.items() if value is not None}


def typed_fields(values: dict[str, Any], schema: type[Fields]) -> Fields:
    """Check `values` against `schema` without coercion. Members that it does not name are ignored."""
    checked = {}
    for field in _fields_of(schema):
        if field.name in values:
            checked[field.name] = _typed(field, values[field.name])
        elif field.required:
            raise InvalidRequest(field.name, "this field is required")
    return schema(**checked)


def require_unicode(name: str, value: Any) -> None:
    try:
        msgspec.json.encode(value)  # finds a lone surrogate at any depth
    except UnicodeError:
        raise InvalidRequest(name, "a lone surrogate is not valid Unicode") from None
    except RecursionError:
        raise InvalidRequest(name, "it is nested too deeply") from None


def _parse_json(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)  # several times faster than `json`, and either holds the GIL
    except msgspec.DecodeError:
        # `json` lets NaN and lone surrogates through to the field checks, which can name the field.
        return json.loads(body.decode("utf-8-sig"))


@cache
def _fields_of(schema: type[msgspec.Struct]) -> tuple[msgspec.structs.FieldInfo, ...]:
    return msgspec.structs.fields(schema)


def _typed(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    try:
        typed = msgspec.convert(value, field.type, str_keys=True)
    except msgspec.ValidationError as error:
        raise InvalidRequest(field.name, str(error).replace("`$", f"`{field.name}")) from None
    except UnicodeError:
        raise InvalidRequest(field.name, "a lone surrogate is not valid Unicode") from None
    require_unicode(field.name, typed)
    return typed
