"""This module answers `POST /restart`."""

from starlette.requests import Request

from kimi_launch.orchestrator.backend import Backend, RestartRefused
from kimi_launch.orchestrator.server.body import parse_object, read_body
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.server.streaming import Json


async def restart_instances(backend: Backend, request: Request) -> Json:
    """Takes `instance` from the query or from a JSON body. Any other field is refused, or a typo would restart all."""
    if "origin" in request.headers:  # Without a key, any web page could make its visitor's browser send this.
        raise ApiError("a web page may not restart instances; use `kimi-launch restart`", status=403)
    body = await read_body(request)
    fields = {
        name: int(text) if text.isdecimal() and len(text) < 10 else text for name, text in request.query_params.items()
    }
    fields |= parse_object(body) if body.strip() else {}
    instance = fields.pop("instance", None)
    if fields:
        raise ApiError(f"unknown field {next(iter(fields))!r:.80}; the only one is instance")
    if instance is not None and type(instance) is not int:
        raise ApiError("instance must be a whole number; /status lists the instances", param="instance")
    try:
        return {"success": True, "restarted": await backend.restart(instance)}
    except RestartRefused as refusal:
        raise ApiError(str(refusal), status=refusal.status) from None
