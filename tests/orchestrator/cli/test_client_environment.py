"""What the `-- COMMAND` of a launch finds in its environment."""

import time
from types import SimpleNamespace

import pytest

from kimi_launch.orchestrator.cli.client import run_client
from kimi_launch.orchestrator.recipe import read_recipe


@pytest.mark.parametrize(("key", "given"), [("secret", "secret"), (None, "none")])
def test_clients_of_both_vendors_are_pointed_at_the_server(capfd, monkeypatch, key, given):
    monkeypatch.setenv("ANTHROPIC_MODEL", "claude")
    recipe = read_recipe("demo", ["server.served_model_name=toy"])
    url = "http://127.0.0.1:1"
    deployment = SimpleNamespace(
        local_url=url,
        node_address="127.0.0.1",
        api_key=key,
        ca_file=None,
        recipe=recipe,
        max_seq_len=4096,
        wait=time.sleep,
    )
    expected = {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_KEY": given,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": given,
        "ANTHROPIC_MODEL": "toy",
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": "toy",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "4096",
    }
    assert run_client(["printenv", *expected], deployment) == 0
    assert capfd.readouterr().out.split() == list(expected.values())
