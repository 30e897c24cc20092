"""This module builds the FastAPI app and lists every route."""

import time
from collections.abc import Callable, Sequence
from importlib.metadata import version

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp

from kimi_launch.orchestrator.backend import Backend, Refused, Unavailable
from kimi_launch.orchestrator.chat.errors import InvalidRequest
from kimi_launch.orchestrator.monitoring.exposition import CONTENT_TYPE, prometheus_text
from kimi_launch.orchestrator.monitoring.monitor import Exporter, Monitor
from kimi_launch.orchestrator.monitoring.page import page_response
from kimi_launch.orchestrator.monitoring.recorders import Recorders
from kimi_launch.orchestrator.server import admin
from kimi_launch.orchestrator.server.anthropic.reply import MessagesReply
from kimi_launch.orchestrator.server.anthropic.request import count_tokens
from kimi_launch.orchestrator.server.auth import RequireKey
from kimi_launch.orchestrator.server.body import read_body
from kimi_launch.orchestrator.server.error_responses import error_response, speaks_anthropic
from kimi_launch.orchestrator.server.errors import ApiError, as_api_error
from kimi_launch.orchestrator.server.fields import check_model
from kimi_launch.orchestrator.server.key_ring import KeyRing
from kimi_launch.orchestrator.server.model_cards import model_card, model_list
from kimi_launch.orchestrator.server.openai import tokens
from kimi_launch.orchestrator.server.openai.chat.reply import ChatReply
from kimi_launch.orchestrator.server.openai.completions.reply import CompletionReply
from kimi_launch.orchestrator.server.openai.responses.reply import prepare_response
from kimi_launch.orchestrator.server.queue import RequestQueue
from kimi_launch.orchestrator.server.recording import RecordRequests
from kimi_launch.orchestrator.server.records import record_of
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.server.streaming import GeneratedResponse, Json, LongJsonResponse, json_response


def create_app(
    backend: Backend,
    model: ServedModel,
    keys: KeyRing | None,
    exporter: Exporter | None = None,
    *,
    cors_origins: Sequence[str] = (),
    recorders: Recorders | None = None,
) -> ASGIApp:
    monitor = Monitor(backend, model.name, exporter, recorders)
    app = FastAPI(
        lifespan=lambda _: monitor.sampling(),
        openapi_url=None,  # and so no docs pages, which load scripts from a CDN
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    # Starlette logs a traceback only for what falls through to `Exception`.
    for failure in (ApiError, InvalidRequest, Refused, Unavailable, HTTPException, Exception):
        app.add_exception_handler(failure, _error_response)
    for unrouted in (404, 405):
        app.add_exception_handler(unrouted, _no_route_response)
    if keys is not None:
        app.add_middleware(RequireKey, keys=keys, routes=app.routes)
    created = int(time.time())
    queue = RequestQueue(model.max_sequences, allow_priority=model.allow_priority)
    conversions = RequestQueue(model.max_sequences)

    @app.post("/v1/completions")
    async def completions() -> Response:
        return GeneratedResponse(monitor, queue, lambda body: CompletionReply(body, model))

    @app.post("/v1/chat/completions")
    async def chat_completions() -> Response:
        return GeneratedResponse(monitor, queue, lambda body: ChatReply(body, model))

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        record = record_of(request.scope)
        return GeneratedResponse(monitor, queue, lambda body: prepare_response(body, model, record))

    @app.post("/v1/messages")
    async def messages() -> Response:
        return GeneratedResponse(monitor, queue, lambda body: MessagesReply(body, model))

    async def convert(request: Request, route: Callable[[bytes, ServedModel], Json]) -> Response:
        with conversions.reserve():
            content = await conversions.prepare(lambda body: route(body, model), await read_body(request))
        return LongJsonResponse(content, queue)

    @app.post("/v1/messages/count_tokens")
    async def count_message_tokens(request: Request) -> Response:
        return await convert(request, count_tokens)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await convert(request, tokens.tokenize)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await convert(request, tokens.detokenize)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        return JSONResponse(model_list(model, created, anthropic=speaks_anthropic(request.scope)))

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str, request: Request) -> Response:
        check_model(name, model)
        return JSONResponse(model_card(model, created, anthropic=speaks_anthropic(request.scope)))

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        return JSONResponse(await admin.reset_prefix_cache(backend, request))

    @app.post("/restart")
    async def restart(request: Request) -> Response:
        return JSONResponse(await admin.restart_instances(backend, request))

    @app.post("/start_profile")
    async def start_profile(request: Request) -> Response:
        return JSONResponse(await admin.start_profile(backend, request))

    @app.post("/stop_profile")
    async def stop_profile(request: Request) -> Response:
        return JSONResponse(await admin.stop_profile(backend, request))

    @app.get("/version")
    async def server_version() -> Response:
        return JSONResponse({"version": version("kimi-launch")})

    @app.get("/health")
    async def health() -> Response:
        if (reason := backend.unhealthy_reason()) is not None:
            raise Unavailable(reason)
        return JSONResponse({"status": "ok"})

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(await backend.status())

    @app.get("/overview")
    async def overview() -> Response:
        return json_response(await monitor.overview())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(prometheus_text(monitor.readings()), media_type=CONTENT_TYPE)

    @app.get("/")
    async def page() -> Response:
        return page_response()

    recorded = RecordRequests(app, app.routes, monitor.add_request)
    if not cors_origins:
        return recorded
    # It stands outermost, since a browser's preflight has no key and a page must be able to read every error.
    exposed = ["Retry-After", "X-Request-Id", "Request-Id"]
    return CORSMiddleware(recorded, cors_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed)


async def _error_response(request: Request, error: Exception) -> Response:
    return error_response(request.scope, error)


async def _no_route_response(request: Request, error: Exception) -> Response:
    """The usual causes are a base URL without `/v1`, and a part of OpenAI's API that we lack."""
    refusal, asked = as_api_error(error), f"{request.method} {request.scope['path']}"
    routes = ", ".join(f"{method} {route.path_format}" for route in request.app.routes for method in route.methods)
    message = f"there is no route {asked!r:.100}; the routes are {routes}"
    return error_response(request.scope, ApiError(message, status=refusal.status, headers=refusal.headers))
