"""The ranks' actors, taken together through start-up and watched afterwards."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kimi_launch.orchestrator.cluster.placement import assign_seats, booked_nodes
from kimi_launch.orchestrator.cluster.protocol import Charter, Event, Notice, Progress
from kimi_launch.orchestrator.cluster.ray_driver import headline
from kimi_launch.orchestrator.cluster.ray_env import NO_DNS
from kimi_launch.orchestrator.cluster.transport import Ticket
from kimi_launch.orchestrator.config.resolve import workload_of
from kimi_launch.orchestrator.controller.group import node_ops
from kimi_launch.orchestrator.controller.group.worker_handle import Call, Member, behind, call, error_of, listed
from kimi_launch.orchestrator.node.actor import CONCURRENCY_GROUPS, RankActor
from kimi_launch.orchestrator.node.kernel_cache.opening import KernelCache
from kimi_launch.orchestrator.node.needs.survey import node_warnings, require_needs
from kimi_launch.orchestrator.preflight import audit
from kimi_launch.orchestrator.preflight.deployment_config import Blueprint
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.status import KernelFallback, RankStatus
from kimi_launch.workers.spec.weights.checkpoint import shard_paths

_POLL_S = 0.25
_ANSWER_TIMEOUT_S = 1.0
_DEATH_NOTICE_S = 0.5  # Ray reports a death within about 0.2 s
_END_TIMEOUT_S = 10.0
TCP_BYTES_PER_S = 5e9  # an all-reduce over InfiniBand or NVLink is several times quicker than this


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
        self._demand = charter.demand
        self._report = report
        self._placement = placement
        self._serving: list[Call] = []
        self._stage_name = "starting"
        self._reported_fallbacks: set[KernelFallback] = set()
        self.members = [
            Member(index, _create_actor(charter, blueprint, placement, index))
            for index in range(blueprint.settings.layout.ranks)
        ]

    async def start(self, model: ServedModel) -> None:
        """Bring every rank to the point of serving. None allocates until all have connected."""
        actors = [member.actor for member in self.members]
        booked = await asyncio.to_thread(booked_nodes, self._placement)
        for member in self.members:
            member.booked_on = booked.get(member.index // self._demand.ranks_per_node)
        sites = await self._stage("starting", [call(actor.locate) for actor in actors])
        for member, site in zip(self.members, sites, strict=True):
            member.site = site
        per_node, env = self._demand.ranks_per_node, self._blueprint.recipe.cluster.env
        seats = assign_seats(sites, per_node)
        caches = await self._check_nodes(actors[::per_node])
        await self._stage(
            "starting", [call(actor.build, seats[i], env, caches[i // per_node]) for i, actor in enumerate(actors)]
        )
        if model.tokenizer:
            leaders = actors[:: self._blueprint.settings.layout.replica_ranks]
            await self._stage(
                "starting", [call(each.learn_vocabulary, model.vocabulary, model.end_ids) for each in leaders], leaders
            )
        await self._check_files(actors[::per_node])
        [port] = await self._stage("connecting", [call(actors[0].open_rendezvous)])
        await self._stage("connecting", [call(actor.connect, sites[0].address, port) for actor in actors])
        if len(actors) > 1:
            self._report_bandwidth(
                min(await self._stage("connecting", [call(actor.try_bandwidth) for actor in actors]))
            )
        budget, connected = self._blueprint.budget, await self._statuses()
        self._warn(audit.audit_gpus(budget, connected))
        await self._stage("loading", [call(actor.load) for actor in actors])
        self._warn(audit.audit_load(budget, connected, await self._statuses()))
        await self._stage("allocating", [call(actor.allocate) for actor in actors])
        ready = list((await self._statuses()).values())
        self._report_fallbacks(ready[0])
        if all(status.self_check == "remembered" for status in ready):
            self._report(Notice("the self-check was remembered: these kernels passed it at an earlier start", False))
        self._report(Notice(audit.summary(budget, ready[0]), warning=False))

    async def serve(self, tickets: Iterable[Ticket]) -> None:
        """Run the engines, with one ticket for each leader. Raises as soon as any rank leaves its loop."""
        layout, unused = self._blueprint.settings.layout, iter(tickets)
        self._serving = [
            call(member.actor.serve, next(unused) if layout.is_leader(member.index) else None)
            for member in self.members
        ]
        await asyncio.wait(self._serving, return_when=asyncio.FIRST_COMPLETED)
        raise LaunchError(await self._explain("serving", self._serving, self.members))

    async def refresh(self, timeout_s: float = _ANSWER_TIMEOUT_S) -> None:
        """Ask every rank for its status, without waiting long for any."""
        await asyncio.wait([member.inquire() for member in self.members], timeout=timeout_s)

    async def laggards(self) -> str:
        await self.refresh()
        return behind(self.members, self.members)

    async def save_stacks(self, path: Path, heading: str) -> bool:
        stacks = await asyncio.gather(*map(_stacks_of, self.members))
        parts = [f"== {member}, {member.phase}\n{text}" for member, text in zip(self.members, stacks, strict=True)]
        try:
            path.write_text("\n\n".join([heading, *parts]))
        except OSError:
            return False
        return True

    async def wait_stopped(self, timeout_s: float) -> None:
        if self._serving:
            await asyncio.wait(self._serving, timeout=timeout_s)

    async def end(self) -> None:
        """Kill the actors: a rank whose peer has died stays blocked in its collective."""
        for member in self.members:
            ray.kill(member.actor)
        if not (self._serving and all(each.done() and not error_of(each) for each in self._serving)):
            await node_ops.end_processes([member.site for member in self.members if member.site])
        deadline = time.monotonic() + _END_TIMEOUT_S
        while not all(member.dead for member in self.members) and time.monotonic() < deadline:
            await self.refresh()
            await asyncio.sleep(0.02)

    async def _check_nodes(self, one_on_each_node: list[Any]) -> list[KernelCache]:
        """Returns each node's kernel cache, if all have what the recipe needs."""
        workload = workload_of(self._blueprint.recipe)
        calls = [call(actor.survey_node, workload) for actor in one_on_each_node]
        surveys = await self._stage("starting", calls, one_on_each_node)
        for warning in node_warnings(surveys):
            self._report(Notice(warning))
        require_needs(surveys)
        return [survey.cache for survey in surveys]

    async def _check_files(self, one_on_each_node: list[Any]) -> None:
        settings = self._blueprint.settings
        folders = filter(None, (settings.checkpoint, settings.drafter_checkpoint))
        try:
            shards = [path for folder in folders for path in shard_paths(folder, len(settings.model.layers))]
            sizes = {path: path.stat().st_size for path in shards}
        except OSError as error:
            raise LaunchError(f"cannot read {error.filename}: {error.strerror}") from None
        await self._stage("starting", [call(actor.check_files, sizes) for actor in one_on_each_node], one_on_each_node)

    def _report_bandwidth(self, bytes_per_s: float) -> None:
        text = f"a trial all-reduce over {len(self.members)} ranks ran at {bytes_per_s / 1e9:.2f} GB/s"
        slow = bytes_per_s < TCP_BYTES_PER_S and (self._demand.on_gpu or self._demand.nodes > 1)
        if slow:
            advice = "see that NCCL finds the fast links (NCCL_DEBUG: INFO in cluster.env)"
            text += f", which is TCP's speed; {advice if self._demand.on_gpu else 'CPU ranks have nothing faster'}"
        self._report(Notice(text, warning=slow))

    def _report_fallbacks(self, status: RankStatus) -> None:
        """Warns of each fallback that is new. All ranks have the same ones."""
        for fallback in status.kernel_fallbacks:
            if fallback not in self._reported_fallbacks:
                self._reported_fallbacks.add(fallback)
                self._report(Notice(str(fallback)))

    async def _statuses(self) -> audit.Statuses:
        """As of now: `refresh` may settle for an answer that was already on its way."""
        calls = [call(member.actor.status) for member in self.members]
        answers = await self._stage(self._stage_name, calls)
        return {str(member): status for member, (status, _) in zip(self.members, answers, strict=True)}

    def _warn(self, findings: Iterable[str]) -> None:
        if text := listed(list(findings)):
            self._report(Notice(text))

    async def _stage(self, stage: str, calls: list[Call], actors: Sequence[Any] = ()) -> list[Any]:
        """The results of one call to each of `actors`, or of the first ranks, reporting progress until they are in."""
        called = [member for member in self.members if not actors or any(member.actor is each for each in actors)]
        self._stage_name = stage
        timeout_s = self._blueprint.recipe.supervision.startup_timeout_s
        seen, seen_at = None, time.monotonic()
        while True:
            _, pending = await asyncio.wait(calls, timeout=_POLL_S, return_when=asyncio.FIRST_EXCEPTION)
            await self.refresh(_POLL_S)
            if first := self.members[0].status:  # the operator should not have to wait out the load to hear of one
                self._report_fallbacks(first)
            if any(map(error_of, calls)) or any(member.dead for member in self.members):
                raise LaunchError(await self._explain(stage, calls, called))
            loaded = sum(member.status.loaded_bytes for member in self.members if member.status)
            self._report(Progress(stage, loaded, self._blueprint.budget.weights_bytes * len(self.members)))
            if not pending:
                return [each.result() for each in calls]
            if (state := ([member.advance for member in self.members], len(pending))) != seen:
                seen, seen_at = state, time.monotonic()
            elif time.monotonic() - seen_at > timeout_s:
                late = [member for member, each in zip(called, calls, strict=False) if each in pending]
                raise LaunchError(
                    f"no progress for {timeout_s:g} s while {stage}: {behind(self.members, late)}\n"
                    "  if it is only slow, raise supervision.startup_timeout_s"
                )

    async def _explain(self, stage: str, calls: Sequence[Call], called: Sequence[Member]) -> str:
        """Name the cause. A death makes its peers raise too, and their errors may reach us first."""
        raised = {index: error for index, each in enumerate(calls) if (error := error_of(each))}
        if all(isinstance(error, RayTaskError) for error in raised.values()):
            await asyncio.sleep(_DEATH_NOTICE_S)
        await self.refresh(_DEATH_NOTICE_S)
        if dead := [member for member in self.members if member.dead]:
            return listed([f"{member} died while {stage}{member.cause_of_death}" for member in dead])
        if raised:
            index, error = next(iter(raised.items()))
            cause = error.cause if isinstance(error, RayTaskError) else error
            reason = str(cause) if isinstance(cause, LaunchError) else headline(cause)
            failure = f"{called[index]} failed while {stage}: {reason}"
            if isinstance(cause, LaunchError) or all(member.answering for member in self.members):
                return failure
            return f"{behind(self.members, called)}, and {failure}"  # Ray takes seconds to notice a lost node
        return listed([f"{called[i]} stopped {stage}" for i, each in enumerate(calls) if each.done()])


async def _stacks_of(member: Member) -> str:
    if member.answering:
        await asyncio.wait([asked := call(member.actor.stacks)], timeout=_ANSWER_TIMEOUT_S)
        if asked.done() and not error_of(asked):
            return str(asked.result())
    return await node_ops.dump_stacks(member.site) if member.site else ""


def _create_actor(charter: Charter, blueprint: Blueprint, placement: PlacementGroup, index: int) -> Any:
    on_private_ray = {"HOME": charter.home, **NO_DNS}  # such a Ray has a home of its own
    environment = {
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # or Ray would hide the node's other GPUs
        **(on_private_ray if charter.ray_address is None else {}),
        **blueprint.recipe.cluster.env,
    }
    remote: Any = ray.remote  # its overloads leave out concurrency groups
    actor_class = remote(concurrency_groups=CONCURRENCY_GROUPS)(RankActor)
    return actor_class.options(
        name=f"rank-{index}",
        num_cpus=0,
        num_gpus=int(charter.demand.on_gpu),
        runtime_env={"env_vars": environment},
        scheduling_strategy=PlacementGroupSchedulingStrategy(placement, index // charter.demand.ranks_per_node),
    ).remote(blueprint.settings, index, charter.run_folder.rank_log(index))
