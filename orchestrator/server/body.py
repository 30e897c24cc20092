"""This module reads a request's body and parses it as a JSON object."""

import json
import re
from typing import Any, cast

import msgspec
from starlette.requests import ClientDisconnect, Request

from kimi_launch.orchestrator.chat.json_limits import JsonSize
from kimi_launch.orchestrator.server.errors import ApiError

MAX_BODY_BYTES = 64 * 2**20  # a million tokens take under a quarter of it, which leaves the rest for images

_MANY_VALUES = 2**18
_PARSED_AT_ONCE = 2**17  # bytes of an array of numbers, which take about a millisecond

_HIGH, _LOW = "d[89ab][0-9a-f]{2}", "d[c-f][0-9a-f]{2}"
_LONE_SURROGATE = re.compile(rf"\\u(?i:{_HIGH}(?!\\u{_LOW})|(?<!\\u{_HIGH}\\u){_LOW})")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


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
    return cast(bytes, body)  # A copy would hold up the event loop, and nothing writes to it.


def parse_object(body: bytes) -> dict[str, Any]:
    """Returns the body's members, less those that are null, since null means the default."""
    size = JsonSize()
    if excess := size.excess(body):
        raise ApiError(f"the body holds {excess}; split the request")
    try:
        values = _parse_json(body, in_pieces=size.values > _MANY_VALUES)
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(values, dict):
        raise ApiError("the body must be a JSON object")
    return {name: value for name, value in values.items() if value is not None}


def _parse_json(body: bytes, *, in_pieces: bool) -> Any:
    try:
        if in_pieces and body.startswith(b"{"):
            members = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
            return {name: _parse_ids(bytes(member), may_nest=True) for name, member in members.items()}
        return msgspec.json.decode(body)  # several times faster than `json`, and either holds the GIL
    except msgspec.DecodeError:
        # `json` lets NaN through to the field checks, which can name the field.
        return json.loads(_without_lone_surrogates(body.decode("utf-8-sig")))


def _parse_ids(value: bytes, *, may_nest: bool) -> Any:
    """Parses any valid JSON value. Lists of token ids go a slice at a time, so that other threads can run."""
    if len(value) <= _PARSED_AT_ONCE or not value.startswith(b"[") or b'"' in value:
        return msgspec.json.decode(value)
    if value.find(b"[", 1) > 0:
        if not may_nest:
            return msgspec.json.decode(value)
        return [_parse_ids(bytes(each), may_nest=False) for each in msgspec.json.decode(value, type=list[msgspec.Raw])]
    numbers, first = [], 1
    while (end := value.find(b",", first + _PARSED_AT_ONCE)) > 0:
        numbers += msgspec.json.decode(b"[%b]" % value[first:end])
        first = end + 1
    numbers += msgspec.json.decode(b"[" + value[first:])
    return numbers


def _without_lone_surrogates(document: str) -> str:
    """JavaScript cuts text between the halves of an emoji. A half is read as U+FFFD, so that the chat can go on."""
    if not _SURROGATE.search(document):
        return document
    # Once escaped backslashes are respelled, each backslash that is left begins an escape.
    return _LONE_SURROGATE.sub("\N{REPLACEMENT CHARACTER}", document.replace("\\\\", "\\u005c"))
