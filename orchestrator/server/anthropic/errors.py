"""This module words a failure as Anthropic's API does."""

from kimi_launch.orchestrator.chat.errors import ContextOverflow
from kimi_launch.orchestrator.server.errors import as_api_error
from kimi_launch.orchestrator.server.streaming import Json

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_body(error: Exception) -> Json:
    failure = as_api_error(error)
    message = str(failure)
    if isinstance(error, ContextOverflow):
        # Claude Code matches these words, and takes from the numbers how much it must drop.
        message = f"prompt is too long: {error.tokens} tokens > {min(error.limit, error.tokens - 1)} maximum"
    return {"type": "error", "error": {"type": _TYPES.get(failure.status, "api_error"), "message": message}}
