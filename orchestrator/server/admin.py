"""This module answers `POST /restart`, `/reset_prefix_cache`, `/start_profile` and `/stop_profile`."""

from starlette.requests import Request

from kimi_launch.orchestrator.backend import Backend
from kimi_launch.orchestrator.server.body import parse_object, read_body
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.server.streaming import Json

PROFILED_STEPS, MAX_PROFILED_STEPS = 5, 100


async def restart_instances(backend: Backend, request: Request) -> Json:
    fields = await _read_numbers(request, "instance")
    return {"success": True, "restarted": await backend.restart(fields.get("instance"))}


async def reset_prefix_cache(backend: Backend, request: Request) -> Json:
    _refuse_web_page(request)
    await backend.reset_prefix_cache()
    return {"success": True}


async def start_profile(backend: Backend, request: Request) -> Json:
    fields = await _read_numbers(request, "num_steps", "instance")
    num_steps = fields.get("num_steps", PROFILED_STEPS)
    if not 1 <= num_steps <= MAX_PROFILED_STEPS:
        raise ApiError(f"num_steps must be from 1 to {MAX_PROFILED_STEPS}", param="num_steps")
    files = await backend.start_profile(fields.get("instance"), num_steps)
    return {"success": True, "num_steps": num_steps, "files": list(map(str, files))}


async def stop_profile(backend: Backend, request: Request) -> Json:
    await _read_numbers(request)
    files, failures = await backend.stop_profile()
    return {"success": not failures, "files": list(map(str, files)), "failures": failures}


def _refuse_web_page(request: Request) -> None:
    if "origin" in request.headers:  # Without a key, any web page could make its visitor's browser send this.
        raise ApiError("a web page may not change the deployment; use curl or `kimi-launch restart`", status=403)


async def _read_numbers(request: Request, *names: str) -> dict[str, int]:
    """Reads these fields from the query or a JSON body. Any other is refused, or a typo would mean every instance."""
    _refuse_web_page(request)
    body = await read_body(request)
    fields = {
        name: int(text) if text.isdecimal() and len(text) < 10 else text for name, text in request.query_params.items()
    }
    fields |= parse_object(body) if body.strip() else {}
    numbers = {}
    for name, value in fields.items():
        if name not in names:
            raise ApiError(f"unknown field {name!r:.80}; this route takes {' and '.join(names) or 'none'}")
        if type(value) is not int:
            raise ApiError(f"{name} must be a whole number", param=name)
        numbers[name] = value
    return numbers
