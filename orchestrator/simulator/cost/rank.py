"""A rank's widths, layers and peers are read once from the inventory, the cache's specs and the settings."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kimi_launch.kernels.registry.attention_kernels import MLA_DECODE_KERNELS
from kimi_launch.kernels.registry.support import MULTICAST_MAJORS
from kimi_launch.workers.spec.collectives import ONE_SHOT_ALL_REDUCE
from kimi_launch.workers.spec.memory.kv_cache import stage_cache_groups
from kimi_launch.workers.spec.settings import EngineSettings
from kimi_launch.workers.spec.weights.drafter import drafter_weights
from kimi_launch.workers.spec.weights.inventory import stage_weights
from kimi_launch.workers.spec.weights.tensors import DTYPE_BYTES, Weight


class Held(NamedTuple):
    """This is the share of a weight that a rank holds."""

    shape: tuple[int, ...]
    bytes: int
    fp8: bool = False

    @classmethod
    def matrix(cls, outputs: int, inputs: int, value_bytes: int) -> "Held":
        return cls((outputs, inputs), outputs * inputs * value_bytes)

    def part(self, outputs: int) -> "Held":
        """Returns so many of a matrix's rows."""
        return Held((outputs, self.shape[1]), self.bytes * outputs // self.shape[0], self.fp8)

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class Block(NamedTuple):
    """A block has the weights of one layer's attention or feed-forward part, and the number of layers like it."""

    weights: Mapping[str, Held]
    layers: int


class Rank:
    """This holds all that the counts need to know of a rank. Every rank of a stage has the same."""

    def __init__(self, settings: EngineSettings, domain: int) -> None:
        """`domain` is the number of neighbouring ranks that reach each other without the network."""
        self.settings, self.model, self.layout = settings, settings.model, settings.parallel_config
        self.stage = settings.stage
        first_rank = settings.pp_rank * self.layout.tp_size
        # The stride, as a collective counts it, to the rank of the stage before.
        self.stage_stride = 1 if first_rank % domain else domain
        self.value_bytes = DTYPE_BYTES[settings.dtype]
        self.cached_value_bytes = 1 if settings.fp8_cache else self.value_bytes
        self.casts = int(settings.dtype != "float32")  # launches of a cast to or from FP32
        self.hidden_bytes = self.model.hidden_size * self.value_bytes  # of one token
        self.cache_groups = stage_cache_groups(settings)
        major = settings.kernels.capability[0] if settings.kernels.capability else None
        self.symmetric = (
            settings.symmetric_all_reduce and major in MULTICAST_MAJORS and self.layout.attn_tp_size <= domain
        )

        self.one_shot = self.symmetric and ONE_SHOT_ALL_REDUCE.is_tried(settings, domain)
        self.folds_runs = bool(settings.max_draft_len) and self._folds_runs()

        weights = self._held(stage_weights(self.stage))
        layers = self.stage.layers
        dense = max(self.model.first_k_dense_replace - layers.start, 0)
        self.lm_head = weights.get("lm_head", Held.matrix(0, 0, 0))
        self.kda, self.mla = (
            _block(weights, "attention", [i for i in layers if self.model.layer_types[i] == kind])
            for kind in ("kda", "mla")
        )
        self.mlp, self.moe = _block(weights, "ffn", layers[:dense]), _block(weights, "ffn", layers[dense:])
        self.stream_reads = self._stream_reads()

        self.drafter = self._held(drafter_weights(settings.drafter)) if settings.drafter else {}
        drafter_layers = range(settings.drafter.num_hidden_layers if settings.drafter else 0)
        self.drafter_attention = _block(self.drafter, "attention", drafter_layers)
        self.drafter_mlp = _block(self.drafter, "ffn", drafter_layers)

    def splits_projections(self, rows: int) -> bool:
        return self.settings.splits_projections(rows, symmetric=self.symmetric)

    def _folds_runs(self) -> bool:
        """Tells whether MLA decode reads the context once for a whole run of drafts."""
        backend, heads = self.settings.choose_mla_decode(), self.layout.decode_heads(self.model.mla.num_attention_heads)
        if library := MLA_DECODE_KERNELS.get(backend):
            return bool(library.folded_heads(heads, 1 + self.settings.max_draft_len))
        return backend == "triton"

    def _held(self, inventory: Iterable[Weight]) -> dict[str, Held]:
        dtype, fp8 = self.settings.dtype, self.settings.fp8_weights
        return {
            weight.name: Held(
                weight.held_shape(self.layout),
                weight.held_bytes(self.layout, dtype, fp8),
                weight.is_fp8_projection(fp8),
            )
            for weight in inventory
        }

    def _stream_reads(self) -> Counter[tuple[int, bool]]:
        """Counts the reads of the residual stream, by their block residuals and whether they add a block's output."""
        stage, size, reads = self.stage, self.model.attn_res_block_size, Counter[tuple[int, bool]]()
        residuals, adds = stage.num_block_residuals_received, False
        for layer in stage.layers:
            reads[residuals, adds] += 1
            residuals += bool(size and layer % size == 0)
            reads[residuals, True] += 1
            adds = layer not in stage.taps  # a tap has added the output already
        if stage.is_last:
            reads[residuals, adds] += 1
        return reads


def _block(weights: Mapping[str, Held], name: str, layers: Sequence[int]) -> Block:
    prefix = f"layers.{layers[0] if layers else None}.{name}."
    return Block(
        {key.removeprefix(prefix): held for key, held in weights.items() if key.startswith(prefix)}, len(layers)
    )
