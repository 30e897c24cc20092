"""This module implements `kimi-launch restart`."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated

import typer

from kimi_launch.orchestrator.cli.server_options import KeyFileOption, UrlArgument, connector
from kimi_launch.workers.spec.errors import LaunchError

if TYPE_CHECKING:
    from kimi_launch.orchestrator.utils.http_client import ServerClient

_REFRESH_S = 0.5
_TIMEOUT_S = 10.0


def restart(
    url: UrlArgument = "",
    instance: Annotated[
        int | None, typer.Option(min=0, help="Only this one, which may also be one that has failed.", metavar="N")
    ] = None,
    api_key_file: KeyFileOption = None,
) -> None:
    """Drain and restart a running server's instances, one at a time.

    Requests that outlast the drain go on elsewhere. The restart continues if this command is interrupted.
    """
    from kimi_launch.orchestrator.utils.text import counted

    ended = threading.Event()
    threading.Thread(target=_show_states, args=(connector(url, api_key_file, _TIMEOUT_S), ended), daemon=True).start()
    with closing(connector(url, api_key_file)()) as server:
        try:
            restarted = server.post("/restart", {"instance": instance}).get("restarted", [])
        finally:
            ended.set()
    typer.echo(f"restarted {counted(len(restarted), 'instance')}")


def _show_states(connect: Callable[[], "ServerClient"], ended: threading.Event) -> None:
    """Prints each change of an instance's state. The request itself reports whatever goes wrong."""
    from kimi_launch.orchestrator.utils.http_client import one_line

    shown: dict[int, object] = {}
    with suppress(LaunchError, LookupError, TypeError), closing(connect()) as server:
        while not ended.wait(_REFRESH_S):
            for index, each in enumerate(server.get("/status")["instances"]):
                if shown.get(index, "serving") != each["state"]:
                    shown[index] = each["state"]
                    typer.echo(f"instance {index} is {one_line(each['state'])}", err=True)
