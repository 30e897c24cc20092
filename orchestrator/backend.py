"""This module defines what the HTTP server needs from a running deployment."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kimi_launch.workers.messages import Request, RequestOutput


class Unavailable(Exception):
    """The deployment cannot answer now; the message says why."""


class Refused(Exception):
    """A planned restart or a profile cannot begin; the message says why."""

    def __init__(self, message: str, *, status: int) -> None:
        super().__init__(message)
        self.status = status  # of the HTTP response


class ProfileResult(NamedTuple):
    """A profile leaves a trace for each rank that took a step, or else the reason why that rank has none."""

    files: list[Path]
    failures: list[str]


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

        Raises `Refused`, or `Unavailable` if one does not come back.
        """

    async def start_profile(self, instance: int | None, num_steps: int) -> list[Path]:
        """Has the ranks of that instance, or of all that serve, record their next steps. Returns their files' paths.

        Raises `Refused` or `Unavailable`.
        """

    async def stop_profile(self) -> ProfileResult:
        """Ends the latest profile, unless it has ended by itself, and returns once its traces are saved."""

    def unhealthy_reason(self) -> str | None:
        """Returns why the deployment is not healthy, or None if it is."""

    async def status(self) -> dict[str, Any]:
        """Returns the body of `GET /status`."""
