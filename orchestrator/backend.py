"""This module defines what the HTTP server needs from a running deployment."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from kimi_launch.workers.messages import Request, RequestOutput


class Unavailable(Exception):
    """The deployment cannot answer now; the message says why."""


class Backend(Protocol):
    """A backend generates tokens for the HTTP server, as an engine client does in vLLM."""

    def generate(self, request: Request) -> AsyncGenerator[RequestOutput, None]:
        """Yields the request's outputs, the last with a finish reason. Closing it early aborts the request.

        Raises `Unavailable`, at first or part-way, if the ranks are not serving.
        """

    async def reset_prefix_cache(self) -> None:
        """Returns once every replica has forgotten all cached prefixes. Running requests go on.

        Raises `Unavailable` if the ranks are not serving, or fail meanwhile.
        """

    def unhealthy_reason(self) -> str | None:
        """Returns why the deployment is not healthy, or None if it is."""

    async def status(self) -> dict[str, Any]:
        """Returns the body of `GET /status`."""
