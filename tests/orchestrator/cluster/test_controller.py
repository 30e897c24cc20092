import multiprocessing
import os

from kimi_launch.orchestrator.cluster.controller import Controller
from kimi_launch.orchestrator.cluster.protocol import Failed, Notice, Progress, Ready


def test_a_launcher_that_does_not_read_never_blocks_the_controller_and_still_hears_of_the_end():
    launcher, far_end = multiprocessing.Pipe()
    launcher.send(None)
    controller = Controller(far_end)
    os.set_blocking(far_end.fileno(), False)  # so that a send that would block is lost, and the test does not hang
    for _ in range(2000):
        controller._tell(Progress("loading", 1, 2))
        controller._tell(Notice("restarting"))
    controller._tell(Ready())
    controller._tell(Failed("why"))
    events = [launcher.recv() for _ in iter(launcher.poll, False)]
    assert events[-2:] == [Ready(), Failed("why")]
