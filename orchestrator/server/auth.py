"""This module checks a request's API key, and that only an admin's changes the deployment."""

from collections.abc import Sequence

from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from kimi_launch.orchestrator.recipe.keys_file import ApiKey
from kimi_launch.orchestrator.server.error_responses import error_response
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.server.key_ring import KeyRing
from kimi_launch.orchestrator.utils.racing import race

OPEN_PATHS = frozenset({"/health", "/"})  # "/" is the status page's shell, which holds nothing of the deployment
# Any key may read, and may post to these. Every other route needs an admin's.
INFERENCE_PATHS = frozenset(
    {
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/messages/count_tokens",
        "/tokenize",
        "/detokenize",
    }
)


class RequireKey:
    """This check is middleware, so that a new route is guarded by default and a stranger's body is never read.

    It leaves the name of a valid key in `scope["state"]["key_name"]`.
    """

    def __init__(self, app: ASGIApp, keys: KeyRing, routes: Sequence[BaseRoute]) -> None:
        self._app, self._keys, self._routes = app, keys, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await race(self._live(scope, receive, send), self._keys.follow_file())
        elif scope["path"] not in OPEN_PATHS and (refusal := self._check(scope)):
            await error_response(scope, refusal)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _live(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    def _check(self, scope: Scope) -> ApiError | None:
        if (key := self._key_of(scope)) is None:
            return ApiError(
                "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
                status=401,
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )
        scope.setdefault("state", {})["key_name"] = key.name
        if key.admin or not self._changes_deployment(scope):
            return None
        return ApiError(
            f"this route needs an admin's key, and the key named {key.name!r} lacks `admin: true`",
            status=403,
            code="admin_key_required",
        )

    def _key_of(self, scope: Scope) -> ApiKey | None:
        """Either header will do, since Claude Code sends both when its environment has both."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        given = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        found = filter(None, (self._keys.find(each.strip()) for each in given if each))
        return max(found, key=lambda key: key.admin, default=None)

    def _changes_deployment(self, scope: Scope) -> bool:
        """A request for no route changes nothing, and is better served by the 404 that lists the routes."""
        if scope["method"] in ("GET", "HEAD") or scope["path"] in INFERENCE_PATHS:
            return False
        return any(route.matches(scope)[0] is Match.FULL for route in self._routes)
