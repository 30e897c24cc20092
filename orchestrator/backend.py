"""What the HTTP routes need from a running deployment."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from kimi_launch.workers.messages import Request, RequestOutput


class Unavailable(Exception):
    """The deployment cannot answer now; the message says why."""


class Backend(Protocol):
    def generate(self, request: Request) -> AsyncGenerator[RequestOutput, None]:
        """The request's outputs, the last with a finish reason. Closing it early cancels the request.

        Raises `Unavailable`, at first or part-way, if the ranks are not serving.
        """

    def unhealthy_reason(self) -> str | None:
        """Why the deployment is not healthy, or None."""

    async def status(self) -> dict[str, Any]:
        """The body of `GET /status`."""
