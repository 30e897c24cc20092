"""This module answers a failure in the error shape of the protocol that the client speaks."""

from starlette.responses import JSONResponse
from starlette.types import Scope

from kimi_launch.orchestrator.server.anthropic.errors import error_body
from kimi_launch.orchestrator.server.errors import as_api_error


def speaks_anthropic(scope: Scope) -> bool:
    """On the list of models and on routes of neither API, Anthropic's clients tell themselves by a header."""
    path = scope["path"]
    if path.startswith("/v1/models") or "/v1/" not in path:
        return b"anthropic-version" in dict(scope.get("headers", ()))
    return "/v1/messages" in path


def error_response(scope: Scope, error: Exception) -> JSONResponse:
    failure = as_api_error(error)
    return JSONResponse(
        error_body(error) if speaks_anthropic(scope) else failure.body(), failure.status, failure.headers
    )
