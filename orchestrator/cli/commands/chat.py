"""This module implements `kimi-launch chat`."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kimi_launch.orchestrator.cli.server_options import KeyFileOption, UrlArgument, connector

if TYPE_CHECKING:
    from kimi_launch.orchestrator.utils.http_client import ServerClient

INTERRUPTED = 130  # a shell's status for SIGINT


def chat(
    url: UrlArgument = "",
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    no_think: Annotated[bool, typer.Option("--no-think", help="Answer without reasoning first.")] = False,
    temperature: Annotated[float | None, typer.Option(min=0, metavar="T", help="0 takes the likeliest token.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The longest answer, reasoning included.")
    ] = None,
    api_key_file: KeyFileOption = None,
) -> None:
    """Chat with a running server.

    Each line, typed or piped, is one message. Ctrl-C stops an answer and Ctrl-D leaves.
    """
    from kimi_launch.orchestrator.utils.http_client import RequestRefused, printable

    connect = connector(url, api_key_file)
    thinking = {"type": "disabled"} if no_think else None
    options = {"temperature": temperature, "max_tokens": max_tokens, "thinking": thinking}
    request: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    history = [{"role": "system", "content": system}] if system else []
    typed = sys.stdin.isatty()
    for stream in (sys.stdin, sys.stdout):
        with suppress(AttributeError):
            stream.reconfigure(errors="replace")  # type: ignore[union-attr]

    with closing(connect()) as server:
        # Asking now reports a wrong address or key before anything has been typed.
        match server.get("/v1/models"):
            case {"data": [{"id": str(name)}, *_]}:
                request["model"] = name
                if typed:
                    _note(f"{printable(name)} at {server.url}. Ctrl-C stops an answer and Ctrl-D leaves.")
        for line in _typed_lines() if typed else sys.stdin:
            if not line.strip():
                continue
            question = {"role": "user", "content": line.rstrip("\r\n")}
            answer = {"role": "assistant", "reasoning_content": "", "content": ""}
            try:
                _stream(server, request | {"messages": [*history, question]}, answer)
            except KeyboardInterrupt:
                if not typed:
                    raise typer.Exit(INTERRUPTED) from None
                _note("stopped")
            except RequestRefused as error:
                if not typed or error.status == 401:
                    raise
                _note(f"kimi-launch: {error}")
                continue
            if answer["content"]:
                history += [question, answer]


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing and a history)

    while True:
        try:
            if sys.stdout.isatty():
                yield input("> ")
            else:  # `input` would write its prompt among the answers
                typer.echo("> ", nl=False, err=True)
                yield input()
        except KeyboardInterrupt:
            typer.echo(err=True)
        except EOFError:
            typer.echo(err=True)
            return


def _stream(server: "ServerClient", request: dict[str, Any], answer: dict[str, str]) -> None:
    """Shows the answer as it comes and adds it to `answer`, so that the start of a stopped one is kept."""
    from kimi_launch.orchestrator.utils.http_client import printable

    cut_off = False
    with server.stream("/v1/chat/completions", request) as events, closing(_Screen()) as screen:
        for choice in (choice for event in events for choice in event.get("choices") or ()):
            cut_off = cut_off or choice.get("finish_reason") == "length"
            for field in ("reasoning_content", "content"):
                text = (choice.get("delta") or {}).get(field) or ""
                answer[field] += text
                screen.write(printable(text), reasoning=field != "content")
    if cut_off:
        _note("cut off at the token limit")


class _Screen:
    """Reasoning goes to stderr, so that a pipe gets the answers alone."""

    def __init__(self) -> None:
        self._reasoning = False
        self._line_open = False

    def write(self, text: str, *, reasoning: bool) -> None:
        if not text:
            return
        if reasoning != self._reasoning:
            self.close()
        self._reasoning, self._line_open = reasoning, not text.endswith("\n")
        typer.echo(_dim(text) if reasoning else text, nl=False, err=reasoning)

    def close(self) -> None:
        if self._line_open:
            self._line_open = False
            typer.echo(err=self._reasoning)


def _note(text: str) -> None:
    typer.echo(text, err=True)


def _dim(text: str) -> str:
    return text if os.environ.get("NO_COLOR") else typer.style(text, dim=True)
