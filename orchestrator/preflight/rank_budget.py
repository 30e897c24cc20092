"""This module predicts a rank's memory, line by line, from the engine's own inventory and cache specs."""

import os
from functools import cached_property, lru_cache

from kimi_launch.orchestrator.config.hardware import GIB, GPUS
from kimi_launch.orchestrator.config.topology import gpu_name, ranks_per_node
from kimi_launch.orchestrator.preflight.report import Item, Memory
from kimi_launch.orchestrator.recipe import Recipe
from kimi_launch.workers.spec.collectives import flashinfer_workspace_bytes
from kimi_launch.workers.spec.kernel_candidates import runs_numba
from kimi_launch.workers.spec.memory import activations, sizing
from kimi_launch.workers.spec.memory.kv_cache import unit_bytes
from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.stage import Stage
from kimi_launch.workers.spec.weights.drafter import stage_drafter_weights
from kimi_launch.workers.spec.weights.inventory import distinct_weights, rank_weights_by_part
from kimi_launch.workers.spec.weights.tensors import Dtype, Part, Weight

# A published vLLM log of K3 on 16 H200s, over NCCL, leaves 4.2 GiB for these two and its activations.
CUDA_CONTEXT_BYTES = 1 * GIB
COMMUNICATION_BYTES = 4 * GIB
CPU_RANK_RUNTIME_BYTES = 400 * 2**20
NUMBA_BYTES = 200 * 2**20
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


class RankBudget:
    """This budget predicts how a rank of one stage spends its memory, and how much cache it has room for.

    The pools' sizes are the same in all stages, so whatever depends on them takes them as an argument.
    """

    def __init__(self, recipe: Recipe, settings: EngineSettings) -> None:
        self._recipe = recipe
        self.settings = settings
        self.gpu = GPUS.get(gpu_name(recipe))
        self.needed_pages = settings.rank_pages_for(settings.max_seq_len)

    @cached_property
    def capacity_bytes(self) -> int:
        if self.gpu:
            return self.gpu.memory_bytes
        return max(host_capacity(self._recipe)[0] - NODE_SERVICES_BYTES, 0) // ranks_per_node(self._recipe)

    @property
    def weights_bytes(self) -> int:
        return total(self._weights)

    @property
    def resident_bytes(self) -> int:
        """Returns what a rank allocates, and keeps, before it sizes its pools."""
        return self.weights_bytes + total(self._buffers)

    @property
    def free_after_load(self) -> int:
        return self.capacity_bytes - total(self._runtime) - self.resident_bytes

    @property
    def least_pool_bytes(self) -> int:
        return sizing.pool_bytes(self.settings, PoolSizes(self.needed_pages))

    @cached_property
    def room(self) -> PoolSizes:
        """Returns the pools that this stage would have by itself."""
        if self.gpu:
            return self.sizes_given(self.free_after_load)
        sizes = sizing.cpu_pool_sizes(self.settings)
        fits = sizing.pool_bytes(self.settings, sizes) <= self.free_after_load - self._offload_staging_bytes
        return sizes if fits else PoolSizes(0)

    def sizes_given(self, free_after_load: int) -> PoolSizes:
        return sizing.gpu_pool_sizes(self.settings, free_after_load, total(self._step(shortfall=0)))

    def shortfall(self, sizes: PoolSizes) -> int:
        """Returns the bytes that it would lack with the smallest cache, were the pools allowed all that is free."""
        memory = self.memory(sizes)
        least = memory.steady_bytes - memory.cache_bytes + self.least_pool_bytes
        return max(least, memory.load_peak_bytes) - self.capacity_bytes

    def step_shortfall(self, sizes: PoolSizes) -> int:
        """Returns the bytes that a CPU rank would lack for a full step.

        CPU ranks draw on one memory and seldom all take a full step at once, so for them this is only a warning.
        """
        if self.gpu:
            return 0
        held = self._cache_bytes(sizes) + self._offload_staging_bytes + self.settings.host_cache_size
        return self._full_step_bytes - min(max(self.free_after_load - held, 0), self._full_step_bytes)

    def memory(self, sizes: PoolSizes) -> Memory:
        settings = self.settings
        cache_bytes = self._cache_bytes(sizes)
        loading = self.loading_tensor_bytes + (0 if self.gpu else self.load_staging_bytes)
        states = sizing.state_pool_bytes(settings)
        snapshots = sizes.snapshots * unit_bytes(settings, "mamba")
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
        step = self._step(self.step_shortfall(sizes))
        items = tuple(item for item in self._weights + self._runtime + self._buffers + step + pools if item.bytes)
        return Memory(
            capacity_bytes=self.capacity_bytes,
            weights_bytes=self.weights_bytes,
            cache_bytes=cache_bytes,
            load_peak_bytes=self.weights_bytes + total(self._runtime) + loading,
            steady_bytes=total(items),
            items=items,
        )

    @cached_property
    def loading_tensor_bytes(self) -> int:
        """Returns the size of the largest tensor that is in transit during the load."""
        settings, generated = self.settings, self._recipe.load_format == "dummy"
        return _transit_bytes(settings.stage, settings.parallel_config, settings.fp8_weights, generated)

    @property
    def load_staging_bytes(self) -> int:
        """Returns a rank's part of its node's ring. The target and the drafter load in turn, so the larger counts."""
        if self._recipe.load_format == "dummy":
            return 0
        drafter = total([item for item in self._weights if item.name == "drafter"])
        return sizing.load_staging_bytes(max(self.weights_bytes - drafter, drafter))

    def _cache_bytes(self, sizes: PoolSizes) -> int:
        """Returns the size of both pools or, where there is too little room, the least that would do."""
        return sizing.pool_bytes(self.settings, sizes._replace(pages=max(sizes.pages, self.needed_pages)))

    @cached_property
    def _weights(self) -> list[Item]:
        settings, stage, parallel_config = self.settings, self.settings.stage, self.settings.parallel_config
        parts = rank_weights_by_part(settings.model, parallel_config, settings.dtype, settings.fp8_weights, stage)
        items = [Item(name, parts.get(part, 0), True, _INVENTORY) for part, name in _PART_NAMES.items()]
        return [*items, Item("drafter", _drafter_bytes(stage, parallel_config, settings.dtype), True, _INVENTORY)]

    @cached_property
    def _runtime(self) -> list[Item]:
        if not self.gpu:
            numba = NUMBA_BYTES + activations.tape_bytes(self.settings) if runs_numba(self.settings) else 0
            return [
                Item("Python, torch and Ray", CPU_RANK_RUNTIME_BYTES, False, "a CPU rank's resident size"),
                Item("Numba and its tapes", numba, False, "what a first start's compiling leaves, and their pool"),
            ]
        source = "an estimate, above what a published vLLM log of K3 leaves for it"
        communication = COMMUNICATION_BYTES if self.settings.parallel_config.world_size > 1 else 0
        workspaces = flashinfer_workspace_bytes(self.settings, self.gpu.nvlink_domain)
        return [
            Item("CUDA context", CUDA_CONTEXT_BYTES, False, source),
            Item("NCCL buffers", communication, False, source),
            Item("symmetric memory", sizing.symmetric_bytes(self.settings), False, "the all-reduce's buffer"),
            Item("FlashInfer's collectives", workspaces, False, "their workspaces, if they are chosen"),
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
    def _graph_bytes(self) -> int:
        return activations.graph_bytes(self.settings)

    @cached_property
    def _offload_staging_bytes(self) -> int:
        return sizing.staging_bytes(self.settings)

    def _step(self, shortfall: int) -> list[Item]:
        step = self._full_step_bytes - shortfall
        text = min(step, self._text_step_bytes)
        return [
            Item("activations", text, False, "the layers' shapes at max_num_tokens; above the peak traced on meta"),
            Item("image encoding", step - text, False, "what the tower adds to that peak, for the largest image"),
            Item("CUDA graphs", self._graph_bytes, False, "an estimate for each, and their pool"),
            Item("offload staging", self._offload_staging_bytes, False, "the pieces that are copied at a time"),
            Item("KV transfers", sizing.kv_connector_bytes(self.settings), False, "the pieces of a handover"),
        ]


def host_capacity(recipe: Recipe) -> tuple[int, str]:
    """Returns a node's memory, and the source of that figure."""
    if (given := recipe.cluster.host_memory) is not None:
        return int(given), "cluster.host_memory"
    if gpu := GPUS.get(gpu_name(recipe)):
        return gpu.host_memory_gb * 10**9, f"assumed for a {gpu.name} node"
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), "this machine's"


def total(items: list[Item] | tuple[Item, ...]) -> int:
    return sum(item.bytes for item in items)


@lru_cache(maxsize=128)
def _drafter_weights(stage: Stage) -> tuple[Weight, ...]:
    return tuple(stage_drafter_weights(stage))


@lru_cache(maxsize=256)
def _drafter_bytes(stage: Stage, parallel_config: ParallelConfig, dtype: Dtype) -> int:
    return sum(weight.held_bytes(parallel_config, dtype) for weight in _drafter_weights(stage))


@lru_cache(maxsize=256)
def _transit_bytes(stage: Stage, parallel_config: ParallelConfig, fp8_weights: bool, generated: bool) -> int:
    weights = (*(weight for weight, _ in distinct_weights(stage.model, stage)), *_drafter_weights(stage))
    return max(weight.transit_bytes(parallel_config, fp8_weights, generated=generated) for weight in weights)
