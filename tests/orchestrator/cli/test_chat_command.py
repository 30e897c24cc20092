import io
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from kimi_launch.orchestrator.cli import main
from kimi_launch.orchestrator.cli.welcome import QUESTION, welcome
from kimi_launch.orchestrator.recipe import read_recipe
from kimi_launch.orchestrator.utils.http_client import server_url
from tests.orchestrator.server.harness import END_OF_MSG, HANG, OPEN, served_model, serving, wait_until
from tests.support.deployments.server import COMMAND

pytestmark = pytest.mark.slow

KEY = "open-sesame"
CLOSE, SEP = OPEN + 1, OPEN + 2
RESPOND = [CLOSE, *b"think", SEP, OPEN, *b"response", SEP]
END = [CLOSE, *b"response", SEP, CLOSE, *b"message", SEP, END_OF_MSG]


@pytest.fixture(scope="module")
def server():
    with serving(served_model(max_seq_len=2048), KEY) as api:
        yield api


@pytest.fixture
def api(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.backend.play(b"hmm", RESPOND, b"Hi ", "漢\u2028".encode(), END)
    return server


@pytest.fixture
def chat(api, monkeypatch, capsys):
    def run(lines, *options, url=f"127.0.0.1:{api.port}"):
        monkeypatch.setattr(sys, "stdin", io.StringIO(lines))
        with pytest.raises(SystemExit) as stop:
            main(["chat", url, *map(str, options)])
        return stop.value.code, *capsys.readouterr()

    return run


def last_prompt(api):
    return bytes(token for token in api.backend.requests[-1].prompt if token < 256).decode()


@pytest.mark.parametrize(
    ("given", "root"),
    [
        ("localhost:8000", "http://localhost:8000"),
        ("[::1]:80/v1/", "http://[::1]"),
        ("https://host/kimi/v1", "https://host/kimi"),
        ("http://host/v1/chat/completions", "http://host"),
    ],
)
def test_the_forms_of_an_address(given, root):
    assert str(server_url(given)) == root


@pytest.mark.parametrize("url", ["", "ftp://localhost", "localhost:port", "localhost:99999", "me:secret@localhost"])
def test_a_bad_address_is_bad_usage(chat, url):
    status, _, stderr = chat("", url=url)
    assert status == 2
    assert "secret" not in stderr


def test_piped_lines_are_one_conversation_with_its_reasoning(api, chat):
    assert chat("one\n\ntwo", "--system", "Be brief") == (0, "Hi 漢\u2028\n" * 2, "hmm\n" * 2)
    prompt = last_prompt(api)
    places = [prompt.index(text) for text in ("Be brief", "one", "hmm", "Hi 漢", "two")]
    assert places == sorted(places)


def test_the_options_reach_the_engine(api, chat):
    api.backend.play(b"abcdef")
    result = chat("one\n", "--no-think", "--temperature", 0, "--max-tokens", 3)
    assert result == (0, "abc\n", "cut off at the token limit\n")
    assert api.backend.requests[-1].sampling.temperature == 0


def test_control_characters_do_not_reach_the_terminal(api, chat):
    api.backend.play(b"\x1b]0;a\x07", RESPOND, b"b\x1b", "[2J\r\x9b\u202e\tc\n".encode(), END)
    assert chat("one\n") == (0, "b[2J\tc\n", "]0;a\n")


def test_a_key_file_outranks_the_environment_and_loopback_needs_no_proxy(chat, monkeypatch, tmp_path):
    (tmp_path / "key").write_text(f"{KEY}\n")
    monkeypatch.setenv("OPENAI_API_KEY", "wrong")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        assert chat("one\n", "--api-key-file", tmp_path / "key")[0] == 0


def test_each_failure_is_one_line(api, chat, monkeypatch, tmp_path):
    def failure(*arguments, **options):
        status, _, stderr = chat(*arguments, **options)
        assert (status, stderr.count("\n")) == (1, 1)
        return stderr

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot reach" in failure("one\n", url=f"127.0.0.1:{closed.getsockname()[1]}")
    assert "answered 400: messages" in failure("long" * 2048)
    assert "answered 404" in failure("one\n", url=f"127.0.0.1:{api.port}/elsewhere")
    assert "cannot read --api-key-file" in failure("one\n", "--api-key-file", tmp_path / "absent")
    api.backend.play(b"a", "rank 1 died")
    assert "rank 1 died" in failure("one\n", "--no-think")
    for key, reason in {"wrong": "refused the API key", "": "needs an API key", "é": "one line of ASCII"}.items():
        monkeypatch.setenv("OPENAI_API_KEY", key)
        assert reason in failure("one\n")


def test_in_a_terminal_a_stopped_or_refused_message_does_not_end_the_chat(api):
    ours, theirs = pty.openpty()
    environment = os.environ | {"NO_COLOR": "", "TERM": "xterm"}
    command = [*COMMAND, "chat", f"http://127.0.0.1:{api.port}/v1"]
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    process = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, env=environment, preexec_fn=interruptible
    )

    def shown_until(text):
        shown = b""
        while text not in shown:
            assert select.select([ours], [], [], 20)[0], shown
            shown += os.read(ours, 4096)
        return shown

    try:
        shown_until(b"> ")
        api.backend.play(b"hmm", RESPOND, b"Well", HANG)
        os.write(ours, b"ne\x01o\n")  # Ctrl-A goes to the start of the line
        assert b"\x1b[2mh" in shown_until(b"Well")
        # Python sees a signal that comes just before it blocks only at the next byte, and this answer sends no more.
        wait_until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_SLEEPING)
        process.send_signal(signal.SIGINT)
        shown_until(b"> ")
        wait_until(lambda: api.backend.cancelled)
        os.write(ours, b"long" * 512 + b"\n")
        assert b"answered 400" in shown_until(b"> ")
        api.backend.play(RESPOND, b"Done", END)
        os.write(ours, b"two\n")
        shown_until(b"> ")
        assert all(text in last_prompt(api) for text in ("one", "Well", "two"))
        os.write(ours, b"\x04")
        assert process.wait(20) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def welcome_text(api, *recipe):
    url = f"http://127.0.0.1:{api.port}"
    recipe = read_recipe(*recipe)
    places = {"url": url, "local_url": url, "node_address": "10.0.0.1", "dashboard_url": None, "run_dir": "run"}
    deployment = SimpleNamespace(
        recipe=recipe, api_key=KEY, ca_file=None, api_key_file=recipe.server.api_key_file, **places
    )
    return "\n".join(welcome(deployment))


def test_the_demo_shows_a_real_exchange_and_calls_the_model_a_toy(api):
    text = welcome_text(api, "demo")
    assert all(part in text for part in ("is a toy", QUESTION, "thinks     hmm", "answers    Hi 漢"))
    assert QUESTION in last_prompt(api)
    api.backend.play("rank 1 died")
    assert "warning: a first request failed" in welcome_text(api, "demo")


def test_other_models_are_asked_nothing_and_the_key_is_not_shown(api):
    text = welcome_text(api, "mini", ["server.api_key_file=/keys/my key"])
    assert "/v1/chat/completions" in text
    assert f"kimi-launch chat http://127.0.0.1:{api.port} --api-key-file '/keys/my key'" in text
    assert not api.backend.requests
    assert KEY not in text


def test_the_welcome_names_the_page_for_agents(api):
    (path,) = re.findall(r"(?m)^  agents +(.+\.md)  ", welcome_text(api, "mini"))
    assert Path(path).read_text().startswith("# Connect an agent")


def test_a_model_that_cannot_chat_gets_a_completion_to_try(tmp_path):
    with serving(served_model(tmp_path)) as api:
        text = welcome_text(api, "mini")
        assert "chat" not in text
        assert api.post("/v1/completions", content=text.split("'")[-2]).is_success


def test_the_chat_line_has_the_commands_path_unless_a_shell_would_find_it(api, monkeypatch, tmp_path):
    (tmp_path / "kimi-launch").touch(0o700)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert " kimi-launch chat " in welcome_text(api, "mini")
    monkeypatch.setenv("PATH", str(tmp_path / "elsewhere"))
    assert f" {tmp_path}/kimi-launch chat " in welcome_text(api, "mini")
