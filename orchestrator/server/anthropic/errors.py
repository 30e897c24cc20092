"""This module words a failure as Anthropic's API does."""

from kimi_launch.orchestrator.chat.errors import ContextOverflow, InvalidRequest
from kimi_launch.orchestrator.server.errors import as_api_error
from kimi_launch.orchestrator.server.streaming import Json

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class ThreadUnsupported(InvalidRequest):
    """A request asks the server to hold its conversation, so that later ones can send only their new messages."""

    def __init__(self) -> None:
        super().__init__("thread", "this server stores no conversations; leave it out, and send all of `messages`")


def error_body(error: Exception, request_id: str) -> Json:
    failure = as_api_error(error)
    fields: Json = {"type": _TYPES.get(failure.status, "api_error"), "message": str(failure)}
    if isinstance(error, ContextOverflow):
        # Claude Code matches these words, and takes from the numbers how much it must drop.
        fields["message"] = f"prompt is too long: {error.tokens} tokens > {min(error.limit, error.tokens - 1)} maximum"
    elif isinstance(error, ThreadUnsupported):
        # On this code, the SDK's tool runner repeats the request without a thread.
        fields["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": fields, "request_id": request_id}
