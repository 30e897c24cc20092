import importlib
import signal
import time
from contextlib import ExitStack, suppress

import pytest

from kimi_launch.orchestrator.cli.signals import stop_signals, until_signalled
from kimi_launch.workers.spec.errors import LaunchError


@pytest.fixture(autouse=True)
def restored_handlers():
    handlers = {number: signal.getsignal(number) for number in stop_signals()}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_a_signal_during_the_clean_up_does_not_hide_the_failure():
    cleaned = []

    def launch():
        with ExitStack() as stack:
            stack.callback(cleaned.append, "the rest")
            stack.callback(signal.raise_signal, signal.SIGTERM)
            raise LaunchError("a node did not join")

    with pytest.raises(LaunchError, match="did not join"), until_signalled():
        launch()
    assert cleaned == ["the rest"]


def test_a_failure_that_was_dealt_with_does_not_come_back():
    with until_signalled() as caught:
        with suppress(LaunchError):
            raise LaunchError("the first try")
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the block went on")
    assert caught == [signal.SIGINT]


def test_a_signal_during_an_import_takes_effect_after_it(tmp_path, monkeypatch):
    source = "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\nexcept BaseException:\n    pass\n"
    (tmp_path / "swallows_everything.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with until_signalled() as caught:
        importlib.import_module("swallows_everything")
        time.sleep(10)
        pytest.fail("the block went on")
    assert caught == [signal.SIGINT]
