"""This module turns any failure into an HTTP status and a message. OpenAI's error shape is the default."""

from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException

from kimi_launch.orchestrator.backend import Refused, Unavailable
from kimi_launch.orchestrator.chat.errors import ContextOverflow, InvalidRequest


class ApiError(Exception):
    """An `ApiError` is a failure as the client sees it, with its HTTP status. `param` names the field at fault."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.headers = headers

    def body(self, request_id: str) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields | {"request_id": request_id}}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextOverflow():
            return ApiError(str(error), param=error.param, code="context_length_exceeded")
        case InvalidRequest():
            return ApiError(str(error), param=error.param)
        case Unavailable():
            return ApiError(str(error), status=503, code="unavailable")
        case Refused():
            return ApiError(str(error), status=error.status)
        case HTTPException():
            return ApiError(error.detail, status=error.status_code, headers=error.headers)
    # uvicorn drops the connection after an unexpected error, so the client must not reuse it.
    return ApiError("the server failed; its log has the cause", status=500, headers={"Connection": "close"})
