"""This module answers a failure in the error shape of the protocol that the client speaks."""

from starlette.responses import JSONResponse
from starlette.types import Scope

from kimi_launch.orchestrator.server.anthropic.errors import error_body
from kimi_launch.orchestrator.server.errors import as_api_error


def speaks_anthropic(scope: Scope) -> bool:
    """The list of models is the one route that both APIs have, and Anthropic's clients tell themselves by a header."""
    if scope["path"].startswith("/v1/models"):
        return b"anthropic-version" in dict(scope["headers"])
    return "/v1/messages" in scope["path"]


def error_response(scope: Scope, error: Exception) -> JSONResponse:
    failure = as_api_error(error)
    return JSONResponse(
        error_body(error) if speaks_anthropic(scope) else failure.body(), failure.status, failure.headers
    )
