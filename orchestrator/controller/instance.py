"""An instance is a whole copy of the model, which starts, fails and restarts on its own.

A rank is never restarted alone: its peers are blocked in collectives with it. So when a rank dies, raises or hangs, the
router takes the instance's requests away, its `EngineGroup` is killed, and a new one starts on the same site. That one
maps the weights from the holders.

The instance stays down if its first start fails, if a lost node does not come back, if it needs files that have
changed, or after `supervision.max_restarts` faults within the hour. Only a planned restart then brings it back.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Literal, Protocol

import ray

from kimi_launch.orchestrator.cluster import placement
from kimi_launch.orchestrator.cluster.protocol import Notice, Progress
from kimi_launch.orchestrator.cluster.transport import EngineClient
from kimi_launch.orchestrator.controller.backoff import RestartBackoff
from kimi_launch.orchestrator.controller.group.engine_group import EngineGroup, HostIndexes
from kimi_launch.orchestrator.controller.group.holders import Holders
from kimi_launch.orchestrator.controller.group.model_files import FilesChanged
from kimi_launch.orchestrator.controller.group.node_watch import watch_nodes
from kimi_launch.orchestrator.controller.group.site import Site
from kimi_launch.orchestrator.controller.kv_events.publisher import Publisher
from kimi_launch.orchestrator.controller.rolling_counter import RollingCounter
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.utils.clock import loop_time
from kimi_launch.orchestrator.utils.racing import race
from kimi_launch.workers.messages import NOT_FINITE_ERROR, EngineCoreInput
from kimi_launch.workers.spec.errors import LaunchError

logger = logging.getLogger("supervisor")

State = Literal["starting", "serving", "draining", "restarting", "failed", "stopping"]

RESTART_WINDOW_S = 3600

_WATCH_S, _POLL_S = 0.5, 0.05
_STOP_TIMEOUT_S = 2.0
_OFFLOAD_TIMEOUT_S = 10.0


class _NodeGone(LaunchError):
    """A node has not come back in time, which no restart can mend."""


class Fleet(Protocol):
    """This is what an instance tells the supervisor, and asks of it."""

    def report(self, instance: "Instance", event: Progress | Notice) -> None: ...

    def note_state(self, instance: "Instance") -> None: ...

    def note_non_finite(self, replica: int) -> None: ...

    async def connect_sides(self, instance: "Instance") -> None:
        """Lets an instance that has just started exchange caches with those of the other side."""

    def disconnect_sides(self, instance: "Instance") -> None:
        """Keeps instances that start later from trying one that has failed."""


class Instance:
    """This object keeps one instance's ranks running, and carries its inputs and outputs."""

    def __init__(
        self, site: Site, model: ServedModel, router: Router, publishers: Sequence[Publisher], fleet: Fleet
    ) -> None:
        """`publishers` has one for each replica of the deployment, or none."""
        self.config, self.index = site.config, site.config.index
        self.link = router.instances[self.index]
        self.state: State = "starting"
        self.trouble: str | None = "the ranks are still starting"  # None while it takes requests
        self.restarts = 0  # after faults, and planned ones
        self.holders = Holders(site)
        self._site, self._model, self._router, self._publishers, self._fleet = site, model, router, publishers, fleet
        self._limits = self.config.recipe.supervision
        self._faults = RollingCounter(RESTART_WINDOW_S)
        self._backoff = RestartBackoff()
        self._start_at = 0.0
        self._restart_wanted = asyncio.Event()
        self._host_indexes: HostIndexes = {}
        self._pause_s = self._pause_allowed_at = 0.0
        self._engine_client: EngineClient | None = None  # set while every leader is connected
        self.group = self._new_group()
        router.evacuate(self.index, self.trouble, failed=True)

    async def run(self) -> None:
        """Starts the ranks and serves, again and again. It ends only by cancellation."""
        while True:
            try:
                if self.group.has_ended:
                    self.group = self._new_group()
                await race(self._run_ranks(), self._watch_nodes(), self._drain_when_asked())
            except LaunchError as failure:
                self._note_fault(failure)
            except Exception as error:  # It must not take the other instances with it.
                logger.exception("instance %d has met an unexpected error", self.index)
                self._note_fault(LaunchError(f"{type(error).__name__}: {error}"))
            self._restart_wanted.clear()
            await self._end_group()
            if self.state in ("failed", "stopping"):
                self.holders.end()
                await self._restart_wanted.wait()
            self._restart_wanted.clear()

    async def require_files(self) -> None:
        """Raises `LaunchError` if a restart would need files that are away or have changed."""
        if not await self.holders.can_restore_all():
            await self._site.files.check_here()

    def begin_restart(self) -> None:
        """Begins a planned restart of an instance that is serving or has failed. It first lets its requests end."""
        reason = (
            "it is being restarted on request" if not self._site.is_alone else "the ranks are restarting on request"
        )
        self.restarts += 1
        self._router.close(self.index, reason)
        self._set_state("draining" if self.state == "serving" else "restarting", reason)
        self._restart_wanted.set()

    def begin_stop(self) -> None:
        """From here on a fault is final."""
        if self.state != "failed":
            self.state = "stopping"

    async def stop(self) -> None:
        self.holders.end()
        await self.group.end()

    def allow_pause(self, pause_s: float) -> None:
        """Gives a step that is under way now this much more time before the ranks count as stuck."""
        self._pause_s, self._pause_allowed_at = pause_s, loop_time()

    def send(self, replica: int, inputs: EngineCoreInput) -> None:
        if self._engine_client:
            self._engine_client.send(replica - self.config.first_replica, inputs)

    def _new_group(self) -> EngineGroup:
        return EngineGroup(self._site, self.holders, lambda event: self._fleet.report(self, event))

    async def _run_ranks(self) -> None:
        """Starts the group and serves with it, until a failure is raised or this is cancelled."""
        await asyncio.sleep(self._start_at - loop_time())
        await self.group.start(self._model, None if self.state == "starting" else self._note_waiting)
        indexes, self._host_indexes = self._host_indexes, {}
        with closing(EngineClient(ray.util.get_node_ip_address(), len(self.config.replicas))) as engine_client:
            try:
                await race(self.group.serve(engine_client.engine_addresses, indexes), self._serve(engine_client))
            except asyncio.CancelledError:
                self.link.broadcast(EngineCoreInput(stop=True))
                await self.group.wait_stopped(_STOP_TIMEOUT_S)
                raise
            finally:
                self._engine_client = None

    async def _serve(self, engine_client: EngineClient) -> None:
        """Takes requests once every leader has connected. Raises if a step hangs or a node falls silent."""
        try:
            await asyncio.wait_for(engine_client.wait_for_engines(), self._limits.startup_timeout_s)
        except TimeoutError:
            raise LaunchError(
                f"not every rank can reach the controller at {engine_client.engine_addresses[0].endpoint}"
            ) from None
        await self._fleet.connect_sides(self)
        self._engine_client = engine_client
        if self.state != "stopping":
            self._router.open(self.index)
            self._set_state("serving", None)
            self._backoff.note_serving(loop_time(), self.link.served)
        if self.restarts:
            self._fleet.report(self, Notice("the ranks are serving again", warning=False))
        watches = [self._deliver_outputs(engine_client), self._watch_steps()]
        if self._site.controller_args.ray_address is None:  # the user's own Ray has its own health checks
            watches.append(watch_nodes(self.group.workers))
        await race(*watches)

    async def _deliver_outputs(self, engine_client: EngineClient) -> None:
        while True:
            own_replica, report = await engine_client.receive()
            replica = self.config.replicas[own_replica]
            if report.prefix_cache_reset and self._publishers:
                self._publishers[replica].publish_cleared()
            if report.events and self._publishers:
                self._publishers[replica].publish(report.events)
            if any(output.error == NOT_FINITE_ERROR for output in report.outputs):
                self._fleet.note_non_finite(replica)
            self._router.deliver(replica, report)
            if report.events:  # They may have taken milliseconds, and a socket that is ready does not yield.
                await asyncio.sleep(0)

    async def _drain_when_asked(self) -> None:
        """Returns once a planned restart may stop the ranks. Their caches are then in the host tier, if any."""
        await self._restart_wanted.wait()
        await _until(lambda: not self.link.in_flight, self._limits.drain_timeout_s)
        self._router.evacuate(self.index, self.trouble or "", failed=False)
        if self.config.settings.host_cache_size and self.holders.handles:
            replicas = self.link.replicas  # They first free the requests that were just taken from them.
            await _until(lambda: not any(each.stats.used_bytes for each in replicas), _OFFLOAD_TIMEOUT_S)
            self.link.broadcast(EngineCoreInput(offload_cache=True))
            await _until(
                lambda: not any(each.stats.used_bytes + each.stats.cached_bytes for each in replicas),
                _OFFLOAD_TIMEOUT_S,
            )
        if self.state == "draining":
            self._set_state("restarting", self.trouble)

    def _note_fault(self, failure: LaunchError) -> None:
        """Takes the requests away, and decides whether the ranks restart."""
        used, allowed, reason = self._faults.count, self._limits.max_restarts, str(failure)
        if self.state in ("starting", "stopping") or isinstance(failure, _NodeGone | FilesChanged):
            self._set_state("failed", reason)
        elif used >= allowed:
            limit = f"there have been {used} restarts in an hour, and supervision.max_restarts is {allowed}"
            self._set_state("failed", reason := f"{failure}\n  not restarted: {limit}")
        else:
            self._faults.add()
            self.restarts += self.state != "draining"  # A planned restart has been counted.
            wait_s = self._backoff.wait_after_fault(loop_time(), self.link.served)
            self._start_at, when = loop_time() + wait_s, f" after a wait of {wait_s:g} s" if wait_s else ""
            self._set_state("restarting", reason := f"{failure}; the ranks are restarting{when}")
            count = f"{used + 1} of {allowed} in an hour"
            self._fleet.report(self, Notice(f"{failure}\n  restarting the ranks{when} ({count})"))
        self._fleet.disconnect_sides(self)
        self._router.evacuate(self.index, reason, failed=True)

    def _note_waiting(self, reason: str) -> None:
        if reason != self.trouble:
            self._router.close(self.index, reason)
            self._set_state(self.state, reason)
            self._fleet.report(self, Notice(reason))

    async def _end_group(self) -> None:
        if self.state == "restarting" and self.config.settings.host_cache_size and self.holders.handles:
            self._host_indexes = await self.group.take_host_indexes()
        else:
            self._host_indexes = {}
        await self.group.end()
        self._router.note_ended(self.index)
        for replica in self.config.replicas if self._publishers else ():
            self._publishers[replica].publish_cleared()

    async def _watch_steps(self) -> None:
        """Raises once a replica with requests has finished no step for too long, after saving the ranks' stacks."""
        timeout_s = self._limits.step_timeout_s
        while not self._is_stuck(timeout_s):
            await asyncio.sleep(_WATCH_S)
        reason = (
            f"no step has finished for {timeout_s:g} s (supervision.step_timeout_s): {await self.group.stragglers()}"
        )
        self._set_state(self.state, reason)
        self._router.evacuate(self.index, reason, failed=True)  # The requests need not wait for the stacks.
        path = self._site.controller_args.run_folder.stacks(
            self.restarts + 1, None if self._site.is_alone else self.index
        )
        if await self.group.save_stacks(path, reason):
            reason += f"; the stacks are in {path.name}"
        raise LaunchError(reason)

    def _is_stuck(self, timeout_s: float) -> bool:
        silence_s = self.link.silence_s()
        return min(silence_s, loop_time() - self._pause_allowed_at) > timeout_s or silence_s > timeout_s + self._pause_s

    async def _watch_nodes(self) -> None:
        """Raises if a node stays away during a start or a restart, as Ray would wait for it without end.

        While the ranks serve, their own deaths tell of a lost node.
        """
        whole_at = loop_time()
        while self.state in ("starting", "restarting"):
            if all(await self._site.booked_addresses()):
                whole_at = loop_time()
            elif loop_time() - whole_at > self._limits.node_timeout_s:
                lost = ", ".join(await asyncio.to_thread(placement.lost_nodes))
                raise _NodeGone(
                    f"node {lost} is gone, and has not come back in {self._limits.node_timeout_s:g} s "
                    "(supervision.node_timeout_s)"
                )
            await asyncio.sleep(_WATCH_S)
        await asyncio.Event().wait()

    def _set_state(self, state: State, trouble: str | None) -> None:
        self.state, self.trouble = state, trouble
        self._fleet.note_state(self)


async def _until(condition: Callable[[], bool], timeout_s: float) -> None:
    """Returns when the condition holds, or else after that long."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            while not condition():
                await asyncio.sleep(_POLL_S)
