"""Everything that a rank needs to know, resolved from the recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.parallel_config import Layout


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    model: ModelConfig
    checkpoint: Path | None  # None: seeded random weights
    layout: Layout
    dtype: Literal["bfloat16", "float32"]
    kernels: KernelPolicy = field(default_factory=KernelPolicy)
    self_check: bool = True
    tuning: Path | None = None  # launch configurations from the GPU benchmark
    symmetric_all_reduce: bool = True  # for small messages, where the GPUs allow it
    fp8_weights: bool = False
    max_batch_size: int  # for each replica
    max_num_tokens: int  # in one step of a replica
    max_seq_len: int
    chunked_prefill: bool = True
    max_expert_tokens: int = 16384  # that a rank's experts take at once
    page_size: int = 64
    max_cache_tokens: int | None = None  # None: as many as the memory holds
    free_memory_fraction: float = 0.9
    fp8_cache: bool = False
    block_reuse: bool = True
    checkpoint_interval: int = 32768  # tokens between the sparse KDA checkpoints; 0: none
    cache_events: Literal["none", "hashes", "full"] = "none"  # what reports say of the cache's contents
    host_cache_bytes: int = 0  # on each rank
    graph_batch_sizes: tuple[int, ...] = ()  # ascending; a CPU pads to them too, and captures nothing
    graph_padding: bool = True  # else a batch of any other size runs eagerly
    overlap: bool = True
    draft_tokens: int = 0
    drafter: DrafterConfig | None = None  # None, with `draft_tokens`: the suffix automaton
    drafter_checkpoint: Path | None = None  # None: seeded random weights
    match_tokens: int | None = None  # the suffix that the automaton looks for; None: the longest
    draft_backoff: bool = True

    @property
    def max_prompt_tokens(self) -> int:
        return self.max_seq_len if self.chunked_prefill else min(self.max_seq_len, self.max_num_tokens)

    @property
    def verify_graph_rows(self) -> tuple[int, ...]:
        """A verifying step is padded by its rows, however they fall into runs."""
        rows = {min(size * (1 + self.draft_tokens), self.max_num_tokens) for size in self.graph_batch_sizes}
        return tuple(sorted(rows)) if self.draft_tokens else ()

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def rank_pages_for(self, tokens: int) -> int:
        """The most of a sequence's pages that one rank holds."""
        return -(-self.pages_for(tokens) // self.layout.context_ranks)

    def choose_mla_decode(self) -> str:
        """Raises `NoKernelError` for a pairing that no permitted kernel takes."""
        return self.kernels.choose_mla_decode(self.layout.decode_heads(self.model.mla.heads), fp8=self.fp8_cache)
