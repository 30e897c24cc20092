"""This module runs the `-- COMMAND` of a launch."""

import os
import subprocess
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

from kimi_launch.orchestrator.launcher.deployment import Deployment
from kimi_launch.orchestrator.utils.processes import die_with_parent
from kimi_launch.orchestrator.utils.proxy import bypassing_proxy
from kimi_launch.workers.spec.errors import LaunchError

_POLL_S = 0.1
_GRACE_S = 5
_CLAUDE_FAMILIES = ("HAIKU", "SONNET", "OPUS", "FABLE")  # Claude Code's subagents may ask for any of them


def run_client(command: list[str], deployment: Deployment) -> int:
    """Returns the command's exit status, as a shell would give it. It is ended if the deployment ends first."""
    environment = {
        **bypassing_proxy(os.environ, urlsplit(deployment.local_url).hostname, deployment.node_address),
        "OPENAI_BASE_URL": f"{deployment.local_url}/v1",
        "OPENAI_API_KEY": deployment.api_key or "none",  # OpenAI's clients insist on one
        **_anthropic_variables(deployment),
        **_trust_variables(deployment),
    }
    try:
        client = subprocess.Popen(command, env=environment, preexec_fn=die_with_parent)
    except OSError as error:
        raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from None
    try:
        while (status := client.poll()) is None:
            deployment.wait(_POLL_S)
    finally:
        if client.poll() is None:
            _end_tree(psutil.Process(client.pid))
    return status if status >= 0 else 128 - status


def _anthropic_variables(deployment: Deployment) -> dict[str, str]:
    """Returns what Anthropic's SDKs and Claude Code read."""
    models = ["ANTHROPIC_MODEL", *(f"ANTHROPIC_DEFAULT_{family}_MODEL" for family in _CLAUDE_FAMILIES)]
    return {
        "ANTHROPIC_BASE_URL": deployment.local_url,
        "ANTHROPIC_AUTH_TOKEN": deployment.api_key or "none",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(deployment.max_seq_len),
        **dict.fromkeys(models, deployment.recipe.server.served_model_name),
    }


def _trust_variables(deployment: Deployment) -> dict[str, str]:
    """Returns what makes Python, curl and Node trust the server. The file includes the user's own SSL_CERT_FILE."""
    if deployment.ca_file is None:
        return {}
    others = {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"} - os.environ.keys()
    return dict.fromkeys(["SSL_CERT_FILE", *others], str(deployment.ca_file))


def _end_tree(root: psutil.Process) -> None:
    alive = [root, *root.children(recursive=True)]
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in alive:
            with suppress(psutil.Error):
                end(process)
        _, alive = psutil.wait_procs(alive, timeout=_GRACE_S)
