"""The help, and a beginner's slips."""

import pytest

from kimi_launch.orchestrator.cli import main, with_default_command
from kimi_launch.orchestrator.recipe.reading import shipped_recipes
from kimi_launch.orchestrator.utils.http_client import ServerClient
from kimi_launch.workers.spec.errors import LaunchError

CLIENTS = ["chat", "status", "bench"]


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    def never_sent(server, _):
        raise LaunchError(f"would ask {server.url}")

    def run(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code, "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(ServerClient, "get", never_sent)
    return run


def test_the_help_lists_the_recipes_and_cuts_no_summary_short(run):
    status, text = run("--help")
    assert status == 0
    assert text.partition("Shipped recipes:")[2].replace(",", " ").split() == shipped_recipes()
    assert "..." not in text.partition("Commands:")[2]


def test_help_is_also_a_word(run):
    assert run("help") == run("--help")
    assert run("help plan") == run("plan --help")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("chek demo", "Did you mean 'check'"),
        ("docter", "Did you mean 'doctor'"),
        ("run demo", "No such command 'run'"),
        ("demoo", "one of: 4x_tep16_gb300, demo,"),
        ("demo max_batch_size=4", "--set KEY=VALUE"),
        ("check demo --set max_batch_size 4", "--set KEY=VALUE"),
        ("sbatch demo python client.py", "goes after `--`"),
    ],
)
def test_a_slip_is_named(run, line, words):
    status, text = run(line)
    assert status == 2
    assert words in text


def test_a_recipe_may_have_a_name_like_a_commands(run, tmp_path):
    (tmp_path / "chek").touch()
    for name in ("chek", *shipped_recipes()):
        assert with_default_command([name]) == ["serve", name]


@pytest.mark.parametrize("command", CLIENTS)
def test_a_client_takes_the_address_that_a_launch_gives_it(run, monkeypatch, command):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    assert run(command) == (1, "kimi-launch: would ask http://127.0.0.1:1\n")


@pytest.mark.parametrize("command", CLIENTS)
@pytest.mark.parametrize(("given", "words"), [("", "give an address"), ("80", "127.0.0.1:80"), ("job", "job/endpoint")])
def test_what_is_no_address_is_not_asked(run, tmp_path, command, given, words):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "endpoint.json").touch()
    status, text = run(f"{command} {given}")
    assert status == 2
    assert words in text
