"""The routes."""

import time

from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from kimi_launch.orchestrator.server.access import RequireKey
from kimi_launch.orchestrator.server.backend import Backend, Unavailable
from kimi_launch.orchestrator.server.body import read_body
from kimi_launch.orchestrator.server.completions.reply import CompletionReply
from kimi_launch.orchestrator.server.completions.request import parse_completion
from kimi_launch.orchestrator.server.errors import ApiError, as_api_error
from kimi_launch.orchestrator.server.responses import GeneratedResponse
from kimi_launch.orchestrator.server.served import ServedModel


def create_app(backend: Backend, model: ServedModel, api_key: str | None) -> FastAPI:
    app = FastAPI(
        openapi_url=None,  # and so no docs pages, which load scripts from a CDN
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    # Starlette logs a traceback only for what falls through to `Exception`.
    for failure in (ApiError, Unavailable, HTTPException, Exception):
        app.add_exception_handler(failure, _error_response)
    if api_key is not None:
        app.add_middleware(RequireKey, key=api_key)
    started = int(time.time())

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = await read_body(request)
        reply = await run_in_threadpool(lambda: CompletionReply(parse_completion(body, model), model))
        return GeneratedResponse(backend, reply)

    @app.get("/v1/models")
    async def models() -> Response:
        card = {
            "id": model.name,
            "object": "model",
            "created": started,
            "owned_by": "kimi-launch",
            "max_model_len": model.max_seq_len,
        }
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/health")
    async def health() -> Response:
        if (reason := backend.trouble()) is not None:
            raise Unavailable(reason)
        return JSONResponse({"status": "ok"})

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(await backend.status())

    return app


async def _error_response(_: Request, error: Exception) -> Response:
    return as_api_error(error).response()
