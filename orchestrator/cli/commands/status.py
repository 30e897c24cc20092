"""This module implements `kimi-launch status`."""

import json
import time
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kimi_launch.orchestrator.cli.options import JsonOption
from kimi_launch.orchestrator.cli.server_options import KeyFileOption, UrlArgument, connector
from kimi_launch.workers.spec.errors import LaunchError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from kimi_launch.orchestrator.utils.http_client import ServerClient

_REFRESH_S = 2.0
_TIMEOUT_S = 10.0


def status(
    url: UrlArgument = "",
    as_json: JsonOption = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh until Ctrl-C; with --json, a line each time.")
    ] = False,
    api_key_file: KeyFileOption = None,
) -> None:
    """Show a running server's ranks, load and caches.

    Without --watch, the exit status is 1 if the server is not healthy.
    """
    from rich.console import Console

    with closing(connector(url, api_key_file, _TIMEOUT_S)()) as server:
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(server, as_json)
            return
        overview, drawing = _look(server)
    if as_json:
        typer.echo(json.dumps(overview, indent=2))
    else:
        Console().print(drawing)
    if overview["trouble"] is not None:
        raise typer.Exit(1)


def _watch(server: "ServerClient", as_json: bool) -> None:
    from rich.console import Console
    from rich.live import Live

    console = Console()
    if console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(_look(server)[1], refresh=True)
                time.sleep(_REFRESH_S)
    while True:
        overview, drawing = _look(server)
        if as_json:
            typer.echo(json.dumps(overview))
        else:
            console.print(drawing, "")
        time.sleep(_REFRESH_S)


def _look(server: "ServerClient") -> tuple[dict[str, Any], "RenderableType"]:
    from kimi_launch.orchestrator.monitoring.terminal import draw

    overview = server.get("/overview")
    try:
        return overview, draw(overview)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise LaunchError(f"{server.url} did not answer as this version of kimi-launch does") from None
