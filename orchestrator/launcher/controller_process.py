"""The launcher starts, watches and stops the controller's process through this module."""

import multiprocessing
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from kimi_launch.orchestrator.cluster.protocol import ControllerArgs, ControllerEvent, Failed, Stop
from kimi_launch.orchestrator.cluster.ray_env import importable, joining_environment, private_environment
from kimi_launch.orchestrator.cluster.run_folder import DeploymentFailed, open_log
from kimi_launch.orchestrator.preflight.deployment_config import DeploymentConfig
from kimi_launch.orchestrator.utils.pipes import readable
from kimi_launch.orchestrator.utils.processes import end_session
from kimi_launch.orchestrator.utils.proxy import bypassing_proxy

_MODULE = "kimi_launch.orchestrator.controller.main"
_STOP_TIMEOUT_S = 20

E = TypeVar("E", bound=ControllerEvent)


class ControllerProcess:
    """This is the launcher's handle on a controller, which runs in a session of its own.

    A private Ray and its ranks are in that session too. A terminal's Ctrl-C therefore reaches only the launcher, which
    stops the rest in order.
    """

    def __init__(
        self, controller_args: ControllerArgs, show: Callable[[ControllerEvent], None], drain_timeout_s: float
    ) -> None:
        self._controller_args, self._show = controller_args, show
        self._latest: dict[type, ControllerEvent] = {}
        self._gone = self._stopping = False
        self._failure: str | None = None  # the reason for a failure that came before `stop`
        self._stop_timeout_s = drain_timeout_s + _STOP_TIMEOUT_S
        self._pipe, far_end = multiprocessing.Pipe()
        with far_end, open_log(controller_args.run_folder.controller_log) as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", _MODULE, str(far_end.fileno())],
                env=_environment(controller_args),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(far_end.fileno(), controller_args.listener_fd),
                start_new_session=True,
            )
        self.send(controller_args)

    def send(self, message: ControllerArgs | DeploymentConfig | Stop) -> None:
        with suppress(OSError):  # if it has gone, its last events say why
            self._pipe.send(message)

    def latest(self, kind: type[E]) -> E | None:
        event = self._latest.get(kind)
        return event if isinstance(event, kind) else None

    def expect(self, kind: type[E]) -> E:
        """Waits for an event of this kind, unless one has come already."""
        while (event := self.latest(kind)) is None:
            self._receive(None)
            self.raise_if_failed()
        return event

    def raise_if_failed(self) -> None:
        self.watch(0)
        if self._failure is not None:
            raise DeploymentFailed(self._failure)

    def watch(self, timeout_s: float | None) -> None:
        """Shows the controller's events for this long. Raises `DeploymentFailed` once the controller has gone."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while not self._gone:
            if not self._receive(None if deadline is None else max(0.0, deadline - time.monotonic())):
                return
        raise DeploymentFailed(self._failure or "the deployment has been stopped")

    @contextmanager
    def keeping_failure(self) -> Iterator[None]:
        """A signal that comes between a failure and the end of the block does not make a clean stop of it."""
        try:
            yield
        except BaseException as error:
            if self._failure is not None and not isinstance(error, Exception | SystemExit):
                raise DeploymentFailed(self._failure) from None
            raise

    def stop(self) -> None:
        """Returns once requests have drained, and every process of the deployment on this node has gone."""
        self._stopping = True
        try:
            self.send(Stop())
            with suppress(DeploymentFailed):
                self.watch(self._stop_timeout_s)
        finally:
            end_session(self._process.pid)
            self._process.wait()
            self._pipe.close()
            if self._failure is not None:  # A controller that was killed has not done this.
                self._controller_args.run_folder.keep_ray_logs(self._controller_args.scratch)

    def _receive(self, timeout_s: float | None) -> bool:
        """Handles one event. Returns False if none came in time."""
        if not readable(self._pipe, timeout_s):
            return False
        try:
            event = self._pipe.recv()
        except (EOFError, OSError):
            self._gone = True
            event = Failed(self._failure or f"the controller (pid {self._process.pid}) {self._describe_exit()}")
        if isinstance(event, Failed) and not self._stopping:
            self._failure = event.reason
        self._latest[type(event)] = event
        self._show(event)
        return True

    def _describe_exit(self) -> str:
        status = self._process.wait()
        if status < 0:
            return f"was killed: {signal.strsignal(-status)}"
        return f"exited with status {status}" if status else "was told to stop by another process"


def _environment(controller_args: ControllerArgs) -> dict[str, str]:
    if controller_args.ray_address is None:
        environment = private_environment(controller_args.scratch, dns=controller_args.looks_up_names)
    else:
        environment = joining_environment()
    return importable(bypassing_proxy(environment, controller_args.node_address))
