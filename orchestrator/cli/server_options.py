"""This module defines the arguments that point `chat`, `status` and `bench` at a running server."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from kimi_launch.orchestrator.utils.http_client import ServerClient

UrlArgument = Annotated[
    str,
    typer.Argument(
        metavar="URL", envvar="OPENAI_BASE_URL", help="The server, such as http://127.0.0.1:8000.", show_default=False
    ),
]
KeyFileOption = Annotated[
    Path | None, typer.Option("--api-key-file", metavar="FILE", help="Holds the API key.  [default: $OPENAI_API_KEY]")
]


def connector(url: str, key_file: Path | None, timeout_s: float | None = None) -> Callable[[], "ServerClient"]:
    """Returns a function that makes a new client at each call."""
    from kimi_launch.orchestrator.utils.http_client import ServerClient, client_key, server_url

    try:
        _refuse_lookalikes(url.strip())
        root = server_url(url)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="URL or OPENAI_BASE_URL") from None
    return partial(ServerClient, root, client_key(key_file), timeout_s)


def _refuse_lookalikes(url: str) -> None:
    """Refuses a bare port and a run folder. Both would pass for a host's name, and the key would be sent there."""
    if url.isdecimal():
        raise ValueError(f"give the host too, as in 127.0.0.1:{url}")
    if url and os.path.isfile(endpoint := os.path.join(url, "endpoint.json")):
        raise ValueError(f"that is a run folder; give the `url` in {endpoint}")
