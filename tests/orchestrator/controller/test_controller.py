import multiprocessing
import os
import socket
from contextlib import ExitStack

import pytest

from kimi_launch.orchestrator.cluster.protocol import ControllerArgs, Failed, Notice, Progress, Ready, ResourceRequest
from kimi_launch.orchestrator.cluster.run_folder import DeploymentFailed, RunFolder
from kimi_launch.orchestrator.controller.main import Controller
from kimi_launch.orchestrator.launcher import controller_process

# Stands in for a controller: it says one thing, and lingers until it is told to stop.
LINGERING = """
import sys
from multiprocessing.connection import Connection
from kimi_launch.orchestrator.cluster.protocol import *
launcher = Connection(int(sys.argv[1]))
launcher.recv()
launcher.send({event!r})
launcher.recv()
"""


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


@pytest.mark.slow
@pytest.mark.parametrize(("event", "outcome"), [(Failed("why"), DeploymentFailed), (Ready(), KeyboardInterrupt)])
def test_a_signal_is_a_clean_stop_only_if_nothing_has_failed(tmp_path, monkeypatch, event, outcome):
    def interrupt(heard):
        if not interrupted:
            interrupted.append(heard)
            raise KeyboardInterrupt

    interrupted = []
    (tmp_path / "lingering.py").write_text(LINGERING.format(event=event))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(controller_process, "_MODULE", "lingering")
    with pytest.raises(outcome), ExitStack() as stack:  # noqa: PT012
        controller_args = ControllerArgs(
            resources=ResourceRequest("cpu", nodes=1, ranks_per_node=1),
            ray_address=None,
            scratch=tmp_path,
            run_folder=RunFolder(tmp_path),
            listener_fd=stack.enter_context(socket.socket()).fileno(),
            api_key=None,
            home=str(tmp_path),
        )
        controller = controller_process.ControllerProcess(controller_args, interrupt, drain_timeout_s=0)
        stack.enter_context(controller.keeping_failure())
        stack.callback(controller.stop)
        controller.watch(60)
