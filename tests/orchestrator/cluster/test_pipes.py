import _thread
import multiprocessing
import signal
import threading

import pytest

from kimi_launch.orchestrator.utils.pipes import readable


def test_a_pipe_is_readable_with_a_message_or_at_its_end():
    pipe, far_end = multiprocessing.Pipe()
    assert not readable(pipe, 0)
    assert not readable(pipe, 0.01)
    far_end.send("news")
    assert readable(pipe, 0)
    assert pipe.recv() == "news"
    far_end.close()
    assert readable(pipe)


def test_a_signal_that_does_not_interrupt_the_wait_still_ends_it():
    def stop(*_):
        raise TimeoutError

    pipe, far_end = multiprocessing.Pipe()
    rescue = threading.Timer(20, far_end.send, ["the signal was slept through"])
    previous = signal.signal(signal.SIGUSR1, stop)
    try:
        rescue.start()
        threading.Timer(0.1, _thread.interrupt_main, [signal.SIGUSR1]).start()  # marks it as come, and wakes nothing
        with pytest.raises(TimeoutError):
            readable(pipe)
        assert not pipe.poll()
    finally:
        rescue.cancel()
        signal.signal(signal.SIGUSR1, previous)
