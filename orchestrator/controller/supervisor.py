"""The supervisor runs the ranks for the HTTP routes, and restarts them when one fails.

A rank is never restarted alone: its peers are blocked in collectives with it. So when a rank dies, raises or hangs,
`Supervisor._restart_ranks` fails the requests in flight, kills the whole `EngineGroup` and makes a new one on the same
reservation, which loads the weights again. Meanwhile new requests are refused.

The deployment ends instead if the first start fails, if a lost node does not come back, or if there have been
`supervision.max_restarts` restarts within the hour.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, Literal

import ray
from ray.util.placement_group import PlacementGroup

from kimi_launch.orchestrator.backend import Abort, OutputListener, Unavailable
from kimi_launch.orchestrator.cluster import placement
from kimi_launch.orchestrator.cluster.protocol import ControllerArgs, ControllerEvent, Notice, Ready
from kimi_launch.orchestrator.cluster.transport import EngineClient
from kimi_launch.orchestrator.controller.group.engine_group import EngineGroup
from kimi_launch.orchestrator.controller.group.node_watch import watch_nodes
from kimi_launch.orchestrator.controller.kv_events.publisher import Publisher
from kimi_launch.orchestrator.controller.rolling_counter import RollingCounter
from kimi_launch.orchestrator.controller.routing.policy import routing_policy_for
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.controller.status import describe
from kimi_launch.orchestrator.preflight.deployment_config import DeploymentConfig
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.utils.racing import race
from kimi_launch.workers.messages import NOT_FINITE_ERROR, EngineCoreInput, Request
from kimi_launch.workers.spec.errors import LaunchError

logger = logging.getLogger("supervisor")

State = Literal["starting", "serving", "restarting", "failed", "stopping"]

RESTART_WINDOW_S = 3600
NON_FINITE_STEPS, NON_FINITE_WINDOW_S = 3, 300  # this many within the window make /health fail

_WATCH_S = 0.5
_STOP_TIMEOUT_S = 2.0


class _NodeGone(LaunchError):
    """A node has not come back in time, which no restart can mend."""


class Supervisor:
    """The supervisor is the `Backend` of a deployment: it routes requests to the ranks and keeps them running."""

    def __init__(
        self,
        controller_args: ControllerArgs,
        deployment_config: DeploymentConfig,
        model: ServedModel,
        reservation: PlacementGroup,
        publishers: Sequence[Publisher],
        dashboard_url: str | None,
        tell: Callable[[ControllerEvent], None],
    ) -> None:
        self._controller_args, self._deployment_config, self._model = controller_args, deployment_config, model
        self._limits = deployment_config.recipe.supervision
        self._reservation = reservation
        self._publishers = publishers
        self._dashboard_url = dashboard_url
        self._tell = tell
        self._group = EngineGroup(controller_args, deployment_config, reservation, tell)
        self._engine_client: EngineClient | None = None  # set while every leader is connected
        policy = routing_policy_for(deployment_config.settings, deployment_config.budget.sizes.pages)
        self._router = Router(self._send, policy)
        self._restarts, self._non_finite = RollingCounter(RESTART_WINDOW_S), RollingCounter(NON_FINITE_WINDOW_S)
        self._state: State = "starting"
        self._refusal: str | None = "the ranks are still starting"  # None while requests are taken

    async def run(self) -> None:
        """Starts the ranks and serves. It ends only by cancellation, or by raising the reason for giving up."""
        try:
            while True:
                try:
                    await race(self._run_ranks(), self._watch_nodes())
                except LaunchError as failure:
                    await self._restart_ranks(failure)
        except LaunchError as failure:
            self._refuse("failed", str(failure))
            raise

    async def drain(self) -> None:
        """Takes no more requests, and gives those in flight some time to end."""
        if self._state != "serving":
            return
        self._state, self._refusal = "stopping", "the server is shutting down"
        deadline = time.monotonic() + self._limits.drain_timeout_s
        if waiting := self._router.in_flight:
            self._tell(
                Notice(f"waiting up to {self._limits.drain_timeout_s:g} s for {waiting} request(s)", warning=False)
            )
        while self._router.in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.05)

    async def stop(self) -> None:
        if self._state != "failed":
            self._refuse("stopping", "the server is shutting down")
        await self._group.end()

    def submit(self, request: Request, listener: OutputListener) -> Abort:
        if self._refusal is not None:
            listener.fail(Unavailable(self._refusal))
            return lambda: None
        return self._router.submit(request, listener)

    async def reset_prefix_cache(self) -> None:
        if self._refusal is not None:
            raise Unavailable(self._refusal)
        await self._router.reset_prefix_cache()

    def unhealthy_reason(self) -> str | None:
        """Returns why /health fails, or None.

        Requests are still taken after non-finite logits: it is for the operator to say whether they should be.
        """
        if self._refusal is None and (steps := self._non_finite.count) >= NON_FINITE_STEPS:
            return f"logits were not finite {steps} times in {NON_FINITE_WINDOW_S} s; suspect a GPU or the weights"
        return self._refusal

    async def status(self) -> dict[str, Any]:
        await self._group.refresh()
        return {
            "state": self._state,
            "trouble": self.unhealthy_reason(),
            "dashboard_url": self._dashboard_url,
            "restarts": self._restarts.total,
            "non_finite_failures": self._non_finite.total,
            **describe(self._deployment_config, self._group.workers, self._router.replicas),
        }

    async def _run_ranks(self) -> None:
        """Starts the group and serves with it, until a failure is raised or this is cancelled."""
        await self._group.start(self._model)
        with closing(EngineClient(ray.util.get_node_ip_address(), len(self._router.replicas))) as engine_client:
            try:
                await race(self._group.serve(engine_client.engine_addresses), self._serve_requests(engine_client))
            except asyncio.CancelledError:
                self._router.stop_replicas()
                await self._group.wait_stopped(_STOP_TIMEOUT_S)
                raise
            finally:
                self._engine_client = None

    async def _restart_ranks(self, failure: LaunchError) -> None:
        """Replaces the failed group with a new one, which `run` then starts. Raises if no restart is allowed."""
        if self._state not in ("serving", "restarting") or isinstance(failure, _NodeGone):
            raise failure
        used, allowed = self._restarts.count, self._limits.max_restarts
        if used >= allowed:
            raise LaunchError(
                f"{failure}\n  not restarted: there have been {used} restarts in an hour, and "
                f"supervision.max_restarts is {allowed}"
            )
        self._refuse("restarting", f"{failure}; the ranks are restarting")
        self._restarts.add()
        self._notify(f"{failure}\n  restarting the ranks ({used + 1} of {allowed} in an hour)")
        await self._group.end()
        self._router.note_restart()
        for publisher in self._publishers:
            publisher.publish_cleared()
        self._group = EngineGroup(self._controller_args, self._deployment_config, self._reservation, self._tell)

    async def _serve_requests(self, engine_client: EngineClient) -> None:
        """Takes requests once every leader has connected. Raises if a step hangs or a node falls silent."""
        try:
            await asyncio.wait_for(engine_client.wait_for_engines(), self._limits.startup_timeout_s)
        except TimeoutError:
            raise LaunchError(
                f"not every rank can reach the controller at {engine_client.engine_addresses[0].endpoint}"
            ) from None
        self._engine_client, self._state, self._refusal = engine_client, "serving", None
        self._tell(Ready())
        if self._restarts.total:
            self._tell(Notice("the ranks are serving again", warning=False))
        watches = [self._deliver_outputs(engine_client), self._watch_steps()]
        if self._controller_args.ray_address is None:  # the user's own Ray has its own health checks
            watches.append(watch_nodes(self._group.workers))
        await race(*watches)

    async def _deliver_outputs(self, engine_client: EngineClient) -> None:
        while True:
            replica, engine_outputs = await engine_client.receive()
            if engine_outputs.prefix_cache_reset and self._publishers:
                self._publishers[replica].publish_cleared()
            if engine_outputs.events and self._publishers:
                self._publishers[replica].publish(engine_outputs.events)
            if any(output.error == NOT_FINITE_ERROR for output in engine_outputs.outputs):
                self._non_finite.add()
                self._notify(f"a request on replica {replica} failed: {NOT_FINITE_ERROR}")
            self._router.deliver(replica, engine_outputs)
            if engine_outputs.events:  # They may have taken milliseconds, and a socket that is ready does not yield.
                await asyncio.sleep(0)

    async def _watch_steps(self) -> None:
        """Raises once a replica with requests has finished no step for too long, after saving the ranks' stacks."""
        timeout_s = self._limits.step_timeout_s
        while self._router.silence_s() <= timeout_s:
            await asyncio.sleep(_WATCH_S)
        reason = (
            f"no step has finished for {timeout_s:g} s (supervision.step_timeout_s): {await self._group.stragglers()}"
        )
        self._refuse(self._state, reason)  # the requests need not wait for the stacks
        path = self._controller_args.run_folder.stacks(self._restarts.total + 1)
        if await self._group.save_stacks(path, reason):
            reason += f"; the stacks are in {path.name}"
        raise LaunchError(reason)

    async def _watch_nodes(self) -> None:
        """Raises if a node stays away during a start or a restart, as Ray would wait for it without end.

        While the ranks serve, their own deaths tell of a lost node.
        """
        whole_at = time.monotonic()
        while self._state in ("starting", "restarting"):
            if await asyncio.to_thread(placement.is_whole, self._reservation):
                whole_at = time.monotonic()
            elif time.monotonic() - whole_at > self._limits.node_timeout_s:
                lost = ", ".join(await asyncio.to_thread(placement.lost_nodes))
                raise _NodeGone(
                    f"node {lost} is gone, and has not come back in {self._limits.node_timeout_s:g} s "
                    "(supervision.node_timeout_s)"
                )
            await asyncio.sleep(_WATCH_S)
        await asyncio.Event().wait()

    def _send(self, replica: int, inputs: EngineCoreInput) -> None:
        if self._engine_client:
            self._engine_client.send(replica, inputs)

    def _notify(self, text: str) -> None:
        logger.warning("%s", text)
        self._tell(Notice(text))

    def _refuse(self, state: State, reason: str) -> None:
        """Fails every request in flight, and refuses new ones, with `reason`."""
        self._state, self._refusal = state, reason
        self._router.fail_all(reason)
