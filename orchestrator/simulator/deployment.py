"""A simulated deployment is a workload's `Service`: the server's limits, the real router and simulated replicas."""

import asyncio
import itertools
from collections import Counter
from dataclasses import replace

from kimi_launch.orchestrator.config.topology import gpu_name, ranks_per_node
from kimi_launch.orchestrator.controller.routing.router import Router
from kimi_launch.orchestrator.preflight.deployment_config import instance_configs
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.server.affinity import session_of
from kimi_launch.orchestrator.server.errors import ApiError
from kimi_launch.orchestrator.server.queue import RequestQueue
from kimi_launch.orchestrator.simulator.cost.model import CostModel
from kimi_launch.orchestrator.simulator.cost.profile import Profile, shipped_profile
from kimi_launch.orchestrator.simulator.drafts import SimulatedText, default_acceptance
from kimi_launch.orchestrator.simulator.prompts import Prompts
from kimi_launch.orchestrator.simulator.replica import SimulatedReplica, shared_parts
from kimi_launch.orchestrator.simulator.usage import PREFILL_SIDE, Usage
from kimi_launch.orchestrator.workloads.service import Exchange
from kimi_launch.workers.messages import EngineCoreOutputs, Request, RequestOutput
from kimi_launch.workers.spec.settings import Role

_SCHEDULER_COUNTERS = (
    "device_hit_tokens",
    "host_hit_tokens",
    "preemptions",
    "recomputed_tokens",
    "verifications",
    "accepted_tokens",
)


class _Ending:
    """This `OutputListener` only waits for a request's end."""

    def __init__(self) -> None:
        self.reached: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def add(self, output: RequestOutput) -> bool:
        if output.finish_reason and not self.reached.cancelled():
            self.reached.set_result(None)
        return True

    def fail(self, error: Exception) -> None:
        if not self.reached.cancelled():
            self.reached.set_exception(error)


class SimulatedDeployment:
    """This is a recipe's deployment with the pools that preflight predicts. Make it on a `SimulatedLoop`."""

    def __init__(
        self, inputs: PreflightInput, *, profile: Profile | None = None, acceptance: float | None = None, seed: int = 0
    ) -> None:
        recipe, settings = inputs.recipe, inputs.settings
        self._settings = settings
        self.profile = profile or shipped_profile(gpu_name(recipe))
        self.acceptance = default_acceptance(settings) if acceptance is None else acceptance
        self.max_seq_len = settings.max_seq_len
        self.id_bound = settings.model.vocab_size
        self._time = asyncio.get_running_loop().time
        self._request_ids = itertools.count(1)
        self._exchanges: dict[int, Exchange] = {}  # in flight, by request id
        self._prompts = Prompts(settings.tokens_per_block if settings.enable_block_reuse else None)
        self._output_tokens = 0
        self._usages: dict[Role, Usage] = {}
        self.replicas: list[SimulatedReplica] = []
        instances = instance_configs(recipe, [side.budget for side in inputs.sides])
        text = SimulatedText(settings, self.acceptance, seed)
        for side in inputs.sides:
            stages = side.settings.for_each_stage()
            costs = [CostModel(stage, self.profile, ranks_per_node(recipe)) for stage in stages]
            usage = self._usages[side.role] = Usage(side.settings, side.recipe.instances)
            for config in (each for each in instances if each.settings.role == side.role):
                shared = shared_parts(config, costs, text, usage, self._deliver)
                self.replicas += [SimulatedReplica(index, shared) for index in range(len(config.replicas))]
        self.costs = costs[0]
        num_decoding = instances[-1].recipe.instances * settings.parallel_config.dp_size
        self._queue = RequestQueue(num_decoding * settings.max_batch_size + recipe.server.max_queued_requests)
        self._router = Router.of(recipe, instances, lambda index, engine_input: self.replicas[index].put(engine_input))
        sources = {each.index for each in instances if each.settings.role == "prefill"}
        for link in self._router.instances[len(sources) :]:
            link.sources |= sources

    async def send(self, exchange: Exchange, prompt: list[int], max_tokens: int, session: str | None = None) -> None:
        try:
            self._check_length(len(prompt), max_tokens)
            with self._queue.reserve() as take_room:
                take_room(1, 0)
                await asyncio.sleep(self.costs.request_s(len(prompt)))
                await self._generate(self._request(prompt, max_tokens, session), exchange)
        except ApiError as refusal:
            exchange.refused, exchange.error = True, str(refusal)

    async def counters(self) -> Counter[str]:
        scheduled = {name: sum(each.total(name) for each in self._router.replicas) for name in _SCHEDULER_COUNTERS}
        *prefill, decode = (usage.totals() for usage in self._usages.values())
        apart = {PREFILL_SIDE + name: total for totals in prefill for name, total in totals.items()}
        if handovers := self._router.handovers:
            apart["handed_over_requests"] = handovers.num_succeeded
        return Counter({"output_tokens": self._output_tokens, **scheduled, **decode, **apart})

    def close(self) -> None:
        for replica in self.replicas:
            replica.close()

    def _check_length(self, prompt_tokens: int, max_tokens: int) -> None:
        settings = self._settings
        if prompt_tokens + max(max_tokens, 1) > settings.max_seq_len:
            raise ApiError(f"the prompt and its answer pass max_seq_len ({settings.max_seq_len:,})")
        if prompt_tokens > settings.max_prompt_tokens:
            raise ApiError(f"the prompt passes max_num_tokens ({settings.max_num_tokens:,}), and is not chunked")

    def _request(self, prompt: list[int], max_tokens: int, session: str | None) -> Request:
        ids, hashes = self._prompts.pack(prompt, session)
        return Request(
            id=next(self._request_ids),
            prompt=ids,
            block_hashes=hashes,
            max_tokens=max_tokens,
            session=session_of(session),
        )

    async def _generate(self, request: Request, exchange: Exchange) -> None:
        self._exchanges[request.id] = exchange
        ending = _Ending()
        abort = self._router.submit(request, ending)
        try:
            await ending.reached
        finally:
            abort()
            del self._exchanges[request.id]

    def _deliver(self, index: int, report: EngineCoreOutputs) -> None:
        """Records every output at once. The router gets a request's first and last, as it only relays the others."""
        now_s, routed = self._time(), []
        for output in report.outputs:
            if (exchange := self._exchanges.get(output.request_id)) is None:
                continue
            if exchange.last_s is None:
                exchange.cached_tokens = output.cached_tokens
            if exchange.last_s is None or output.finish_reason:
                routed.append(output)
            exchange.add_chunk(now_s, output.token_ids)
            self._output_tokens += len(output.token_ids)
        self._router.deliver(index, replace(report, outputs=routed))
