"""The ranks' actors, taken together through start-up and watched afterwards."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kimi_launch.orchestrator.blueprint import Blueprint
from kimi_launch.orchestrator.cluster.actor import CONCURRENCY_GROUPS, RankActor
from kimi_launch.orchestrator.cluster.link import Ticket
from kimi_launch.orchestrator.cluster.placement import Site, assign_seats
from kimi_launch.orchestrator.cluster.protocol import Charter, Event, Notice, Progress
from kimi_launch.orchestrator.cluster.runtime import headline
from kimi_launch.orchestrator.preflight import audit
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.status import RankStatus

_POLL_S = 0.25
_ANSWER_TIMEOUT_S = 1.0
_DEATH_NOTICE_S = 0.5  # Ray reports a death within about 0.2 s
_END_TIMEOUT_S = 10.0

Call = asyncio.Future[Any]


@dataclass
class Member:
    """The controller's view of one rank."""

    index: int
    actor: Any
    site: Site | None = None
    status: RankStatus | None = None  # the latest that it gave
    inquiry: Call | None = None  # at most one is outstanding, so that they do not pile up on a hung rank

    def __str__(self) -> str:
        where = f" (pid {self.site.pid} on {self.site.address})" if self.site else ""
        return f"rank {self.index}{where}"

    @property
    def last_phase(self) -> str:
        return self.status.phase if self.status else "starting"

    @property
    def answering(self) -> bool:
        return self.inquiry is None or self.inquiry.done()

    @property
    def dead(self) -> bool:
        return self.inquiry is not None and self.inquiry.done() and self.inquiry.exception() is not None

    @property
    def phase(self) -> str:
        return "dead" if self.dead else self.last_phase if self.answering else "unresponsive"

    def inquire(self) -> Call:
        if self.inquiry is None or (self.answering and not self.dead):
            self.inquiry = _call(self.actor.status)
            self.inquiry.add_done_callback(self._note)
        return self.inquiry

    def _note(self, inquiry: Call) -> None:
        if inquiry.exception() is None:
            self.status = inquiry.result()


class RankGroup:
    """One life of the ranks: it cannot be started again after `end`."""

    def __init__(
        self,
        charter: Charter,
        blueprint: Blueprint,
        placement: PlacementGroup,
        report: Callable[[Event], None],
    ) -> None:
        self._blueprint = blueprint
        self._report = report
        self._serving: list[Call] = []
        self._stage_name = "starting"
        self.members = [
            Member(index, _create_actor(charter, blueprint, placement, index))
            for index in range(blueprint.settings.layout.ranks)
        ]

    async def start(self, model: ServedModel) -> None:
        """Bring every rank to the point of serving. None allocates until all have connected."""
        actors = [member.actor for member in self.members]
        sites = await self._stage("starting", [_call(actor.locate) for actor in actors])
        for member, site in zip(self.members, sites, strict=True):
            member.site = site
        seats = assign_seats(sites, self._blueprint.ranks_per_node)
        env = self._blueprint.recipe.cluster.env
        await self._stage("starting", [_call(actor.build, seats[i], env) for i, actor in enumerate(actors)])
        if model.tokenizer:
            leaders = actors[:: self._blueprint.settings.layout.replica_ranks]
            await self._stage(
                "starting", [_call(each.learn_vocabulary, model.vocabulary, model.end_ids) for each in leaders]
            )
        [port] = await self._stage("connecting", [_call(actors[0].open_rendezvous)])
        await self._stage("connecting", [_call(actor.connect, sites[0].address, port) for actor in actors])
        budget, connected = self._blueprint.budget, await self._statuses()
        self._warn(audit.audit_gpus(budget, connected))
        await self._stage("loading", [_call(actor.load) for actor in actors])
        self._warn(audit.audit_load(budget, connected, await self._statuses()))
        await self._stage("allocating", [_call(actor.allocate) for actor in actors])
        self._report(Notice(audit.summary(budget, next(iter((await self._statuses()).values()))), warning=False))

    async def serve(self, tickets: Iterable[Ticket]) -> None:
        """Run the engines, with one ticket for each leader. Raises as soon as any rank leaves its loop."""
        layout, unused = self._blueprint.settings.layout, iter(tickets)
        self._serving = [
            _call(member.actor.serve, next(unused) if layout.is_leader(member.index) else None)
            for member in self.members
        ]
        await asyncio.wait(self._serving, return_when=asyncio.FIRST_COMPLETED)
        raise LaunchError(await self._explain("serving", self._serving))

    async def refresh(self, timeout_s: float = _ANSWER_TIMEOUT_S) -> None:
        """Ask every rank for its status, without waiting long for any."""
        await asyncio.wait([member.inquire() for member in self.members], timeout=timeout_s)

    def suspects(self, candidates: Sequence[Member]) -> str:
        """Who is holding things up, as of the last `refresh`. The others only wait for a frozen rank."""
        if silent := [member for member in self.members if not member.answering]:
            return _list([f"{member} does not answer, last seen {member.last_phase}" for member in silent])
        return _list([f"{member} is {member.last_phase}" for member in candidates])

    async def wait_stopped(self, timeout_s: float) -> None:
        if self._serving:
            await asyncio.wait(self._serving, timeout=timeout_s)

    async def end(self) -> None:
        """Kill the actors: a rank whose peer has died stays blocked in its collective."""
        for member in self.members:
            ray.kill(member.actor)
        deadline = time.monotonic() + _END_TIMEOUT_S
        while not all(member.dead for member in self.members) and time.monotonic() < deadline:
            await self.refresh()
            await asyncio.sleep(0.02)

    async def _statuses(self) -> audit.Statuses:
        """As of now: `refresh` may settle for an answer that was already on its way."""
        calls = [_call(member.actor.status) for member in self.members]
        statuses = await self._stage(self._stage_name, calls)
        return dict(zip(map(str, self.members), statuses, strict=True))

    def _warn(self, findings: Iterable[str]) -> None:
        if text := _list(list(findings)):
            self._report(Notice(text))

    async def _stage(self, stage: str, calls: list[Call]) -> list[Any]:
        """The results of one call to each of the first ranks, reporting progress until they are in."""
        self._stage_name = stage
        timeout_s = self._blueprint.recipe.supervision.startup_timeout_s
        seen, seen_at = None, time.monotonic()
        while True:
            _, pending = await asyncio.wait(calls, timeout=_POLL_S, return_when=asyncio.FIRST_EXCEPTION)
            await self.refresh(_POLL_S)
            if any(map(_error_of, calls)) or any(member.dead for member in self.members):
                raise LaunchError(await self._explain(stage, calls))
            statuses = [member.status for member in self.members]
            loaded = sum(status.loaded_bytes for status in statuses if status)
            self._report(Progress(stage, loaded, self._blueprint.budget.weights_bytes * len(self.members)))
            if not pending:
                return [call.result() for call in calls]
            if (state := (statuses, len(pending))) != seen:
                seen, seen_at = state, time.monotonic()
            elif time.monotonic() - seen_at > timeout_s:
                late = [member for member, call in zip(self.members, calls, strict=False) if call in pending]
                raise LaunchError(
                    f"no progress for {timeout_s:g} s while {stage}: {self.suspects(late)}\n"
                    "  if it is only slow, raise supervision.startup_timeout_s"
                )

    async def _explain(self, stage: str, calls: Sequence[Call]) -> str:
        """Name the cause. A death makes its peers raise too, and their errors may reach us first."""
        raised = {index: error for index, call in enumerate(calls) if (error := _error_of(call))}
        if all(isinstance(error, RayTaskError) for error in raised.values()):
            await asyncio.sleep(_DEATH_NOTICE_S)
        await self.refresh(_DEATH_NOTICE_S)
        if dead := [member for member in self.members if member.dead]:
            return _list([f"{member} died while {stage}" for member in dead])
        if raised:
            index, error = next(iter(raised.items()))
            cause = error.cause if isinstance(error, RayTaskError) else error
            reason = str(cause) if isinstance(cause, LaunchError) else headline(cause)
            return f"{self.members[index]} failed while {stage}: {reason}"
        return _list([f"{self.members[i]} stopped {stage}" for i, call in enumerate(calls) if call.done()])


def _create_actor(charter: Charter, blueprint: Blueprint, placement: PlacementGroup, index: int) -> Any:
    environment: Mapping[str, str] = {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # or Ray would hide the node's other GPUs
        **({"HOME": charter.home} if charter.ray_address is None else {}),  # where kernel caches live
        **blueprint.recipe.cluster.env,
    }
    remote: Any = ray.remote  # its overloads leave out concurrency groups
    actor_class = remote(concurrency_groups=CONCURRENCY_GROUPS)(RankActor)
    return actor_class.options(
        name=f"rank-{index}",
        num_cpus=0,
        num_gpus=int(blueprint.on_gpu),
        runtime_env={"env_vars": environment},
        scheduling_strategy=PlacementGroupSchedulingStrategy(placement, index // blueprint.ranks_per_node),
    ).remote(blueprint.settings, index, charter.run_folder.rank_log(index))


def _call(method: Any, *arguments: object) -> Call:
    call = asyncio.wrap_future(method.remote(*arguments).future())
    call.add_done_callback(_error_of)  # counts as retrieved: of many ranks' errors, we report only one
    return call


def _error_of(call: Call) -> BaseException | None:
    return call.exception() if call.done() else None


def _list(findings: Sequence[str], limit: int = 3) -> str:
    more = f"; likewise {len(findings) - limit} more" if len(findings) > limit else ""
    return "; ".join(findings[:limit]) + more
