"""The engine's settings are all that a rank needs to know, resolved from the recipe."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kimi_launch.kernels.registry.support import KernelPolicy
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.parallel_config import ParallelConfig


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """These settings are one deployment's, and the same on all its ranks. vLLM's counterpart is `VllmConfig`.

    A field has its recipe key's name, with the section's in front where the key alone would be unclear. A field that is
    derived from a key names that key in its comment.
    """

    model: ModelConfig
    checkpoint: Path | None  # the folder of the weights; None for seeded random ones
    parallel_config: ParallelConfig
    dtype: Literal["bfloat16", "float32"]
    kernels: KernelPolicy = field(default_factory=KernelPolicy)
    self_check: bool = True
    tuning: Path | None = None  # launch configurations from the GPU benchmark
    symmetric_all_reduce: bool = True  # `kernels.all_reduce` is auto: small messages use it where GPUs can
    fp8_weights: bool = False
    max_batch_size: int  # running requests, for each data-parallel rank
    max_num_tokens: int  # in one step, for each data-parallel rank
    max_seq_len: int
    enable_chunked_prefill: bool = True
    max_mixed_prefill_tokens: int = 2048  # of a step in which streams are running
    max_prefill_wait_steps: int = 32  # for which a DEP rank's prefill may wait for the other ranks'
    moe_max_num_tokens: int = 16384  # the tokens that a rank's experts take at once
    tokens_per_block: int = 64
    kv_cache_max_tokens: int | None = None  # None: as many as the memory holds
    free_gpu_memory_fraction: float = 0.9
    fp8_cache: bool = False  # `kv_cache_config.dtype` is fp8
    enable_block_reuse: bool = True
    periodic_snapshot_interval: int = 32768  # tokens between a long prompt's KDA state snapshots; 0: none
    num_snapshots: int | None = None  # `mamba_state_config.num_snapshots`; None: a share of the memory
    cache_events: Literal["none", "hashes", "full"] = "none"  # full with `kv_events`; DEP routes by hashes
    host_cache_size: int = 0  # bytes, on each rank
    cuda_graph_batch_sizes: tuple[int, ...] = ()  # ascending; a CPU pads to them too, and captures nothing
    cuda_graph_enable_padding: bool = True  # else a batch of any other size runs eagerly
    disable_overlap_scheduler: bool = False
    max_draft_len: int = 0  # 0: no speculative decoding
    drafter: DrafterConfig | None = None  # that of `speculative_model`; None for the suffix automaton
    drafter_checkpoint: Path | None = None  # the folder of its weights; None for seeded random ones
    max_matching_ngram_size: int | None = None  # the suffix that the automaton looks for; None: the longest
    draft_backoff: bool = True  # `speculative_config.backoff`

    @property
    def max_prompt_tokens(self) -> int:
        return self.max_seq_len if self.enable_chunked_prefill else min(self.max_seq_len, self.max_num_tokens)

    @property
    def verify_graph_rows(self) -> tuple[int, ...]:
        """Returns the sizes of the graphs that verify drafts. A step is padded by its rows, whatever its runs."""
        rows = {min(size * (1 + self.max_draft_len), self.max_num_tokens) for size in self.cuda_graph_batch_sizes}
        return tuple(sorted(rows)) if self.max_draft_len else ()

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.tokens_per_block)

    def rank_pages_for(self, tokens: int) -> int:
        """Returns the most of a sequence's pages that one rank holds."""
        return -(-self.pages_for(tokens) // self.parallel_config.dcp_size)

    def choose_mla_decode(self) -> str:
        """Raises `NoKernelError` for a pairing that no permitted kernel takes."""
        return self.kernels.choose_mla_decode(
            self.parallel_config.decode_heads(self.model.mla.num_attention_heads), fp8=self.fp8_cache
        )
