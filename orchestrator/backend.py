"""This module defines what the HTTP server needs from a running deployment."""

from collections.abc import Callable
from typing import Any, Protocol

from kimi_launch.workers.messages import Request, RequestOutput


class Unavailable(Exception):
    """The deployment cannot answer now; the message says why."""


class RestartRefused(Exception):
    """A planned restart cannot begin; the message says why."""

    def __init__(self, message: str, *, status: int) -> None:
        super().__init__(message)
        self.status = status  # of the HTTP response


class OutputListener(Protocol):
    """A listener takes one request's outputs as they arrive, so that a token wakes no task. It never raises."""

    def add(self, output: RequestOutput) -> bool:
        """Returns whether it wants more. The last output has a finish reason, and False before that aborts."""

    def fail(self, error: Exception) -> None:
        """Ends the request, at first or part-way. The error is `Unavailable` if no instance can serve it."""


Abort = Callable[[], None]  # It does nothing once its request has ended.


class Backend(Protocol):
    """A backend generates tokens for the HTTP server, as an engine client does in vLLM."""

    def submit(self, request: Request, listener: OutputListener) -> Abort:
        """Starts the request, and returns the function that aborts it."""

    async def reset_prefix_cache(self) -> None:
        """Returns once every replica has forgotten all cached prefixes. Running requests go on.

        Raises `Unavailable` if the ranks are not serving, or fail meanwhile.
        """

    async def restart(self, instance: int | None) -> list[int]:
        """Drains and restarts that instance, or each in turn, and returns their numbers once they serve again.

        Raises `RestartRefused`, or `Unavailable` if one does not come back.
        """

    def unhealthy_reason(self) -> str | None:
        """Returns why the deployment is not healthy, or None if it is."""

    async def status(self) -> dict[str, Any]:
        """Returns the body of `GET /status`."""
