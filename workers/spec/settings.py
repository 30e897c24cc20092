"""The engine's settings are all that a rank needs to know, resolved from the recipe."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from kimi_launch.kernels.registry.support import HeadCountError, KernelPolicy
from kimi_launch.workers.spec.drafter_config import DrafterConfig
from kimi_launch.workers.spec.model_config import ModelConfig
from kimi_launch.workers.spec.parallel_config import ParallelConfig
from kimi_launch.workers.spec.stage import Stage

MAX_SPLIT_ROWS = 64  # With more, the two further all-reduces take longer than reading the matrices whole.

Role = Literal["both", "prefill", "decode"]


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """These settings are one instance's, as a rank of stage `pp_rank` sees them. vLLM's counterpart is `VllmConfig`.

    A field has its recipe key's name, with the section's in front where the key alone would be unclear. A field that is
    derived from a key names that key in its comment.
    """

    model: ModelConfig
    checkpoint: Path | None  # the folder of the weights; None for seeded random ones
    parallel_config: ParallelConfig
    pp_partition: tuple[int, ...] = ()  # the layers in each stage; empty if there is one stage
    pp_rank: int = 0  # This alone differs between ranks. The leaders and the controller have the first stage's.
    dtype: Literal["bfloat16", "float32"]
    kernels: KernelPolicy = field(default_factory=KernelPolicy)
    self_check: bool = True
    tuning: Path | None = None  # launch configurations from the GPU benchmark
    symmetric_all_reduce: bool = True  # `kernels.all_reduce` is not nccl: small messages use it where GPUs can
    flashinfer_all_reduce: bool | None = None  # from `kernels.all_reduce`; None: for the sizes at which it is fastest
    flashinfer_dispatch: bool | None = None  # from `kernels.moe_dispatch`; None: likewise
    fp8_weights: bool = False
    fp8_activations: bool = False
    max_batch_size: int  # running requests, for each replica
    max_num_tokens: int  # in one step, for each replica
    max_seq_len: int
    enable_chunked_prefill: bool = True
    max_mixed_prefill_tokens: int = 2048  # of a step in which streams are running
    max_prefill_wait_steps: int = 32  # for which a replica's prefill may wait for the others'
    min_sequence_parallel_tokens: int = 2048  # from which a step's tokens are shared out between the blocks
    moe_max_num_tokens: int | None = None  # the tokens that a rank's experts take at once; None: a whole step's
    moe_split_projections: bool | None = None  # None: where small all-reduces stay within an NVLink domain
    tokens_per_block: int = 64
    kv_cache_max_tokens: int | None = None  # None: as many as the memory holds
    free_gpu_memory_fraction: float = 0.9
    fp8_cache: bool = False  # `kv_cache_config.dtype` is fp8
    enable_block_reuse: bool = True
    periodic_snapshot_interval: int = 32768  # tokens between a long prompt's KDA state snapshots; 0: none
    num_snapshots: int | None = None  # `mamba_state_config.num_snapshots`; None: a share of the memory
    cache_events: Literal["none", "hashes", "full"] = "none"  # full with `kv_events`; the router needs hashes
    host_cache_size: int = 0  # bytes, on each rank
    cuda_graph_batch_sizes: tuple[int, ...] = ()  # ascending; a CPU pads to them too
    cuda_graph_enable_padding: bool = True  # else a batch of any other size runs eagerly
    cuda_graph_prefill_tokens: tuple[int, ...] = ()  # ascending: the rows of the graphs for steps with prefills
    cpu_graphs: bool = True  # `cuda_graph_config` is not null, so a CPU with Numba replays its small steps
    disable_overlap_scheduler: bool = False
    max_draft_len: int = 0  # 0: no speculative decoding
    drafter: DrafterConfig | None = None  # that of `speculative_model`; None for the suffix automaton
    drafter_checkpoint: Path | None = None  # the folder of its weights; None for seeded random ones
    max_matching_ngram_size: int | None = None  # the suffix that the automaton looks for; None: the longest
    draft_backoff: bool = True  # `speculative_config.backoff`
    role: Role = "both"  # the side of `disaggregation` that the instance is on
    kv_transport: Literal["auto", "nixl", "torch"] = "auto"  # `disaggregation.transport`
    kv_transfer_timeout_s: float = 30.0  # `disaggregation.transfer_timeout_s`

    @cached_property
    def stage(self) -> Stage:
        sizes = self.pp_partition or (len(self.model.layer_types),)
        first = sum(sizes[: self.pp_rank])
        return Stage(self.model, range(first, first + sizes[self.pp_rank]), self.drafter)

    def for_rank(self, rank: int) -> "EngineSettings":
        return replace(self, pp_rank=self.parallel_config.coordinates(rank).pp_rank)

    def for_each_stage(self) -> list["EngineSettings"]:
        return [replace(self, pp_rank=pp_rank) for pp_rank in range(self.parallel_config.pp_size)]

    def as_one_stage(self) -> "EngineSettings":
        """Returns the settings of a stage that has these ranks' shapes, and all the layers."""
        return replace(self, parallel_config=replace(self.parallel_config, pp_size=1), pp_partition=(), pp_rank=0)

    @property
    def max_steps_in_flight(self) -> int:
        """Returns how many steps may be started and not committed: one for each stage, and one that is queued."""
        return self.parallel_config.pp_size + (not self.disable_overlap_scheduler)

    def is_sequence_parallel(self, rows: int) -> bool:
        """Tells whether, in a step of so many rows, each rank of a replica holds only its share of the stream."""
        return self.parallel_config.attn_tp_size > 1 and rows >= self.min_sequence_parallel_tokens

    def splits_projections(self, rows: int, *, symmetric: bool) -> bool:
        """Tells whether, in a step of so many rows, a rank multiplies by only a slice of the MoE's whole matrices.

        Those are the router and the latent projections. `symmetric` says whether small all-reduces avoid NCCL.
        """
        wanted = symmetric if self.moe_split_projections is None else self.moe_split_projections
        is_small = rows <= MAX_SPLIT_ROWS and not self.is_sequence_parallel(rows)
        is_tep = self.parallel_config.dp_size == 1 and self.parallel_config.attn_tp_size > 1
        return wanted and is_small and is_tep and bool(self.model.moe.routed_expert_hidden_size)

    def shares_indexer(self, spans: Iterable[tuple[int, int]]) -> bool:
        """Tells whether each rank's indexer takes a share of a prefill's tokens, given their counts and prefixes."""
        scores = sum(tokens * (prefix_len + tokens) for tokens, prefix_len in spans)
        is_large = scores >= self.min_sequence_parallel_tokens**2
        return self.model.dsa is not None and self.parallel_config.attn_tp_size > 1 and is_large

    def stream_rows(self, rows: int) -> int:
        """Returns the rows of the residual stream that a rank holds in a step of so many."""
        return self.parallel_config.own_rows(rows) if self.is_sequence_parallel(rows) else rows

    @property
    def max_stream_rows(self) -> int:
        largest_whole = min(self.max_num_tokens, self.min_sequence_parallel_tokens - 1)
        return max(self.stream_rows(self.max_num_tokens), largest_whole)

    @property
    def max_expert_tokens(self) -> int:
        """Returns the most tokens that a rank's experts take at once."""
        parallel_config = self.parallel_config
        whole_step = parallel_config.tp_size * parallel_config.own_rows(self.max_num_tokens)
        return min(self.moe_max_num_tokens or whole_step, whole_step)

    def dispatch_pieces(self, rows_across_dp: Sequence[int]) -> list[list[int]]:
        """Returns how many tokens each rank of a stage sends to each call of the experts, given each replica's rows.

        It returns no piece if there is nothing to send, since every rank routes all rows itself.
        """
        parallel_config = self.parallel_config
        if parallel_config.dp_size == 1 and not self.is_sequence_parallel(rows_across_dp[0]):
            return []
        sizes = [parallel_config.own_rows(rows) for rows in rows_across_dp for _ in range(parallel_config.attn_tp_size)]
        if sum(sizes) <= self.max_expert_tokens:
            return [sizes]
        # The pieces are even, since a short last one would need kernels of its own. Each rank may round up by a token.
        count = min(-(-sum(sizes) // max(self.max_expert_tokens - len(sizes), 1)), max(sizes))
        return [[size // count + (piece < size % count) for size in sizes] for piece in range(count)]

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

    def skips(self, operator: str, *, with_drafter: bool = True) -> bool:
        """Tells whether sparse attention leaves that operator uncalled. A drafter still decodes with dense MLA."""
        if operator == "mla_decode" and with_drafter and self.drafter:
            return False
        return self.model.dsa is not None and operator in ("mla_prefill", "mla_decode")

    def choose_mla_decode(self) -> str:
        """Raises `NoKernelError` for a pairing that no permitted kernel takes."""
        heads = self.parallel_config.decode_heads(self.model.mla.num_attention_heads)
        try:
            return self.kernels.choose_mla_decode(heads, fp8=self.fp8_cache)
        except HeadCountError:
            if not self.skips("mla_decode", with_drafter=False):
                raise
            return "triton"  # These are the target's heads, and a drafter has others.
