"""This module checks the API key."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from kimi_launch.orchestrator.server.error_responses import error_response
from kimi_launch.orchestrator.server.errors import ApiError

OPEN_PATHS = frozenset({"/health", "/"})  # "/" is the status page's shell, which holds nothing of the deployment


class RequireKey:
    """This check is middleware, so that a new route is guarded by default and a stranger's body is never read."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        refusal = ApiError(
            "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            status=401,
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )
        await error_response(scope, refusal)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        """Either header will do, since Claude Code sends both when its environment has both."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        return any(key and hmac.compare_digest(key.strip(), self._key) for key in given)
