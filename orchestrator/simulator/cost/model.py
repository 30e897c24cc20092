"""The cost model prices each step of a deployment. Steps repeat their shapes, so it remembers what it has priced."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.orchestrator.simulator.cost import attention, blocks, cache, drafter, experts, runner
from kimi_launch.orchestrator.simulator.cost.batch import Batch, batch_of, decode_context, spans_of
from kimi_launch.orchestrator.simulator.cost.pricing import Price, Prices, overlapped
from kimi_launch.orchestrator.simulator.cost.profile import Profile
from kimi_launch.orchestrator.simulator.cost.rank import Rank
from kimi_launch.orchestrator.simulator.cost.step_cost import Cost
from kimi_launch.orchestrator.simulator.cost.work import Count, Counts
from kimi_launch.workers.batching import padded_size
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.step import KVLoad, KVTransfer, SchedulerOutput

REMEMBERED_PRICES = 2**15
LAUNCHES_AROUND_A_GRAPH = 16  # the upload, the graph itself, what keeps the tokens, and the copy back

# A piece of a step is the part that it is reported under, if it has just one; a counting function; and its sizes.
Piece = tuple[str | None, Callable[..., Counts], *tuple[Any, ...]]


class CostModel:
    """This implements `StepCosts` for the settings' stage, on one kind of machine."""

    def __init__(self, settings: EngineSettings, profile: Profile, ranks_per_node: int) -> None:
        gpu = GPUS.get(profile.gpu)
        domain = gpu.nvlink_domain if gpu and gpu.nvlink_domain > gpu.per_node else ranks_per_node
        self.profile, self.rank, self.prices = profile, Rank(settings, domain), Prices(profile, domain)
        self._settings = settings
        self._on_cpu = gpu is None
        self._price = lru_cache(REMEMBERED_PRICES)(self._price_piece)
        self._exchanges_s = math.log2(settings.parallel_config.tp_size) * profile["host.exchange_s"]

    def step(self, plans: Sequence[SchedulerOutput]) -> Cost:
        """The ranks meet in every MoE layer, so a step takes the slowest one's own work, and then the experts'."""
        tokens = sum([plan.tokens if plan.prefills or plan.verifies else len(plan.decode_slots) for plan in plans])
        batch, prices = max(
            (self._own_prices(plans[replica], replica) for replica in _contenders(plans)),
            key=lambda own: sum([price.seconds for price in own[1]]),
        )
        if batch.rows:
            prices.append(self._price(*self._experts(plans[0], batch, tokens, busiest=True)))
        launches = LAUNCHES_AROUND_A_GRAPH if batch.in_graph else sum([price.launches for price in prices])
        if batch.in_pieces:
            launches += max(self._launches_in_breaks(plans[replica]) for replica in _contenders(plans))
        cost = self._cost(prices, launches)
        if not self._on_cpu:
            return cost
        host_s = max(map(self._host_s, plans))  # a CPU schedules on the cores that compute, so nothing hides it
        return Cost(cost.device_s + host_s, {**cost.parts, "host": host_s}, cost.prepare_s)

    def draft(self, contexts: Sequence[int]) -> Cost:
        if not (config := self._settings.drafter) or not contexts or not self._settings.stage.is_last:
            return Cost(0.0, {})
        size = padded_size(self._settings, self._settings.cuda_graph_batch_sizes, len(contexts))
        context = drafter.context_attention(self.rank, config, size or len(contexts), contexts)
        prices = [
            self._price("drafter", drafter.draft, config, size or len(contexts)),
            self.prices.of([context], "drafter"),
        ]
        return self._cost(prices, LAUNCHES_AROUND_A_GRAPH if size else sum(price.launches for price in prices))

    def host_s(self, plan: SchedulerOutput) -> float:
        return 0.0 if self._on_cpu else self._host_s(plan)

    @property
    def message_s(self) -> float:
        return self.profile["host.exchange_s"]

    def transfer_s(self, transfer: KVTransfer) -> float:
        return self.prices.of(cache.transfer(self.rank, transfer)).seconds

    def load_s(self, load: KVLoad) -> float:
        return self.prices.of(cache.load(self.rank, load)).seconds

    def request_s(self, prompt_tokens: int) -> float:
        return self.profile["server.request_s"] + prompt_tokens * self.profile["server.token_s"]

    def step_counts(self, plans: Sequence[SchedulerOutput], replica: int = 0) -> list[Count]:
        """Returns all that a rank of one replica does in a step."""
        plan = plans[replica]
        batch = batch_of(self._settings, plan, replica)
        pieces = list(self._own_pieces(plan, batch))
        if batch.rows:
            pieces.append(self._experts(plan, batch, sum(each.tokens for each in plans), busiest=False))
        counts = [count for _, function, *sizes in pieces for count in function(self.rank, *sizes)]
        if batch.decodes:
            counts += self._mla_decode(plan, batch)
        return counts

    def draft_counts(self, contexts: Sequence[int]) -> list[Count]:
        """Returns all that a rank does in a run of the draft model."""
        config = self._settings.drafter
        assert config is not None
        size = padded_size(self._settings, self._settings.cuda_graph_batch_sizes, len(contexts)) or len(contexts)
        return [*drafter.draft(self.rank, config, size), drafter.context_attention(self.rank, config, size, contexts)]

    def _own_pieces(self, plan: SchedulerOutput, batch: Batch) -> Iterator[Piece]:
        if not self._settings.stage.is_last:
            for saves in (True, False):
                if kept := [each.num_tokens for each in plan.replays if (each.target_slot != each.slot) == saves]:
                    yield None, runner.replays, len(kept), sum(kept)
        if plan.cache.copies:
            yield "cache copies", cache.state_copies, len(plan.cache.copies)
        if plan.cache.gathers:
            yield "cache copies", cache.gathers, len(plan.cache.gathers)
        if batch.rows:
            yield None, blocks.forward, batch
            if self._settings.drafter:
                yield "drafter", drafter.context_kv, self._settings.drafter, batch.rows
        if plan.prefills or batch.in_pieces:
            yield None, attention.prefills, spans_of(plan), batch.decodes, batch.rows if batch.in_pieces else None

    def _launches_in_breaks(self, plan: SchedulerOutput) -> float:
        """Each MLA layer ends a piece, as does the event that says when the step is nearly done."""
        return self.rank.mla.layers + 1 + self._price(None, attention.in_breaks, spans_of(plan), plan.decodes).launches

    def _experts(self, plan: SchedulerOutput, batch: Batch, tokens: int, *, busiest: bool) -> Piece:
        replicas = self._settings.parallel_config.dp_size
        rows = (batch.rows,) * replicas if batch.in_graph or replicas == 1 else plan.num_tokens_across_dp
        return None, experts.routed_experts, rows, max(rows) if busiest else batch.rows, min(tokens + 1, sum(rows))

    def _own_prices(self, plan: SchedulerOutput, replica: int) -> tuple[Batch, list[Price]]:
        batch = batch_of(self._settings, plan, replica)
        prices = [self._price(*piece) for piece in self._own_pieces(plan, batch)]
        if batch.decodes:  # its context is new in every step, so there is nothing to remember
            prices.append(self.prices.of(self._mla_decode(plan, batch)))
        return batch, prices

    def _mla_decode(self, plan: SchedulerOutput, batch: Batch) -> Counts:
        return attention.mla_decode(self.rank, batch.decodes, decode_context(self._settings, plan, batch))

    def _price_piece(self, part: str | None, function: Callable[..., Counts], *sizes: Any) -> Price:
        return self.prices.of(function(self.rank, *sizes), part)

    def _cost(self, prices: Sequence[Price], launches: float) -> Cost:
        parts: dict[str, float] = {}
        for price in prices:
            for name, seconds in price.parts.items():
                parts[name] = parts.get(name, 0.0) + seconds
        if not parts:
            return Cost(0.0, parts)
        parts = overlapped(parts)
        return Cost(
            sum(parts.values()), parts, self.profile["host.prepare_s"], launches * self.profile["host.launch_s"]
        )

    def _host_s(self, plan: SchedulerOutput) -> float:
        profile, sequences = self.profile, len(plan.decode_slots) + len(plan.verifies) + len(plan.prefills)
        scheduling_s = sequences * profile["host.sequence_s"] + plan.tokens * profile["host.token_s"]
        return profile["host.step_s"] + scheduling_s + self._exchanges_s


def _contenders(plans: Sequence[SchedulerOutput]) -> list[int]:
    """Returns the replicas that may be the slowest. Of those that only decode, it is the one with most context."""
    contenders, longest, most = [], None, -1
    for replica, plan in enumerate(plans):
        if plan.prefills or plan.verifies or plan.cache.copies or plan.cache.gathers or plan.replays:
            contenders.append(replica)
        elif (context := sum(plan.decode_positions)) > most:
            longest, most = replica, context
    return contenders if longest is None else [*contenders, longest]
