"""This module implements `kimi-launch join`."""

from pathlib import Path
from typing import Annotated

import typer

from kimi_launch.orchestrator.cli.signals import until_signalled


def join(
    context: typer.Context,
    launch: Annotated[
        str,
        typer.Argument(
            metavar="ADDRESS|RUN_FOLDER", help="The HOST:PORT that the launch printed, or its run folder if shared."
        ),
    ],
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With an address: the token, instead of RAY_AUTH_TOKEN.")
    ] = None,
    node_address: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="This node's address or interface. Default: the one facing the head."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0, metavar="SECONDS", help="How long to wait for a launch in the run folder.")
    ] = 900,
) -> None:
    """Add this machine to a launch that spans several nodes.

    It stays until that launch ends.
    """
    with until_signalled():
        from kimi_launch.orchestrator.node.join import join_address, join_folder
        from kimi_launch.orchestrator.utils.addresses import split_address

        if head := split_address(launch):
            join_address(head, token_file, node_address, _say)
        elif token_file is not None:
            context.fail(f"--token-file goes with the head's HOST:PORT, and {launch!r} is not one.")
        else:
            join_folder(Path(launch), node_address, timeout, _say)


def _say(text: str) -> None:
    typer.echo(text, err=True)
