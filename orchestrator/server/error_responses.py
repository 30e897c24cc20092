"""This module answers a failure in the error shape of the protocol that the client speaks."""

from starlette.responses import JSONResponse
from starlette.types import Scope

from kimi_launch.orchestrator.server.anthropic.errors import error_body
from kimi_launch.orchestrator.server.errors import as_api_error
from kimi_launch.orchestrator.server.records import note_failure, record_of


def speaks_anthropic(scope: Scope) -> bool:
    """On the list of models and on routes of neither API, Anthropic's clients tell themselves by a header."""
    path = scope["path"]
    if path.startswith("/v1/models") or "/v1/" not in path:
        return b"anthropic-version" in dict(scope.get("headers", ()))
    return "/v1/messages" in path


def id_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    """Returns the headers that carry the request's id. Anthropic's clients read it from one of their own."""
    names = (b"x-request-id", b"request-id") if speaks_anthropic(scope) else (b"x-request-id",)
    return [(name, record_of(scope).request_id.encode()) for name in names]


def error_response(scope: Scope, error: Exception) -> JSONResponse:
    failure, record = as_api_error(error), record_of(scope)
    note_failure(record, error)
    body = error_body(error, record.request_id) if speaks_anthropic(scope) else failure.body(record.request_id)
    return JSONResponse(body, failure.status, failure.headers)
