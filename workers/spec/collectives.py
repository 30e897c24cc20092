"""This module says where FlashInfer's collectives are tried, and what memory they take. It needs no torch."""

import math
from abc import abstractmethod
from dataclasses import dataclass

from kimi_launch.kernels.registry.candidate import BLACKWELL, HOPPER, JIT_CACHE, FlashInferKernel
from kimi_launch.workers.spec.memory.sizing import SYMMETRIC_BUFFER_BYTES
from kimi_launch.workers.spec.settings import EngineSettings

ALL_REDUCE_RANKS = (2, 4, 8, 16, 32, 64)  # FlashInfer's kernels are compiled for these counts.
# Two-shot holds a message twice, with its rows rounded up to the ranks. One-shot holds it once for each rank.
LAMPORT_BUFFER_BYTES = 2 * (SYMMETRIC_BUFFER_BYTES + 2**20)
DISPATCH_TOP_K = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)  # Its dispatch is compiled for these.
MAX_DISPATCH_RANKS = 64
MAX_DISPATCH_TOKENS = 256  # on a rank. Beyond that FlashInfer takes its slower protocol, and the workspace is large.
_GRANULE_BYTES = 2 * 2**20  # The driver maps whole granules.


@dataclass(frozen=True, kw_only=True)
class FlashInferCollective(FlashInferKernel[EngineSettings]):
    """This entry says which deployments try one of FlashInfer's collectives.

    `nvlink_domain` is the most GPUs that may reach each other over NVLink. A rank finds that out by trying.
    """

    key: str  # in the recipe's `kernels` section, and in `/status`
    replacement: str  # the key's value that avoids it

    @property
    def way_out(self) -> str:
        return f"kernels.{self.key}={self.replacement}"

    def is_named(self, settings: EngineSettings) -> bool:
        """Tells whether the recipe names it, so that nothing may stand in for it."""
        return bool(self._wanted(settings))

    def is_tried(self, settings: EngineSettings, nvlink_domain: float = math.inf) -> bool:
        wanted = self._wanted(settings)
        if wanted is None:
            wanted = settings.kernels.backend == "auto"
        return wanted and not self.obstacle(settings, nvlink_domain)

    def obstacle(self, settings: EngineSettings, nvlink_domain: float = math.inf) -> str | None:
        """Returns why the deployment's shapes or GPUs rule it out, or None."""
        if settings.kernels.capability not in self.capabilities:
            return "it runs only on sm_90, sm_100 and sm_103 GPUs"
        if (ranks := self._ranks(settings)) > nvlink_domain:
            return f"its {ranks} ranks must be in one NVLink domain, which has {nvlink_domain} of these GPUs"
        return self.misfit(settings)

    @abstractmethod
    def workspace_bytes(self, settings: EngineSettings) -> int:
        """Returns the memory that it holds on each rank."""

    @abstractmethod
    def _wanted(self, settings: EngineSettings) -> bool | None:
        """Returns whether the recipe asks for it, or None if the recipe leaves that open."""

    @abstractmethod
    def _ranks(self, settings: EngineSettings) -> int:
        """Returns how many ranks take part."""


class OneShotAllReduce(FlashInferCollective):
    """This all-reduce may take any message that fits torch's symmetric memory."""

    def misfit(self, shape: EngineSettings) -> str | None:
        if (ranks := self._ranks(shape)) not in ALL_REDUCE_RANKS:
            counts = ", ".join(map(str, ALL_REDUCE_RANKS[:-1])) + f" or {ALL_REDUCE_RANKS[-1]}"
            return f"it sums over {counts} ranks, and a replica has {ranks} in a stage"
        if shape.model.hidden_size % 8:
            return f"it takes a hidden size that is a multiple of 8, not {shape.model.hidden_size}"
        return None

    def workspace_bytes(self, settings: EngineSettings) -> int:
        """Returns three buffers, and a granule for their signals."""
        return 3 * LAMPORT_BUFFER_BYTES + _GRANULE_BYTES

    def _wanted(self, settings: EngineSettings) -> bool | None:
        return settings.symmetric_all_reduce and settings.flashinfer_all_reduce

    def _ranks(self, settings: EngineSettings) -> int:
        return settings.parallel_config.attn_tp_size


class RoutedDispatch(FlashInferCollective):
    """This dispatch may take any step in which no rank has more than `max_tokens`."""

    def misfit(self, shape: EngineSettings) -> str | None:
        layout, top_k, width = (
            shape.parallel_config,
            shape.model.moe.num_experts_per_token,
            shape.model.expert_hidden_size,
        )
        if layout.dp_size == 1:
            return "without attention DP, a small step sends no token to another rank"
        if layout.moe_tp_size > 1:
            return f"it sends a token to one rank for each expert, and {layout.moe_tp_size} share an expert's width"
        if layout.tp_size > MAX_DISPATCH_RANKS:
            return f"it takes up to {MAX_DISPATCH_RANKS} ranks, not {layout.tp_size}"
        if shape.dtype != "bfloat16" or width % 8:
            return f"it takes rows of a multiple of 8 bfloat16 values, not of {width} {shape.dtype}"
        if top_k not in DISPATCH_TOP_K:
            return f"it is not compiled for {top_k} experts a token"
        if not self.max_tokens(shape):
            return (
                f"it brings the experts at least {layout.tp_size} rows at once, and they take {shape.max_expert_tokens}"
            )
        return None

    def max_tokens(self, settings: EngineSettings) -> int:
        """Returns a rank's tokens in the largest decode step, or as many as FlashInfer and the experts can take."""
        layout = settings.parallel_config
        decode = layout.own_rows(settings.max_batch_size * (1 + settings.max_draft_len))
        return min(decode, MAX_DISPATCH_TOKENS, settings.max_expert_tokens // layout.tp_size)

    def workspace_bytes(self, settings: EngineSettings) -> int:
        """Each rank has rows for every rank's tokens and their results. Blackwell has more, for a quicker protocol."""
        row_bytes = 2 * settings.model.expert_hidden_size
        choice_bytes = 16 * math.ceil(settings.model.moe.num_experts_per_token / 4)  # a token's ids, or its weights
        token_bytes = 2 * row_bytes + 2 * choice_bytes
        if settings.kernels.capability in BLACKWELL:
            token_bytes += 3 * row_bytes + 5 * choice_bytes
        rows_bytes = self._ranks(settings) * self.max_tokens(settings) * token_bytes
        return _GRANULE_BYTES * (math.ceil(rows_bytes / _GRANULE_BYTES) + 1)  # and one for its counters

    def _wanted(self, settings: EngineSettings) -> bool | None:
        return settings.flashinfer_dispatch

    def _ranks(self, settings: EngineSettings) -> int:
        return settings.parallel_config.tp_size


ONE_SHOT_ALL_REDUCE = OneShotAllReduce(
    name="flashinfer",
    key="all_reduce",
    replacement="symmetric-memory",
    capabilities=HOPPER | BLACKWELL,
    modules=("comm.trtllm_mnnvl_ar",),
    packages=(JIT_CACHE,),
)
ROUTED_DISPATCH = RoutedDispatch(
    name="flashinfer",
    key="moe_dispatch",
    replacement="nccl",
    capabilities=HOPPER | BLACKWELL,
    modules=("moe_ep",),
    packages=(JIT_CACHE,),
)
FLASHINFER_COLLECTIVES = (ONE_SHOT_ALL_REDUCE, ROUTED_DISPATCH)


def flashinfer_workspace_bytes(settings: EngineSettings, nvlink_domain: int) -> int:
    """Returns what a rank holds outside torch if every collective that it tries is chosen."""
    tried = (each for each in FLASHINFER_COLLECTIVES if each.is_tried(settings, nvlink_domain))
    return sum(each.workspace_bytes(settings) for each in tried)


def size_classes(most: int) -> list[int]:
    """Returns the most rows of each class that is timed: the powers of two, and then `most`."""
    return [min(2**power, most) for power in range((most - 1).bit_length() + 1)]
