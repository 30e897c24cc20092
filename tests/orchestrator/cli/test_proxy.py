"""With a proxy in the environment, a deployment's own addresses go past it, and others do not."""

import os
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from kimi_launch.orchestrator.cli.client import run_client
from kimi_launch.orchestrator.utils import http_client
from kimi_launch.orchestrator.utils.http_client import RequestRefused, ServerClient, server_url
from kimi_launch.orchestrator.utils.proxy import bypassing_proxy
from tests.orchestrator.server.harness import served_model, serving
from tests.support.deployments.proxy import site_proxy

CLIENT = """
import contextlib, os, urllib.error, urllib.request
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/models")
with contextlib.suppress(urllib.error.HTTPError):
    urllib.request.urlopen("http://127.0.0.9:9/elsewhere")
"""


@pytest.fixture
def proxy(monkeypatch):
    with site_proxy() as proxy:
        for name, value in proxy.env.items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, "localhost,127.0.0.1,::1,10.0.0.1"),
        ({"no_proxy": ".site, localhost", "NO_PROXY": "a,.site"}, ".site,localhost,a,127.0.0.1,::1,10.0.0.1"),
        ({"NO_PROXY": "*"}, "*"),
    ],
)
def test_both_spellings_keep_the_users_own_exceptions(own, expected):
    environment = bypassing_proxy(own | {"https_proxy": "p"}, "10.0.0.1", None)
    assert environment == {"https_proxy": "p", "no_proxy": expected, "NO_PROXY": expected}


def test_a_launchs_client_bypasses_the_proxy_only_for_the_deployment(proxy):
    with serving(served_model()) as api:
        url = f"http://127.0.0.1:{api.port}"
        deployment = SimpleNamespace(
            local_url=url, node_address="127.0.0.1", api_key=None, ca_file=None, wait=lambda _: None
        )
        deployment.recipe, deployment.max_seq_len = SimpleNamespace(server=SimpleNamespace(served_model_name="toy")), 64
        assert run_client([sys.executable, "-c", CLIENT], deployment) == 0
    assert proxy.requests == ["GET http://127.0.0.9:9/elsewhere HTTP/1.1"]
    assert os.environ["no_proxy"] == ""  # the launcher's own downloads go by this


def test_our_commands_name_the_proxy_when_it_refuses_another_machine(proxy):
    client = ServerClient(server_url("server.invalid:8000"), None)
    with closing(client), pytest.raises(RequestRefused, match=r"add server\.invalid to no_proxy"):
        client.get("/health")
    assert len(proxy.requests) == 1


def test_our_commands_know_this_machine_by_any_of_its_addresses(monkeypatch):
    monkeypatch.setattr("psutil.net_if_addrs", lambda: {"ib0": [SimpleNamespace(address="10.0.0.1")]})
    hosts = "10.0.0.1", os.uname().nodename.lower(), "10.0.0.2"
    assert [http_client._is_this_machine(host) for host in hosts] == [True, True, False]
