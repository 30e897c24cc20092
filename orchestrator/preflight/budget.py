"""This module predicts a rank's and a node's memory, line by line, from the engine's own inventory and cache specs."""

import math
import os
from functools import cached_property, lru_cache

from kimi_launch.orchestrator.config.hardware import GIB, GPUS
from kimi_launch.orchestrator.config.resolve import gpu_name, ranks_per_node
from kimi_launch.orchestrator.preflight.report import Capacity, HostMemory, Item, Memory
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.memory import activations, sizing
from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.drafter import drafter_weights
from kimi_launch.workers.spec.weights.inventory import distinct_weights, rank_weights_by_part
from kimi_launch.workers.spec.weights.tensors import Dtype, Part, Weight

# A published vLLM log of K3 on 16 H200s, over NCCL, leaves 4.2 GiB for these two and its activations.
CUDA_CONTEXT_BYTES = 1 * GIB
COMMUNICATION_BYTES = 4 * GIB
GPU_RANK_HOST_BYTES = 8 * GIB
CPU_RANK_RUNTIME_BYTES = 400 * 2**20
AUTOMATON_BYTES = 340  # for a token: the most that was measured on a million
NODE_SERVICES_BYTES = 1 * GIB

_PART_NAMES: dict[Part, str] = {
    "routed experts": "routed experts",
    "kda": "KDA weights",
    "mla": "MLA weights",
    "moe": "routers, shared experts",
    "other": "other weights",
    "vision": "vision tower",
}
_INVENTORY, _CACHE_SPECS, _SHAPES = "the tensor inventory", "the cache specs", "the engine's buffer shapes"


class Budget:
    """A budget predicts how one rank spends its memory under a recipe, and how much cache that leaves it."""

    def __init__(self, recipe: Recipe, settings: EngineSettings) -> None:
        self._recipe = recipe
        self.settings = settings
        self.gpu = GPUS.get(gpu_name(recipe))
        self.ranks_per_node = ranks_per_node(recipe)
        self.needed_pages = settings.rank_pages_for(settings.max_seq_len)

    @property
    def capacity_bytes(self) -> int:
        if self.gpu:
            return self.gpu.memory_bytes
        return max(self._host_capacity[0] - NODE_SERVICES_BYTES, 0) // self.ranks_per_node

    @property
    def weights_bytes(self) -> int:
        return _total(self._weights)

    @property
    def resident_bytes(self) -> int:
        """Returns what a rank allocates, and keeps, before it sizes its pools."""
        return self.weights_bytes + _total(self._buffers)

    @property
    def least_bytes(self) -> int:
        """Returns the memory of the smallest GPU that would do, were the pools allowed all that is free."""
        fixed = self.resident_bytes + _total(self._runtime) + _total(self._step)
        return fixed + self.least_pool_bytes

    @property
    def free_after_load(self) -> int:
        return self.capacity_bytes - _total(self._runtime) - self.resident_bytes

    @property
    def least_pool_bytes(self) -> int:
        return sizing.pool_bytes(self.settings, PoolSizes(self.needed_pages))

    @cached_property
    def sizes(self) -> PoolSizes:
        if self.gpu:
            return self.sizes_given(self.free_after_load)
        sizes = sizing.cpu_pool_sizes(self.settings)
        fits = sizing.pool_bytes(self.settings, sizes) <= self.free_after_load - sizing.staging_bytes(self.settings)
        return sizes if fits else PoolSizes(0)

    @property
    def pages(self) -> int:
        return self.sizes.pages

    @property
    def _cache_bytes(self) -> int:
        """Returns the size of both pools or, where there is too little room, the least that would do."""
        return sizing.pool_bytes(self.settings, self.sizes._replace(pages=max(self.pages, self.needed_pages)))

    def sizes_given(self, free_after_load: int) -> PoolSizes:
        return sizing.gpu_pool_sizes(self.settings, free_after_load, _total(self._step))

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
    def memory(self) -> Memory:
        settings = self.settings
        cache_bytes = self._cache_bytes
        loading = self._loading_tensor_bytes + (0 if self.gpu else self._load_staging_bytes)
        states = sizing.state_pool_bytes(settings)
        snapshots = self.sizes.snapshots * unit_bytes(settings, "mamba")
        pools = [
            Item("KDA state slots", states, True, _CACHE_SPECS),
            Item("KDA checkpoint slots", snapshots, True, _CACHE_SPECS),  # the label is public
            Item(
                "KV pages",
                cache_bytes - states - snapshots,
                True,
                f"{_CACHE_SPECS}; on a GPU their number is what is left",
            ),
        ]
        items = tuple(item for item in self._weights + self._runtime + self._buffers + self._step + pools if item.bytes)
        return Memory(
            capacity_bytes=self.capacity_bytes,
            weights_bytes=self.weights_bytes,
            cache_bytes=cache_bytes,
            load_peak_bytes=self.weights_bytes + _total(self._runtime) + loading,
            steady_bytes=_total(items),
            items=items,
        )

    @cached_property
    def host_memory(self) -> HostMemory:
        ranks = self.ranks_per_node
        if self.gpu:
            each = GPU_RANK_HOST_BYTES + self._loading_tensor_bytes
            processes = Item("ranks", ranks * each, False, "an estimate for torch, CUDA and NCCL, plus one tensor")
        else:
            each = max(self.memory.steady_bytes, self.memory.load_peak_bytes)
            processes = Item("ranks", ranks * each, False, "a CPU rank's whole budget")
        items: tuple[Item, ...] = (
            Item("host cache", ranks * self.settings.host_cache_size, True, "host_cache_size, for each rank"),
            processes,
            Item("Ray and the controller", NODE_SERVICES_BYTES, False, "an estimate"),
        )
        if self.gpu and self._load_staging_bytes:  # a CPU rank's budget has its own
            items += (Item("load staging", ranks * self._load_staging_bytes, True, "the loader's pinned ring"),)
        if self.settings.max_draft_len and not self.settings.drafter:
            tokens = min(self.capacity.kv_tokens, self.settings.max_batch_size * self.settings.max_seq_len)
            leaders = math.ceil(ranks / self.settings.parallel_config.attn_tp_size)
            items += (Item("suffix automata", leaders * tokens * AUTOMATON_BYTES, False, "for each running token"),)
        capacity, source = self._host_capacity
        return HostMemory(capacity_bytes=capacity, capacity_source=source, needed_bytes=_total(items), items=items)

    @property
    def _host_capacity(self) -> tuple[int, str]:
        if (given := self._recipe.cluster.host_memory) is not None:
            return int(given), "cluster.host_memory"
        if self.gpu:
            return self.gpu.host_memory_gb * 10**9, f"assumed for a {self.gpu.name} node"
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), "this machine's"

    @cached_property
    def _weights(self) -> list[Item]:
        settings = self.settings
        parts = rank_weights_by_part(settings.model, settings.parallel_config, settings.dtype, settings.fp8_weights)
        items = [Item(name, parts.get(part, 0), True, _INVENTORY) for part, name in _PART_NAMES.items()]
        if settings.drafter:
            items.append(
                Item(
                    "drafter",
                    _drafter_bytes(settings.drafter, settings.parallel_config, settings.dtype),
                    True,
                    _INVENTORY,
                )
            )
        return items

    @property
    def _loading_tensor_bytes(self) -> int:
        """Returns the size of the largest tensor that is in transit during the load."""
        parallel_config, generated = self.settings.parallel_config, self._recipe.load_format == "dummy"
        weights = [weight for weight, _ in distinct_weights(self.settings.model)]
        if self.settings.drafter:
            weights += _drafter_weights(self.settings.drafter)
        return max(
            weight.transit_bytes(parallel_config, self.settings.fp8_weights, generated=generated) for weight in weights
        )

    @property
    def _load_staging_bytes(self) -> int:
        """Returns a rank's part of its node's ring. The target and the drafter load in turn, so the larger counts."""
        if self._recipe.load_format == "dummy":
            return 0
        drafter = _total([item for item in self._weights if item.name == "drafter"])
        return sizing.load_staging_bytes(max(self.weights_bytes - drafter, drafter))

    @cached_property
    def _runtime(self) -> list[Item]:
        if not self.gpu:
            return [Item("Python, torch and Ray", CPU_RANK_RUNTIME_BYTES, False, "a CPU rank's resident size")]
        source = "an estimate, above what a published vLLM log of K3 leaves for it"
        communication = COMMUNICATION_BYTES if self.settings.parallel_config.world_size > 1 else 0
        return [
            Item("CUDA context", CUDA_CONTEXT_BYTES, False, source),
            Item("NCCL buffers", communication, False, source),
            Item("symmetric memory", sizing.symmetric_bytes(self.settings), False, "the all-reduce's buffer"),
        ]

    @cached_property
    def _buffers(self) -> list[Item]:
        settings = self.settings
        tables = sizing.page_table_bytes(settings) + sizing.slot_state_bytes(settings)
        tables += sizing.penalty_table_bytes(settings) + sizing.logit_bias_bytes(settings)
        return [
            Item("snapshot bank, tables", sizing.block_residual_bytes(settings) + tables, True, _SHAPES),
            Item("image features", sizing.image_feature_bytes(settings), True, _SHAPES),
            Item("draft rollback", sizing.rollback_bytes(settings), True, _SHAPES),
        ]

    @cached_property
    def _text_step_bytes(self) -> int:
        return activations.step_bytes(self.settings, self.settings.max_num_tokens)

    @cached_property
    def _full_step_bytes(self) -> int:
        return self._text_step_bytes + activations.image_step_bytes(self.settings)

    @cached_property
    def step_shortfall(self) -> int:
        """Returns the bytes that a CPU rank would lack for a full step.

        CPU ranks draw on one memory and seldom all take a full step at once, so for them this is only a warning.
        """
        if self.gpu:
            return 0
        pools = self._cache_bytes
        room = self.free_after_load - pools - sizing.staging_bytes(self.settings) - self.settings.host_cache_size
        return self._full_step_bytes - min(max(room, 0), self._full_step_bytes)

    @cached_property
    def _step(self) -> list[Item]:
        settings = self.settings
        step = self._full_step_bytes - self.step_shortfall
        text = min(step, self._text_step_bytes)
        return [
            Item("activations", text, False, "the layers' shapes at max_num_tokens; above the peak traced on meta"),
            Item("image encoding", step - text, False, "what the tower adds to that peak, for the largest image"),
            Item("CUDA graphs", activations.graph_bytes(settings), False, "an estimate for each, and their pool"),
            Item("offload staging", sizing.staging_bytes(settings), False, "the pieces that are copied at a time"),
        ]


@lru_cache(maxsize=4)
def _drafter_weights(drafter: DrafterConfig) -> tuple[Weight, ...]:
    return tuple(drafter_weights(drafter))


@lru_cache(maxsize=32)
def _drafter_bytes(drafter: DrafterConfig, parallel_config: ParallelConfig, dtype: Dtype) -> int:
    return sum(weight.held_bytes(parallel_config, dtype) for weight in _drafter_weights(drafter))


def _total(items: list[Item] | tuple[Item, ...]) -> int:
    return sum(item.bytes for item in items)
