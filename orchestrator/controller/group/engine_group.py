"""The engine group takes the ranks' actors through start-up together, and explains a failure of any of them."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayTaskError

from kimi_launch.orchestrator.cluster.protocol import Notice, Progress
from kimi_launch.orchestrator.cluster.ray_driver import headline
from kimi_launch.orchestrator.cluster.transport import EngineAddress
from kimi_launch.orchestrator.config.resolve import node_requirements_of
from kimi_launch.orchestrator.controller.group import audit, node_ops
from kimi_launch.orchestrator.controller.group.holders import Holders
from kimi_launch.orchestrator.controller.group.model_files import wait_for_files
from kimi_launch.orchestrator.controller.group.site import Site
from kimi_launch.orchestrator.controller.group.worker_handle import (
    Call,
    WorkerHandle,
    call,
    describe_stragglers,
    error_of,
    join_findings,
)
from kimi_launch.orchestrator.node.kernel_cache.opening import KernelCache
from kimi_launch.orchestrator.node.needs.survey import node_warnings, require_needs
from kimi_launch.orchestrator.server.served import ServedModel
from kimi_launch.orchestrator.utils.clock import loop_time
from kimi_launch.workers.kv_cache.host_index import HostIndex
from kimi_launch.workers.kv_connector.addresses import KVServerInfo
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.status import KernelFallback, RankStatus, TrialTransfer

logger = logging.getLogger("supervisor")

_POLL_S = 0.25
_ANSWER_TIMEOUT_S = 1.0
_DEATH_NOTICE_S = 0.5  # Ray reports a death within about 0.2 s
_END_TIMEOUT_S = 10.0
_INDEX_TIMEOUT_S = 8.0
_LINK_TIMEOUT_S = 180.0
TCP_BYTES_PER_S = 5e9  # an all-reduce over InfiniBand or NVLink is several times quicker than this

HostIndexes = dict[int, HostIndex | None]  # by the leader's rank in its instance


class EngineGroup:
    """An engine group is the actors of one instance's ranks, from one start to its end.

    It cannot be started again after `end`: to restart the ranks, the `Instance` makes a new group.
    """

    def __init__(self, site: Site, holders: Holders, report: Callable[[Progress | Notice], None]) -> None:
        self._site, self._holders, self._report = site, holders, report
        self._recipe, self._settings, self._budget = site.config.recipe, site.config.settings, site.config.budget
        self._serving: list[Call] = []
        self._phase = "starting"
        self.has_ended = False
        self._has_earlier_host_tier = False
        self._reported_fallbacks: set[KernelFallback] = set()
        self.kv_servers: list[KVServerInfo] = []  # a prefill instance's, by rank
        layout = self._settings.parallel_config
        self.workers = [
            WorkerHandle(
                rank, site.create_rank(index), stage=layout.coordinates(index).pp_rank if layout.pp_size > 1 else None
            )
            for index, rank in enumerate(site.config.ranks)
        ]

    async def start(self, model: ServedModel, note_waiting: Callable[[str], None] | None) -> None:
        """Brings every rank to the point of serving. None allocates until all have connected.

        With `note_waiting`, it waits for any of the model's files that it needs and that are away.
        """
        actors, holders = [worker.actor for worker in self.workers], self._holders
        for worker, address in zip(self.workers, await self._site.booked_addresses(), strict=True):
            worker.booked_on = address
        self._warn(await holders.renew())
        locations = await self._run_phase("starting", [call(actor.locate) for actor in actors])
        for worker, location in zip(self.workers, locations, strict=True):
            worker.location = location
        per_node, env = self._site.ranks_per_node, self._recipe.cluster.env
        placements, caches = self._site.local_placements(locations), await self._check_nodes(actors[::per_node])
        await self._run_phase(
            "starting",
            [
                call(actor.build, placements[i], env, caches[i // per_node], holders.client(i))
                for i, actor in enumerate(actors)
            ],
        )
        if model.tokenizer:
            leaders = [actors[rank] for rank in self._settings.parallel_config.leaders]
            await self._run_phase(
                "starting", [call(each.learn_vocabulary, model.vocabulary, model.end_ids) for each in leaders], leaders
            )
        if not holders.have_all_weights:
            holders.are_checked = False
            await self._check_files(note_waiting)
        [port] = await self._run_phase("connecting", [call(actors[0].open_rendezvous)])
        await self._run_phase("connecting", [call(actor.connect, locations[0].address, port) for actor in actors])
        if len(actors) > 1:
            self._report_bandwidth(
                min(await self._run_phase("connecting", [call(actor.try_bandwidth) for actor in actors]))
            )
        budget, connected = self._budget, await self._statuses()
        self._warn(audit.audit_gpus(budget, connected))
        await self._run_phase("loading", [call(actor.load) for actor in actors])
        loaded = await self._statuses()
        holders.are_checked &= all(status.mapped_weights for status in loaded.values())
        if not holders.are_checked:  # A file may have changed while it was read.
            await self._check_files(note_waiting)
            holders.are_checked = True
        self._warn(audit.audit_load(budget, connected, loaded))
        await self._run_phase("allocating", [call(actor.allocate) for actor in actors])
        if self._settings.role == "prefill":
            self.kv_servers = await self._run_phase("allocating", [call(actor.open_kv_server) for actor in actors])
        statuses = await self._statuses()
        ready = list(statuses.values())
        self._warn(audit.audit_holders(statuses))
        self._has_earlier_host_tier = all(status.mapped_host_tier for status in ready)
        if mapped := sum(status.mapped_weights for status in ready):
            self._report(Notice(f"{mapped} of {len(ready)} ranks mapped their weights from their holders", False))
        self._report_fallbacks(ready[0])
        if all(status.self_check == "remembered" for status in ready):
            self._report(Notice("the self-check was remembered: these kernels passed it at an earlier start", False))
        self._report(Notice(audit.summary(budget, ready), warning=False))

    async def serve(self, engine_addresses: Iterable[EngineAddress], host_indexes: HostIndexes) -> None:
        """Runs the engines, with one address for each leader. Raises as soon as any rank leaves its loop."""
        addresses = dict(zip(self._settings.parallel_config.leaders, engine_addresses, strict=True))
        host_indexes = host_indexes if self._has_earlier_host_tier else {}
        self._serving = [
            call(worker.actor.serve, addresses.get(index), host_indexes.get(index))
            for index, worker in enumerate(self.workers)
        ]
        await asyncio.wait(self._serving, return_when=asyncio.FIRST_COMPLETED)
        raise LaunchError(await self._explain("serving", self._serving, self.workers))

    async def connect_kv_source(self, instance: int, start: int, servers: list[KVServerInfo]) -> TrialTransfer:
        """Lets these decode ranks load from a prefill instance, and returns the slowest one's trial."""
        calls = [call(worker.actor.connect_kv_source, instance, start, servers) for worker in self.workers]
        await asyncio.wait(calls, timeout=_LINK_TIMEOUT_S)
        for worker, each in zip(self.workers, calls, strict=True):
            if not each.done():
                raise LaunchError(f"{worker} has not ended it in {_LINK_TIMEOUT_S:g} s")
            if error := error_of(each):
                raise LaunchError(f"{worker}: {_reason(error)}")
        trials: list[TrialTransfer] = [each.result() for each in calls]
        return min(trials, key=lambda trial: trial.bytes_per_s)

    async def take_host_indexes(self) -> HostIndexes:
        """Returns the index of each leader that is alive and trusts it. Call this just before `end`."""
        if any(worker.status and worker.status.holder_fault for worker in self.workers):
            return {}  # That rank's tier is its own, and its holder may still have an older one.
        calls = {
            rank: call(self.workers[rank].actor.take_host_index) for rank in self._settings.parallel_config.leaders
        }
        await asyncio.wait(calls.values(), timeout=_INDEX_TIMEOUT_S)
        for rank, each in calls.items():
            if reason := error_of(each) if each.done() else f"it has not answered in {_INDEX_TIMEOUT_S:g} s":
                logger.info("the host tier's index is lost with %s: %s", self.workers[rank], reason)
        return {rank: each.result() for rank, each in calls.items() if each.done() and not error_of(each)}

    async def refresh(self, timeout_s: float = _ANSWER_TIMEOUT_S) -> None:
        """Asks every rank for its status, without waiting long for any."""
        await asyncio.wait([worker.poll_status() for worker in self.workers], timeout=timeout_s)

    async def stragglers(self) -> str:
        await self.refresh()
        return describe_stragglers(self.workers, self.workers)

    async def save_stacks(self, path: Path, heading: str) -> bool:
        stacks = await asyncio.gather(*map(_stacks_of, self.workers))
        parts = [f"== {worker}, {worker.phase}\n{text}" for worker, text in zip(self.workers, stacks, strict=True)]
        try:
            with path.open("a") as file:  # a requeued job's earlier run may have used this number
                print(heading, *parts, sep="\n\n", file=file)
        except OSError:
            return False
        return True

    async def wait_stopped(self, timeout_s: float) -> None:
        if self._serving:
            await asyncio.wait(self._serving, timeout=timeout_s)

    async def end(self) -> None:
        """Kills the actors, since a rank whose peer has died stays blocked in its collective."""
        self.has_ended = True
        for worker in self.workers:
            ray.kill(worker.actor)
        if not (self._serving and all(each.done() and not error_of(each) for each in self._serving)):
            await node_ops.end_processes([worker.location for worker in self.workers if worker.location])
        deadline = loop_time() + _END_TIMEOUT_S
        while not all(worker.dead for worker in self.workers) and loop_time() < deadline:
            await self.refresh()
            await asyncio.sleep(0.02)

    async def _check_nodes(self, one_on_each_node: list[Any]) -> list[KernelCache]:
        """Returns each node's kernel cache, if all have what the recipe needs."""
        requirements = node_requirements_of(self._recipe)
        calls = [call(actor.survey_node, requirements) for actor in one_on_each_node]
        surveys = await self._run_phase("starting", calls, one_on_each_node)
        for warning in node_warnings(surveys):
            self._report(Notice(warning))
        require_needs(surveys)
        return [survey.cache for survey in surveys]

    async def _check_files(self, note_waiting: Callable[[str], None] | None) -> None:
        """Raises unless each node has the files that the launch began with."""
        files, workers = self._site.files, self.workers[:: self._site.ranks_per_node]
        actors = [worker.actor for worker in workers]

        async def check() -> None:
            await files.check_here()
            found = await self._run_phase(self._phase, [call(each.check_files, files.paths) for each in actors], actors)
            for worker, fingerprints in zip(workers, found, strict=True):
                assert worker.location is not None
                files.check_node(worker.location.address, fingerprints)

        if files.paths:
            await (wait_for_files(check, note_waiting) if note_waiting else check())

    def _report_bandwidth(self, bytes_per_s: float) -> None:
        text = f"a trial all-reduce over {len(self.workers)} ranks ran at {bytes_per_s / 1e9:.2f} GB/s"
        on_gpu = self._budget.gpu is not None
        slow = bytes_per_s < TCP_BYTES_PER_S and (on_gpu or self._site.ranks_per_node < len(self.workers))
        if slow:
            advice = "see that NCCL finds the fast links (NCCL_DEBUG: INFO in cluster.env)"
            text += f", which is TCP's speed; {advice if on_gpu else 'CPU ranks have nothing faster'}"
        self._report(Notice(text, warning=slow))

    def _report_fallbacks(self, status: RankStatus) -> None:
        """Warns of each fallback that is new. All ranks have the same ones."""
        for fallback in status.kernel_fallbacks:
            if fallback not in self._reported_fallbacks:
                self._reported_fallbacks.add(fallback)
                self._report(Notice(str(fallback)))

    async def _statuses(self) -> audit.Statuses:
        """Returns every rank's status as of now; `refresh` may settle for an answer that was already on its way."""
        calls = [call(worker.actor.status) for worker in self.workers]
        answers = await self._run_phase(self._phase, calls)
        return {str(worker): status for worker, (status, _) in zip(self.workers, answers, strict=True)}

    def _warn(self, findings: Iterable[str]) -> None:
        if text := join_findings(list(findings)):
            self._report(Notice(text))

    async def _run_phase(self, phase: str, calls: list[Call], actors: Sequence[Any] = ()) -> list[Any]:
        """Waits for one call to each of `actors`, or to the first ranks, and returns their results.

        It reports progress meanwhile, and raises if a rank fails or none makes progress for too long.
        """
        called = [worker for worker in self.workers if not actors or any(worker.actor is each for each in actors)]
        self._phase = phase
        timeout_s = self._recipe.supervision.startup_timeout_s
        seen, seen_at = None, loop_time()
        while True:
            _, pending = await asyncio.wait(calls, timeout=_POLL_S, return_when=asyncio.FIRST_EXCEPTION)
            await self.refresh(_POLL_S)
            if first := self.workers[0].status:  # the operator should not have to wait out the load to hear of one
                self._report_fallbacks(first)
            if any(map(error_of, calls)) or any(worker.dead for worker in self.workers):
                raise LaunchError(await self._explain(phase, calls, called))
            loaded = sum(worker.status.loaded_bytes for worker in self.workers if worker.status)
            checking = any(worker.last_phase == "checking" for worker in self.workers)  # which precedes their load
            shown = "checking kernels" if checking else phase
            self._report(Progress(shown, loaded, self._budget.all_weights_bytes))
            if not pending:
                return [each.result() for each in calls]
            if (state := ([worker.startup_progress for worker in self.workers], len(pending))) != seen:
                seen, seen_at = state, loop_time()
            elif loop_time() - seen_at > timeout_s:
                late = [worker for worker, each in zip(called, calls, strict=False) if each in pending]
                raise LaunchError(
                    f"no progress for {timeout_s:g} s while {phase}: {describe_stragglers(self.workers, late)}\n"
                    "  if it is only slow, raise supervision.startup_timeout_s"
                )

    async def _explain(self, phase: str, calls: Sequence[Call], called: Sequence[WorkerHandle]) -> str:
        """Names the cause. A death makes its peers raise too, and their errors may reach us first."""
        raised = {index: error for index, each in enumerate(calls) if (error := error_of(each))}
        if all(isinstance(error, RayTaskError) for error in raised.values()):
            await asyncio.sleep(_DEATH_NOTICE_S)
        await self.refresh(_DEATH_NOTICE_S)
        if dead := [worker for worker in self.workers if worker.dead]:
            return join_findings([f"{worker} died while {phase}{worker.cause_of_death}" for worker in dead])
        if raised:
            index, error = next(iter(raised.items()))
            cause = error.cause if isinstance(error, RayTaskError) else error
            failure = f"{called[index]} failed while {phase}: {_reason(error)}"
            if isinstance(cause, LaunchError) or all(worker.answering for worker in self.workers):
                return failure
            return (
                f"{describe_stragglers(self.workers, called)}, and {failure}"  # Ray takes seconds to notice a lost node
            )
        return join_findings([f"{called[i]} stopped {phase}" for i, each in enumerate(calls) if each.done()])


def _reason(error: BaseException) -> str:
    cause = error.cause if isinstance(error, RayTaskError) else error
    return str(cause) if isinstance(cause, LaunchError) else headline(cause)


async def _stacks_of(worker: WorkerHandle) -> str:
    if worker.answering:
        await asyncio.wait([asked := call(worker.actor.stacks)], timeout=_ANSWER_TIMEOUT_S)
        if asked.done() and not error_of(asked):
            return str(asked.result())
    return await node_ops.dump_stacks(worker.location) if worker.location else ""
