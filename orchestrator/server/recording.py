"""This module puts a request's id in its reply, and hands its record on when the reply has ended."""

from collections.abc import Awaitable, Callable, Sequence
from http import HTTPMethod

from starlette.routing import BaseRoute, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kimi_launch.orchestrator.monitoring.request_record import CLIENT_LEFT, RequestRecord
from kimi_launch.orchestrator.server.error_responses import id_headers
from kimi_launch.orchestrator.server.records import record_of

POLLED_PATHS = frozenset({"/", "/health", "/metrics", "/overview", "/status"})  # A GET of one is not recorded.


class RecordRequests:
    """This middleware stands outside the key check and the error handlers, so that it sees every reply."""

    def __init__(self, app: ASGIApp, routes: Sequence[BaseRoute], on_end: Callable[[RequestRecord], None]) -> None:
        self._app = app
        self._routes = [route for route in routes if isinstance(route, Route)]
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        record, complete = record_of(scope), False

        async def receive_noting() -> Message:
            message = await receive()
            if message["type"] == "http.disconnect" and not complete:  # uvicorn also sends one after a whole reply.
                record.client_left = True
            return message

        def send_noting(message: Message) -> Awaitable[None]:
            nonlocal complete
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *id_headers(scope)]
                if not record.client_left:
                    record.status = message["status"]
            elif not message.get("more_body"):
                complete = True
            return send(message)

        try:
            await self._app(scope, receive_noting, send_noting)
        finally:
            if not (scope["method"] in ("GET", "HEAD") and scope["path"] in POLLED_PATHS):
                self._end(scope, record)

    def _end(self, scope: Scope, record: RequestRecord) -> None:
        record.total_s = record.elapsed_s()
        record.key_name = scope["state"].get("key_name")
        if scope["method"] in HTTPMethod.__members__:
            record.method = scope["method"]
        if route := next((each for each in self._routes if each.path_regex.match(scope["path"])), None):
            record.route = route.path_format
        if record.status is None:  # No reply began. If the client is still there, uvicorn answers with a 500.
            record.status = CLIENT_LEFT if record.client_left else 500
        self._on_end(record)
