"""The deployment as the HTTP routes see it: a `Backend` that runs the ranks and knows their health."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Any, Literal

from kimi_launch.orchestrator.blueprint import Blueprint
from kimi_launch.orchestrator.cluster.group import Member, RankGroup
from kimi_launch.orchestrator.cluster.kv_events.publisher import Publisher
from kimi_launch.orchestrator.cluster.link import Switchboard
from kimi_launch.orchestrator.cluster.prefixes import PrefixDirectory
from kimi_launch.orchestrator.cluster.protocol import Event, Notice, Ready
from kimi_launch.orchestrator.cluster.router import Router
from kimi_launch.orchestrator.racing import race
from kimi_launch.orchestrator.server.backend import Unavailable
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.workers.engine.messages import Output, Request
from kimi_launch.workers.spec.cache import cache_groups
from kimi_launch.workers.spec.errors import LaunchError

State = Literal["starting", "serving", "stalled", "failed", "stopping"]

_WATCH_S = 0.5
_STOP_TIMEOUT_S = 2.0


class Supervisor:
    def __init__(
        self,
        blueprint: Blueprint,
        group: RankGroup,
        switchboard: Switchboard,
        publishers: Sequence[Publisher],
        dashboard_url: str | None,
        tell: Callable[[Event], None],
    ) -> None:
        self._blueprint = blueprint
        self._group = group
        self._switchboard = switchboard
        self._publishers = publishers
        self._dashboard_url = dashboard_url
        self._tell = tell
        self._router = Router(blueprint.settings.layout.replicas, switchboard.send)
        self._prefixes = PrefixDirectory(blueprint.settings)
        self._state: State = "starting"
        self._trouble: str | None = "the ranks are still starting"

    async def run(self, model: ServedModel) -> None:
        """Start the ranks and serve. Ends only by cancellation, or by raising the reason for a failure."""
        try:
            await self._group.start(model)
            await race(self._group.serve(self._switchboard.tickets), self._relay())
        except LaunchError as failure:
            self._refuse("failed", str(failure))
            raise

    async def stop(self) -> None:
        was_serving = self._state == "serving"
        if self._state != "failed":
            self._refuse("stopping", "the server is shutting down")
        if was_serving:
            self._router.stop_replicas()
            await self._group.wait_stopped(_STOP_TIMEOUT_S)
        await self._group.end()

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        matches = await self._prefixes.matches(request)  # first, as trouble may begin meanwhile
        if self._trouble is not None:
            raise Unavailable(self._trouble)
        async with aclosing(self._router.generate(request, matches)) as outputs:
            async for output in outputs:
                yield output

    def trouble(self) -> str | None:
        return self._trouble

    async def status(self) -> dict[str, Any]:
        await self._group.refresh()
        settings, members, replicas = self._blueprint.settings, self._group.members, self._router.replicas
        return {
            "state": self._state,
            "trouble": self._trouble,
            "layout": settings.layout.name,
            "dashboard_url": self._dashboard_url,
            "kernels": members[0].status.kernels if members[0].status else {},
            "ranks": [self._describe(member) for member in members],
            "replicas": [
                {
                    "replica": index,
                    "running": replica.load.running,
                    "waiting": replica.load.waiting,
                    "preemptions": replica.load.preemptions,
                    "served": replica.served,
                }
                for index, replica in enumerate(replicas)
            ],
            "cache": self._describe_cache(),
            "speculation": {
                counter: sum(getattr(replica.load, counter) for replica in replicas)
                for counter in ("verifications", "drafted_tokens", "accepted_tokens")
            },
        }

    def _describe_cache(self) -> dict[str, Any]:
        loads = [replica.load for replica in self._router.replicas]
        return {
            "groups": [
                {"kind": group.kind, "role": group.role, "block_size": group.block_size}
                | ({"sliding_window": group.window} if group.window else {})
                for group in cache_groups(self._blueprint.settings)
            ],
            "device": {
                "hit_tokens": sum(load.device_hit_tokens for load in loads),
                "used_bytes": sum(load.used_bytes + load.cached_bytes for load in loads),
                "running_bytes": sum(load.used_bytes for load in loads),
            },
            "host": {
                "hit_tokens": sum(load.host_hit_tokens for load in loads),
                "used_bytes": sum(load.host_bytes for load in loads),
            },
        }

    def _describe(self, member: Member) -> dict[str, Any]:
        site, status = member.site, member.status
        return {
            "rank": member.index,
            "node": site.address if site else None,
            "pid": site.pid if site else None,
            "phase": member.phase,
            "steps": status.steps if status else 0,
            "images_encoded": status.images_encoded if status else 0,
            "weights_bytes": status.weights_bytes if status else 0,
            "predicted_weights_bytes": self._blueprint.budget.weights_bytes,
            "cache_tokens": status.cache_tokens if status else 0,
            "cache_bytes": status.cache_bytes if status else 0,
            "predicted_cache_bytes": self._blueprint.budget.memory.cache_bytes,
        }

    async def _relay(self) -> None:
        timeout_s = self._blueprint.recipe.supervision.startup_timeout_s
        try:
            await asyncio.wait_for(self._switchboard.admit(), timeout_s)
        except TimeoutError:
            endpoint = self._switchboard.tickets[0].endpoint
            raise LaunchError(f"not every rank can reach the controller at {endpoint}") from None
        self._accept()
        self._tell(Ready())
        await race(self._deliver_reports(), self._watch_steps())

    async def _deliver_reports(self) -> None:
        while True:
            replica, report = await self._switchboard.receive()
            self._prefixes.record(replica, report.events)
            if report.events and self._publishers:
                self._publishers[replica].publish(report.events)
            self._router.deliver(replica, report)

    async def _watch_steps(self) -> None:
        """Fail the requests of a deployment that has stalled, and take more only if it moves again."""
        timeout_s = self._blueprint.recipe.supervision.step_timeout_s
        while True:
            while self._router.silence_s() <= timeout_s:
                await asyncio.sleep(_WATCH_S)
            await self._group.refresh()
            suspects = self._group.suspects(self._group.members)
            reason = f"no step has finished for {timeout_s:g} s (supervision.step_timeout_s): {suspects}"
            self._refuse("stalled", reason)
            self._tell(Notice(reason))
            while self._router.silence_s() > timeout_s:
                await asyncio.sleep(_WATCH_S)
            self._accept()
            self._tell(Notice("the ranks are stepping again"))

    def _accept(self) -> None:
        self._state, self._trouble = "serving", None

    def _refuse(self, state: State, reason: str) -> None:
        self._state, self._trouble = state, reason
        self._router.fail_all(reason)
