"""This module puts the stages' budgets together: the cache that all have room for, and a node's memory."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from kimi_launch.orchestrator.config.hardware import GIB, GPUS
from kimi_launch.orchestrator.config.topology import gpu_name, ranks_per_node
from kimi_launch.orchestrator.preflight.rank_budget import NODE_SERVICES_BYTES, RankBudget, host_capacity, total
from kimi_launch.orchestrator.preflight.report import Capacity, HostMemory, Item, Memory
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings

GPU_RANK_HOST_BYTES = 8 * GIB
HOLDER_BYTES = 100 * 2**20
AUTOMATON_BYTES = 340  # for a token: the most that was measured on a million
_SERVICES = Item("Ray and the controller", NODE_SERVICES_BYTES, False, "an estimate")


def fullest_node(budgets: Sequence["Budget"], *, share_a_node: bool) -> HostMemory:
    """Returns the memory of the fullest node, given each side's budget."""
    nodes = [budget.host_memory for budget in budgets]
    if len(nodes) == 1 or not share_a_node:
        return max(nodes, key=lambda node: node.needed_bytes)
    joined: dict[str, Item] = {}
    for item in (item for node in nodes for item in node.items):
        earlier = joined[item.name].bytes if item.name in joined and item != _SERVICES else 0
        joined[item.name] = replace(item, bytes=earlier + item.bytes)
    return replace(nodes[0], needed_bytes=total([*joined.values()]), items=tuple(joined.values()))


class Budget:
    """A budget predicts the memory of every stage's ranks and of the fullest node, and how much cache that leaves."""

    def __init__(self, recipe: Recipe, settings: EngineSettings) -> None:
        self._recipe = recipe
        self.settings = settings
        self.gpu = GPUS.get(gpu_name(recipe))
        self.ranks_per_node = ranks_per_node(recipe)
        self.needed_pages = settings.rank_pages_for(settings.max_seq_len)
        self.stages = [RankBudget(recipe, each) for each in settings.for_each_stage()]

    def for_rank(self, rank: int) -> RankBudget:
        return self.stages[self.settings.parallel_config.coordinates(rank).pp_rank]

    @cached_property
    def sizes(self) -> PoolSizes:
        return PoolSizes.common(stage.room for stage in self.stages)

    @property
    def pages(self) -> int:
        return self.sizes.pages

    @property
    def capacity(self) -> Capacity:
        settings = self.settings
        pages = self.pages * settings.parallel_config.dcp_size
        return Capacity(
            kv_tokens=pages * settings.tokens_per_block,
            sequences_at_max_len=pages // settings.pages_for(settings.max_seq_len),
            max_seq_len=settings.max_seq_len,
            checkpoint_slots=self.sizes.snapshots,
        )

    @cached_property
    def stage_memories(self) -> list[Memory]:
        return [stage.memory(self.sizes) for stage in self.stages]

    @cached_property
    def fullest_stage(self) -> int:
        return max(range(len(self.stages)), key=lambda stage: self.stage_memories[stage].steady_bytes)

    @property
    def memory(self) -> Memory:
        """Returns the memory of the fullest rank."""
        return self.stage_memories[self.fullest_stage]

    @property
    def weights_bytes(self) -> int:
        """Returns the weights of the fullest rank."""
        return self.memory.weights_bytes

    @property
    def all_weights_bytes(self) -> int:
        """Returns the weights of all of an instance's ranks together."""
        return self.settings.parallel_config.tp_size * sum(stage.weights_bytes for stage in self.stages)

    @property
    def step_shortfall(self) -> int:
        """Returns the most that a node of CPU ranks would lack, were all to take a full step."""
        by_stage = [stage.step_shortfall(self.sizes) for stage in self.stages]
        return max(sum(by_stage[stage] for stage in node) for node in self._nodes)

    @cached_property
    def host_memory(self) -> HostMemory:
        items = max(map(self._node_items, self._nodes), key=total)
        capacity, source = host_capacity(self._recipe)
        return HostMemory(capacity_bytes=capacity, capacity_source=source, needed_bytes=total(items), items=items)

    @cached_property
    def _nodes(self) -> list[tuple[int, ...]]:
        """Returns each kind of node, as the stage of each of its ranks."""
        layout = self.settings.parallel_config
        stages = [rank // layout.tp_size for rank in range(layout.world_size)]
        stages *= max(self.ranks_per_node // layout.world_size, 1)  # Small instances share a node.
        firsts = range(0, len(stages), self.ranks_per_node)
        return sorted({tuple(stages[first : first + self.ranks_per_node]) for first in firsts})

    def _node_items(self, stages: tuple[int, ...]) -> tuple[Item, ...]:
        settings, ranks = self.settings, [self.stages[stage] for stage in stages]
        if self.gpu:
            size = sum(GPU_RANK_HOST_BYTES + rank.loading_tensor_bytes for rank in ranks)
            processes = Item("ranks", size, False, "an estimate for torch, CUDA and NCCL, plus one tensor")
        else:
            memories = (self.stage_memories[stage] for stage in stages)
            size = sum(max(memory.steady_bytes, memory.load_peak_bytes) for memory in memories)
            processes = Item("ranks", size, False, "a CPU rank's whole budget")
        items: tuple[Item, ...] = (
            Item("host cache", len(ranks) * settings.host_cache_size, True, "host_cache_size, for each rank"),
            processes,
            _SERVICES,
        )
        if self._recipe.supervision.keep_weights:
            items += (Item("holders", len(ranks) * HOLDER_BYTES, False, "a small process for each rank"),)
        if self.gpu and (ring := sum(rank.load_staging_bytes for rank in ranks)):  # a CPU rank's budget has its own
            items += (Item("load staging", ring, True, "the loader's pinned ring"),)
        leaders = -(-stages.count(0) // settings.parallel_config.attn_tp_size)
        if leaders and settings.max_draft_len and not settings.drafter:
            tokens = min(self.capacity.kv_tokens, settings.max_batch_size * settings.max_seq_len)
            items += (Item("suffix automata", leaders * tokens * AUTOMATON_BYTES, False, "for each running token"),)
        return items
