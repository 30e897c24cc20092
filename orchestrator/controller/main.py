"""This is the entry point of the controller's process, which the launcher's `ControllerProcess` starts."""

import asyncio
import logging
import os
import select
import shutil
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group

from kimi_launch.orchestrator.cluster import placement, ray_driver
from kimi_launch.orchestrator.cluster.protocol import ControllerArgs, ControllerEvent, Failed, Notice, Reserved, Stop
from kimi_launch.orchestrator.cluster.slurm_allocation import DRAIN_SIGNALS
from kimi_launch.orchestrator.controller import heap, ray_watch
from kimi_launch.orchestrator.controller.group.domains import make_sites
from kimi_launch.orchestrator.controller.http_server import serving_http
from kimi_launch.orchestrator.controller.kv_events.publisher import publishing
from kimi_launch.orchestrator.controller.supervisor import Supervisor
from kimi_launch.orchestrator.monitoring.ray_export import RayExporter
from kimi_launch.orchestrator.monitoring.recorders import open_recorders
from kimi_launch.orchestrator.preflight.deployment_config import DeploymentConfig
from kimi_launch.orchestrator.server.app import create_app
from kimi_launch.orchestrator.server.key_ring import KeyRing
from kimi_launch.orchestrator.server.served import load_served_model
from kimi_launch.orchestrator.utils import processes
from kimi_launch.orchestrator.utils.clock import AwakeLoop
from kimi_launch.orchestrator.utils.listener import open_port
from kimi_launch.orchestrator.utils.racing import race
from kimi_launch.orchestrator.utils.tls import Certificate
from kimi_launch.workers.spec.errors import LaunchError

logger = logging.getLogger("controller")

_LINGER_S = 4.0  # /health gives the reason for a failure for this long before the controller exits


class Controller:
    """The controller connects to Ray, serves HTTP over a `Supervisor`, and reports its progress to the launcher."""

    def __init__(self, launcher: Connection) -> None:
        self._launcher, self._launcher_pid = launcher, os.getppid()
        self._controller_args: ControllerArgs = launcher.recv()
        self._deployment_configs: asyncio.Queue[DeploymentConfig] = asyncio.Queue()
        self._stop = asyncio.Event()
        self._reservation: PlacementGroup | None = None
        self._supervisor: Supervisor | None = None
        self._told: set[type] = set()
        self._orphaned = self._failed = self._has_lost_ray = False

    async def run(self) -> NoReturn:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._launcher.fileno(), self._read_launcher)
        for number in DRAIN_SIGNALS:
            loop.add_signal_handler(number, self._stop.set)
        try:
            await race(self._deploy(), self._until_stopped(), self._end_with_ray())
        except Exception as error:
            self._fail(error)
        finally:
            self._exit()

    async def _deploy(self) -> None:
        controller_args = self._controller_args
        dashboard_url = await asyncio.to_thread(ray_driver.connect, controller_args, self._tell)
        # The handler is set again, since `ray.init` has put in its own, which takes SIGTERM for a crash.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stop.set)
        self._reservation = await asyncio.to_thread(placement.reserve, controller_args.resources)
        self._tell(Reserved(dashboard_url))

        deployment_config = await self._deployment_configs.get()
        settings, server = deployment_config.settings, deployment_config.recipe.server
        tls = Certificate(server.tls.cert_file, server.tls.key_file).server_context if server.tls else None
        instances = deployment_config.instances
        model = load_served_model(
            deployment_config.model_folder,
            settings,
            server.served_model_name,
            aliases=[deployment_config.recipe.model, *server.model_aliases],
            image_hosts=server.image_hosts,
            instances=instances[-1].recipe.instances,
            max_queued=server.max_queued_requests,
            allow_priority=server.allow_priority,
        )
        sites = await make_sites(controller_args, instances, self._reservation, self._tell)
        replicas = [each.settings for each in instances for _ in each.replicas]
        with (
            publishing(deployment_config.recipe.kv_events, replicas) as publishers,
            open_recorders(server, controller_args.run_folder.request_log) as recorders,
        ):
            supervisor = Supervisor(deployment_config.recipe, sites, model, publishers, dashboard_url, self._tell)
            self._supervisor = supervisor
            app = create_app(
                supervisor,
                model,
                self._key_ring(server.api_keys_file),
                RayExporter(),
                cors_origins=server.cors_origins,
                recorders=recorders,
            )
            heap.tune_garbage_collector()
            async with serving_http(app, open_port(controller_args.listener_fd), tls=tls):
                try:
                    await supervisor.run()
                except LaunchError as failure:
                    self._fail(failure)
                    await asyncio.gather(supervisor.stop(), asyncio.sleep(_LINGER_S))
                finally:
                    await supervisor.stop()

    def _key_ring(self, keys_file: str | None) -> KeyRing | None:
        own_key, named_keys = self._controller_args.api_key, self._controller_args.named_keys
        return KeyRing(own_key, named_keys, keys_file, lambda text: self._tell(Notice(text))) if own_key else None

    async def _until_stopped(self) -> None:
        await self._stop.wait()
        self._withdraw_endpoint()
        if self._supervisor and not self._orphaned:
            await self._supervisor.drain()
            if self._has_lost_ray:  # `_end_with_ray` has a drain of its own, after which it exits.
                await asyncio.Event().wait()

    async def _end_with_ray(self) -> None:
        """Drains and exits once Ray is lost. It does not stop the ranks in order, since a call to Ray would block."""
        is_private = self._controller_args.ray_address is None
        reason, longest_drain_s = await (
            ray_watch.watch_private_ray(self._tell) if is_private else ray_watch.watch_joined_ray()
        )
        self._has_lost_ray, self._reservation = True, None  # The reservation ends with this driver.
        self._fail(LaunchError(reason))
        if self._supervisor:
            self._tell(Notice(reason))
            async with ray_watch.keeping_joins():
                await self._supervisor.give_up(reason, longest_drain_s)
                await asyncio.sleep(_LINGER_S)
        self._exit()

    def _read_launcher(self) -> None:
        try:
            message = self._launcher.recv()
        except (EOFError, OSError):  # the launcher was killed
            message, self._orphaned = Stop(), True
        if isinstance(message, Stop):
            asyncio.get_running_loop().remove_reader(self._launcher.fileno())
            self._stop.set()
        else:
            self._deployment_configs.put_nowait(message)

    def _tell(self, event: ControllerEvent) -> None:
        """Sends an event to the launcher, but drops a repeated kind of event if the pipe is filling up.

        A launcher that is a library's `with` block may not read for hours, and a full pipe would block the loop.
        """
        with suppress(OSError):  # `_read_launcher` deals with a launcher that has gone
            dispensable = type(event) in self._told and not isinstance(event, Failed)
            if not dispensable or select.select([], [self._launcher], [], 0)[1]:  # writable: at most a quarter full
                self._launcher.send(event)
                self._told.add(type(event))

    def _fail(self, error: Exception) -> None:
        foreseen = isinstance(error, LaunchError)
        reason = str(error) if foreseen else f"the controller failed: {ray_driver.headline(error)}"
        logger.error("%s", reason, exc_info=None if foreseen else error)
        self._withdraw_endpoint()
        if not self._failed:  # A later failure is only a result of the first.
            self._failed = True
            self._tell(Failed(reason))

    def _withdraw_endpoint(self) -> None:
        """The launcher does this too, but it may have been killed, or be a `with` block that is not watching."""
        self._controller_args.run_folder.withdraw_endpoint(self._launcher_pid)

    def _exit(self) -> NoReturn:
        """Leaves nothing behind. The exit is abrupt, because a thread may still be inside `ray.init`."""
        try:
            if self._controller_args.ray_address is not None and self._reservation is not None:
                remove_placement_group(self._reservation)
                ray.shutdown()
        finally:
            processes.end_own_session()
            if self._failed:
                self._controller_args.run_folder.keep_ray_logs(self._controller_args.scratch)
            shutil.rmtree(self._controller_args.scratch, ignore_errors=True)
            os._exit(1 if self._failed else 0)


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    heap.share_heaps_between_threads()
    processes.adopt_orphans()
    with asyncio.Runner(loop_factory=AwakeLoop) as runner:
        runner.run(Controller(Connection(int(sys.argv[1]))).run())


if __name__ == "__main__":
    main()
