"""The supervisor is what the HTTP routes see of a deployment's instances.

Requests are served while any instance is up, and the deployment ends only when all have failed for good.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kimi_launch.orchestrator.backend import Abort, OutputListener, ProfileResult, Refused, Unavailable
from kimi_launch.orchestrator.cluster.protocol import ControllerEvent, Notice, Progress, Ready
from kimi_launch.orchestrator.controller.group.site import Site
from kimi_launch.orchestrator.controller.instance import Instance, State
from kimi_launch.orchestrator.controller.kv_events.publisher import Publisher
from kimi_launch.orchestrator.controller.kv_links import KVLinks
from kimi_launch.orchestrator.controller.profiles import Profiles
from kimi_launch.orchestrator.controller.rolling_counter import RollingCounter
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.controller.status import describe
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.utils.clock import loop_time
from kimi_launch.orchestrator.utils.racing import race
from kimi_launch.workers.messages import NOT_FINITE_ERROR, EngineCoreInput, Request
from kimi_launch.workers.spec.errors import LaunchError

logger = logging.getLogger("supervisor")

NON_FINITE_STEPS, NON_FINITE_WINDOW_S = 3, 300  # this many within the window make /health fail

_POLL_S = 0.05


class Supervisor:
    """The supervisor is the `Backend` of a deployment, and the `Fleet` of its instances."""

    def __init__(
        self,
        recipe: Recipe,
        sites: Sequence[Site],
        model: ServedModel,
        publishers: Sequence[Publisher],
        dashboard_url: str | None,
        tell: Callable[[ControllerEvent], None],
    ) -> None:
        self._recipe, self._dashboard_url, self._tell = recipe, dashboard_url, tell
        self._router = Router.of(recipe, [site.config for site in sites], self._send)
        self._instances = [Instance(site, model, self._router, publishers, self) for site in sites]
        self._instance_of = [instance for instance in self._instances for _ in instance.config.replicas]
        self._links = KVLinks(self._notify)
        self._profiles = Profiles(sites[0].controller_args.run_folder.profiles)
        self._non_finite = RollingCounter(NON_FINITE_WINDOW_S)
        self._progress: dict[Instance, Progress] = {}  # of those that are starting
        self._has_served = False
        self._all_failed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._ending: tuple[State, str] | None = None  # Once it is set, requests are refused with its reason.
        self._rolling_restart: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Starts the instances and serves. It ends only by cancellation, or by raising the reason for giving up."""

        async def until_all_have_failed() -> None:
            raise LaunchError(await self._all_failed)

        await race(until_all_have_failed(), *(instance.run() for instance in self._instances))

    async def drain(self) -> None:
        """Takes no more requests, and gives those in flight some time to end."""
        if self._ending or not any(instance.state in ("serving", "draining") for instance in self._instances):
            return
        self._end("stopping", "the server is shutting down")
        await self._let_requests_end(self._recipe.supervision.drain_timeout_s)

    async def give_up(self, reason: str, longest_s: float) -> None:
        """Drains for a fault that no restart can mend, and then fails the requests that are left. It needs no Ray."""
        is_serving = any(instance.state in ("serving", "draining") for instance in self._instances)
        self._end("failed", reason)
        if is_serving:
            await self._let_requests_end(min(self._recipe.supervision.drain_timeout_s, longest_s))
        self._router.fail_all(reason)

    async def stop(self) -> None:
        self._router.fail_all(self._end("stopping", "the server is shutting down"))
        await asyncio.gather(*(instance.stop() for instance in self._instances))

    # The backend

    def submit(self, request: Request, listener: OutputListener) -> Abort:
        if self._ending or not self._has_served:
            listener.fail(Unavailable(self._refusal))
            return lambda: None
        return self._router.submit(request, listener)

    async def reset_prefix_cache(self) -> None:
        if self._refusal is not None:
            raise Unavailable(self._refusal)
        await self._router.reset_prefix_cache()

    async def restart(self, instance: int | None) -> list[int]:
        chosen = self._chosen(instance)
        if self._ending or not self._has_served:
            raise Unavailable(self._refusal)
        if self._rolling_restart and not self._rolling_restart.done():
            raise Refused("a restart is under way; /status shows how far it has got", status=409)
        chosen = [each for each in chosen if each.state != "failed" or instance is not None]
        self._rolling_restart = asyncio.create_task(self._restart_in_turn(chosen))
        await asyncio.shield(self._rolling_restart)  # It goes on if the client leaves.
        return [each.index for each in chosen]

    async def start_profile(self, instance: int | None, num_steps: int) -> list[Path]:
        chosen = self._chosen(instance)
        if not (serving := [each for each in chosen if each.state == "serving"]):
            raise Unavailable(self._refusal or self._about(chosen[0], chosen[0].trouble or ""))
        return await self._profiles.start(serving, num_steps)

    async def stop_profile(self) -> ProfileResult:
        return await self._profiles.stop()

    def unhealthy_reason(self) -> str | None:
        """Returns why /health fails, or None.

        Requests are still taken after non-finite logits: it is for the operator to say whether they should be.
        """
        if self._refusal is None and (steps := self._non_finite.count) >= NON_FINITE_STEPS:
            return f"logits were not finite {steps} times in {NON_FINITE_WINDOW_S} s; suspect a GPU or the weights"
        return self._refusal

    async def status(self) -> dict[str, Any]:
        await asyncio.gather(*(instance.group.refresh() for instance in self._instances))
        return {
            "state": self._state,
            "trouble": self.unhealthy_reason(),
            "dashboard_url": self._dashboard_url,
            "restarts": sum(instance.restarts for instance in self._instances),
            "non_finite_failures": self._non_finite.total,
            **describe(self._recipe, self._instances, self._router),
        }

    # The fleet

    def report(self, instance: Instance, event: Progress | Notice) -> None:
        if isinstance(event, Notice):
            self._notify(replace(event, text=self._about(instance, event.text)))
            return
        self._progress[instance] = event
        starting = self._progress.values()
        if instance is next(iter(self._progress)):  # The stage is one instance's, or the display would flicker.
            loaded, total = sum(each.loaded_bytes for each in starting), sum(each.total_bytes for each in starting)
            self._tell(Progress(event.stage, loaded, total))

    def note_state(self, instance: Instance) -> None:
        self._progress.pop(instance, None)
        states = {each.state for each in self._instances}
        self._has_served |= instance.state == "serving"
        if states == {"failed"} or (instance.state == "failed" and self._ending):
            reason = self._about(instance, instance.trouble or "")
            if states == {"failed"} and not self._all_failed.done():
                if self._ending and self._ending[0] == "failed":  # The ranks have only followed Ray.
                    reason = self._ending[1]
                self._ending = "failed", reason
                self._router.fail_all(reason)
                self._all_failed.set_result(reason)
            return
        if instance.state == "failed":
            remedy = f"the others go on, and `kimi-launch restart --instance {instance.index}` tries it again"
            self.report(instance, Notice(f"{instance.trouble}\n  it has ended; {remedy}"))
        if instance.state in ("serving", "failed") and "serving" in states and "starting" not in states:
            self._tell(Ready())

    def note_non_finite(self, replica: int) -> None:
        self._non_finite.add()
        self._notify(Notice(f"a request on replica {replica} failed: {NOT_FINITE_ERROR}"))

    async def connect_sides(self, instance: Instance) -> None:
        if self._recipe.disaggregation:
            await self._links.connect(instance)

    def disconnect_sides(self, instance: Instance) -> None:
        self._links.disconnect(instance)

    @property
    def _state(self) -> State:
        if self._ending:
            return self._ending[0]
        if any(instance.state == "serving" for instance in self._instances):
            return "serving"
        return "restarting" if self._has_served else "starting"

    @property
    def _refusal(self) -> str | None:
        """Returns why no request can be served now, or None."""
        if self._ending:
            return self._ending[1]
        if any(instance.trouble is None for instance in self._instances):
            return None
        instance = min(self._instances, key=lambda each: each.state == "failed")
        return self._about(instance, instance.trouble or "")

    def _chosen(self, instance: int | None) -> list[Instance]:
        count = len(self._instances)
        if instance is not None and not 0 <= instance < count:
            raise Refused(f"there is no instance {instance}; they are numbered from 0 to {count - 1}", status=400)
        return self._instances if instance is None else [self._instances[instance]]

    async def _restart_in_turn(self, instances: Sequence[Instance]) -> None:
        """Stops at an instance that does not come back, so that one fault cannot take them all."""
        for instance in instances:
            await _until_settled(self._instances)  # or two would be down at once
            try:
                await instance.require_files()
            except LaunchError as failure:
                raise Refused(f"instance {instance.index} is not restarted: {failure}", status=409) from None
            await _until_settled([instance])  # It may have met a fault meanwhile.
            if instance.state != "stopping":
                self.report(instance, Notice("draining the ranks, to restart them on request", warning=False))
                instance.begin_restart()
            await _until_settled([instance])
            if instance.state != "serving":
                raise Unavailable(f"instance {instance.index} did not come back: {self._refusal or instance.trouble}")

    async def _let_requests_end(self, timeout_s: float) -> None:
        deadline = loop_time() + timeout_s
        if waiting := self._router.in_flight:
            self._tell(Notice(f"waiting up to {timeout_s:g} s for {waiting} request(s)", warning=False))
        while self._router.in_flight and loop_time() < deadline:
            await asyncio.sleep(_POLL_S)

    def _end(self, state: State, reason: str) -> str:
        """Refuses new requests, and returns the reason in force. The first one stands."""
        self._ending = self._ending or (state, reason)
        for instance in self._instances:
            instance.begin_stop()
        return self._ending[1]

    def _about(self, instance: Instance, text: str) -> str:
        return text if len(self._instances) == 1 else f"instance {instance.index}: {text}"

    def _send(self, replica: int, inputs: EngineCoreInput) -> None:
        self._instance_of[replica].send(replica, inputs)

    def _notify(self, notice: Notice) -> None:
        logger.log(logging.WARNING if notice.warning else logging.INFO, "%s", notice.text)
        self._tell(notice)


async def _until_settled(instances: Sequence[Instance]) -> None:
    while any(instance.state in ("starting", "draining", "restarting") for instance in instances):
        await asyncio.sleep(_POLL_S)
