"""The command's own process meets closed streams, Ctrl-C and a full disk."""

import os
import subprocess
import sys
import textwrap

import pytest

from kimi_launch.orchestrator.cluster.protocol import Notice, Progress
from kimi_launch.orchestrator.launcher.display import Display


def run(body, before="", wrapper=(), **streams):
    """Runs the entry point with `body` as the code of its command."""
    script = f"""
import signal, socket, sys, types, weakref
from kimi_launch import orchestrator
from kimi_launch.__main__ import main
def command():
{textwrap.indent(textwrap.dedent(body), "    ")}
{before or "orchestrator.cli = types.SimpleNamespace(main=command)"}
main()
"""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([*wrapper, sys.executable, "-c", script], text=True, **streams)


@pytest.fixture(params=[os.pipe, os.openpty], ids=["pipe", "terminal"])
def abandoned(request):
    """Gives a descriptor whose other end has gone."""
    far, near = request.param()
    os.close(far)
    yield near
    os.close(near)


def test_a_command_goes_on_when_its_stderr_has_no_reader(abandoned):
    done = run("import typer; typer.echo('a', err=True); print('b', file=sys.stderr); print('on')", stderr=abandoned)
    assert (done.returncode, done.stdout) == (0, "on\n")


def test_no_socket_takes_the_place_of_a_closed_stream():
    body = "import typer; typer.echo('a', err=True); sys.exit(7 if socket.socket().fileno() > 2 else 1)"
    assert run(body, wrapper=["sh", "-c", '"$@" <&- >&- 2>&-', "sh"]).returncode == 7


def test_a_launch_from_python_goes_on_too(abandoned, monkeypatch, capfd):
    with open(abandoned, "w", closefd=False) as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        display = Display()
        for event in Notice("a rank died"), Progress("loading", 1, 2):
            display.show(event)
        display.close()
        with pytest.raises(OSError, match=r"Broken pipe|Input/output error"):
            stream.flush()
        os.dup2(1, abandoned)
    assert "a rank died" in capfd.readouterr().out


INTERRUPTING_FINDER = """
find_spec = lambda name, *_: signal.raise_signal(signal.SIGINT) if name == "typer" else None
sys.meta_path.insert(0, types.SimpleNamespace(find_spec=find_spec))
"""
CONVERTED = """
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt as error:
    raise ImportError("initialization failed") from error
"""
SWALLOWED = "held = set(); reference = weakref.ref(held, lambda _: signal.raise_signal(signal.SIGINT)); del held"


@pytest.mark.parametrize(
    ("body", "before"),
    [("pass", INTERRUPTING_FINDER), (CONVERTED, ""), (SWALLOWED, "")],
    ids=["the first imports", "one that turns it into an error", "a callback"],
)
def test_ctrl_c_during_imports_gives_one_line(body, before):
    done = run(body, before, wrapper=["env", "--default-signal=INT"])
    assert (done.returncode, done.stderr) == (130, "kimi-launch: interrupted\n")


def test_a_full_disk_gives_one_line():
    done = run("open('/dev/full', 'wb', buffering=0).write(b'a')")
    assert done.returncode == 1
    assert done.stderr == "kimi-launch: cannot write a file: No space left on device; make room for it\n"
