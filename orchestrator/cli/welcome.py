"""This module writes what `serve` prints once the server is ready."""

import getpass
import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from importlib.resources import files
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from kimi_launch.orchestrator.utils.addresses import is_loopback
from kimi_launch.orchestrator.utils.http_client import RequestRefused, ServerClient, printable, server_url
from kimi_launch.workers.spec.errors import LaunchError

if TYPE_CHECKING:
    from kimi_launch.orchestrator.launcher.deployment import Deployment

TOY = "nano-k3"
QUESTION = "What is kimi-launch?"
MAX_TOKENS = 160
TIMEOUT_S = 60.0

_HELLO = [{"role": "user", "content": "Hello"}]


def welcome(deployment: "Deployment") -> Iterator[str]:
    yield f"{deployment.recipe.server.served_model_name} is ready at {deployment.url}"
    if deployment.api_key_file:
        yield _row("key", f"in {deployment.api_key_file}")
    yield _row("status", f"{deployment.url}/")
    if deployment.dashboard_url:
        token_file = deployment.dashboard_token_file
        token = f"the token in {token_file}" if token_file else "the cluster's token"
        yield _row("dashboard", f"{deployment.dashboard_url}  (sign in with {token})")
    if tunnel := _tunnel(deployment):
        yield _row("tunnel", f"{tunnel}  (from your own machine)")
    yield _row("logs", str(deployment.run_dir))
    try:
        url = server_url(deployment.local_url)
        with closing(ServerClient(url, deployment.api_key, TIMEOUT_S, deployment.ca_file)) as server:
            yield from _things_to_try(deployment, server)
            if deployment.recipe.model == TOY:
                yield f"\n{TOY} is a toy with K3's architecture. It knows a few dozen answers, and nothing else."
                yield from _first_exchange(server)
    except LaunchError as error:  # whether the deployment has failed is for its supervisor to say
        yield f"warning: a first request failed: {error}"


def _tunnel(deployment: "Deployment") -> str | None:
    """Returns the command that brings what listens only on loopback to the same ports of another machine."""
    places = [urlsplit(url) for url in (deployment.url, deployment.dashboard_url) if url]
    forwards = [("-L", f"{place.port}:{place.netloc}") for place in places if is_loopback(place.hostname or "")]
    if not forwards:
        return None
    destination = deployment.node_address
    with suppress(KeyError, OSError):  # a container's user may have no name
        destination = f"{getpass.getuser()}@{destination}"
        if login_node := os.environ.get("SLURM_SUBMIT_HOST"):  # compute nodes are seldom reached directly
            forwards.append(("-J", f"{getpass.getuser()}@{login_node}"))
    return shlex.join(["ssh", "-N", *(word for forward in forwards for word in forward), destination])


def _things_to_try(deployment: "Deployment", server: ServerClient) -> Iterator[str]:
    key_file = deployment.api_key_file
    quoted = None if key_file is None else shlex.quote(str(key_file))
    chats = _tokenizes(server, messages=_HELLO)
    if chats:
        route, body = "chat/completions", json.dumps({"messages": _HELLO})
    else:
        prompt = "Hello" if _tokenizes(server, prompt="Hello") else [1, 2, 3]
        route, body = "completions", json.dumps({"prompt": prompt, "max_tokens": 16})
    curl = f"curl {shlex.quote(f'{deployment.url}/v1/{route}')} -H 'Content-Type: application/json'"
    ca_file = deployment.ca_file and shlex.quote(str(deployment.ca_file))
    if ca_file:
        curl += f" --cacert {ca_file}"
    if quoted:
        curl += f' -H @<(echo "Authorization: Bearer $(cat {quoted})")'  # so that `ps` never shows it
    yield _row("try", f"{curl} -d '{body}'")
    if chats:
        key = f" --api-key-file {quoted}" if quoted else ""
        trust = f"SSL_CERT_FILE={ca_file} " if ca_file else ""
        yield _row("or", f"{trust}{_program()} chat {shlex.quote(deployment.url)}{key}")
        yield _row("agents", f"{_page('agents.md')}  (Claude Code, Codex, opencode and the SDKs)")


def _page(name: str) -> str:
    """Returns the path of one of the manual's pages, which the package ships."""
    return os.path.realpath(str(files("kimi_launch") / "docs" / name))


def _program() -> str:
    """`make demo` runs the command from a virtual environment that is not on the PATH."""
    beside_python = shutil.which("kimi-launch", path=os.path.dirname(sys.executable))
    return shlex.quote(beside_python) if beside_python and not shutil.which("kimi-launch") else "kimi-launch"


def _tokenizes(server: ServerClient, **body: object) -> bool:
    """This runs no step, so it leaves the caches and counters alone."""
    try:
        server.post("/tokenize", body)
    except RequestRefused as error:
        if error.status != 400:
            raise
        return False
    return True


def _first_exchange(server: ServerClient) -> Iterator[str]:
    yield _row("you", QUESTION)
    request = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": MAX_TOKENS}
    message = server.post("/v1/chat/completions", request)["choices"][0]["message"]
    for label, field in (("thinks", "reasoning_content"), ("answers", "content")):
        if text := " ".join(printable(message.get(field) or "").split()):
            yield _row(label, text)


def _row(label: str, text: str) -> str:
    return f"  {label:<11}{text}"
