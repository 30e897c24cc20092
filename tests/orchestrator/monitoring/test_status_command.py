import json
import os
import signal
import subprocess

import pytest

from kimi_launch.orchestrator.cli import main
from kimi_launch.orchestrator.utils.http_client import ServerClient
from tests.orchestrator.server.harness import wait_until
from tests.support.deployments.server import COMMAND

NAME = "[bold]mini\x1b[2J"
KEY = "sesame"


@pytest.fixture
def status(api, capsys, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def run(*arguments, url=str(api.base_url)):
        with pytest.raises(SystemExit) as stop:
            main(["status", url, *arguments])
        return stop.value.code, *capsys.readouterr()

    return run


def test_it_shows_ranks_load_and_caches(api, status):
    api.choice(max_tokens=5)
    for fields in ({"n": 0}, {"top_p": 2}, {"model": "other"}):
        api.complete(**fields)
    wait_until(lambda: api.get("/overview").json()["history"])
    code, out, _ = status()
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert code == 0
    assert lines[0].startswith("[bold]mini[2J serving TEP4")
    assert lines[1] == "route falls back from triton to torch: it differs. Slower."
    assert "node-1 3 follower idle 17 153.0 GiB 160.0 GiB" in lines
    assert "tokens 5 generated, 2 in prompts, 0 cached" in lines
    assert "failed requests 2 with 400, 1 with 404" in lines
    assert "host cache 8.0 GiB of 64.0 GiB, 128 tokens hit" in lines
    assert any(line.startswith("waiting 5 sequences █") for line in lines)


def test_it_shows_instances_and_their_roles(fleet, status):
    code, out, _ = status()
    assert code == 0
    assert {
        "0 prefill TEP2 serving 3 5 11 2",
        "1 decode TEP2 restarting 0 9 12 1",
        "instance 1: rank 3 <b>[died]",
        "node-1 3 1 follower idle 17 153.0 GiB 160.0 GiB",
        "resumed 4, and 6 paused now",
        "handed over 10, and 8 failed; 5,000 tokens",
    } <= {" ".join(line.split()) for line in out.splitlines()}


def test_it_reads_a_server_from_before_instances(api, status, monkeypatch):
    overview = api.get("/overview").json()
    added = "instances resumed_requests paused_requests handed_over_requests failed_handovers transferred_tokens"
    for key in added.split():
        del overview[key]
    for each in overview["ranks"] + overview["replicas"]:
        del each["instance"]
    del overview["totals"]["failed_requests"]
    monkeypatch.setattr(ServerClient, "get", lambda *_: overview)
    code, out, _ = status()
    assert code == 0
    assert "node-1 3 follower idle 17" in " ".join(out.split())


def test_trouble_is_shown_as_text_and_fails_the_command(api, status):
    api.backend.reason = "rank 1 [/died]\x1b]0;title\x07"
    code, out, _ = status()
    assert code == 1
    assert "rank 1 [/died]]0;title" in out
    code, out, _ = status("--json")
    assert (code, json.loads(out)["trouble"]) == (1, api.backend.reason)


def test_each_mistake_gets_one_line(status, monkeypatch):
    assert status(url="ftp://127.0.0.1")[0] == 2
    monkeypatch.delenv("OPENAI_API_KEY")
    code, _, err = status()
    assert (code, err.count("\n")) == (1, 1)
    assert "needs an API key" in err
    monkeypatch.setattr(ServerClient, "get", lambda *_: {"state": "of another program"})
    code, _, err = status()
    assert (code, err.count("\n")) == (1, 1)
    assert "this version of kimi-launch" in err


@pytest.mark.slow
@pytest.mark.parametrize(("arguments", "terminal"), [(["--json"], "0"), ([], "0"), ([], "1")])
def test_watching_follows_the_server_until_ctrl_c(api, arguments, terminal):
    with subprocess.Popen(
        [*COMMAND, "status", str(api.base_url), "--watch", *arguments],
        env=os.environ | {"OPENAI_API_KEY": KEY, "TTY_COMPATIBLE": terminal, "TERM": "xterm"},
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as watcher:
        try:
            assert "serving" in watcher.stdout.readline()
            api.backend.report["state"] = "restarting"
            assert any("restarting" in line for line in watcher.stdout)
        finally:
            watcher.send_signal(signal.SIGINT)
        assert watcher.wait(10) == 0
