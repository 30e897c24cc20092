"""The parallel config says how the model is shared out over the ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelConfig:
    """This config names the parallel axes.

    TEP splits attention over all ranks; DEP (`enable_attention_dp`) gives each rank its own requests. In both, the
    routed experts are divided into `ep_size` groups, and the neighbouring ranks of one group split its experts' width.

    Pages are numbered over the attention-TP group. Under DCP page `p` is held, as their page `p // dcp_size`, by the
    ranks `r` with `r % dcp_size == p % dcp_size`. That remainder is the page's owner.
    """

    # The recipe's `tensor_parallel_size` counts all ranks, as SGLang's `tp_size` does. In vLLM's terms it is
    # `tensor_parallel_size` under TEP, and `data_parallel_size` under DEP.
    tp_size: int
    # The recipe's `moe_expert_parallel_size` is SGLang's `ep_size`. In vLLM it is 1, or all ranks with
    # `enable_expert_parallel`.
    ep_size: int
    # The recipe's key of this name is SGLang's `enable_dp_attention`, and a `data_parallel_size` above 1 in vLLM.
    enable_attention_dp: bool = False
    # The recipe's `decode_context_parallel_size` has that name in vLLM too, and is SGLang's `dcp_size`. So many
    # neighbouring ranks share out the MLA pages of their requests.
    dcp_size: int = 1

    @property
    def world_size(self) -> int:
        """Returns the number of all ranks."""
        return self.tp_size

    @property
    def name(self) -> str:
        return f"{'DEP' if self.enable_attention_dp else 'TEP'}{self.tp_size}"

    @property
    def attn_tp_size(self) -> int:
        """Returns how many ranks serve the same requests, and so split the heads, dense widths and vocabulary.

        It is derived from `enable_attention_dp`. SGLang uses this name, and vLLM `tensor_parallel_size`.
        """
        return 1 if self.enable_attention_dp else self.tp_size

    @property
    def dp_size(self) -> int:
        """Returns the number of attention-TP groups, each with its own scheduler. `/status` calls them replicas.

        It is derived from `enable_attention_dp`. SGLang uses this name, and vLLM `data_parallel_size`.
        """
        return self.tp_size // self.attn_tp_size

    @property
    def moe_tp_size(self) -> int:
        """Returns how many ranks split one expert's width.

        It is the recipe's `moe_tensor_parallel_size`, SGLang's `moe_tp_size`, and `tp_size` in vLLM's `FusedMoE`.
        """
        return self.tp_size // self.ep_size

    @property
    def num_kv_replicas(self) -> int:
        """Returns how many ranks of an attention-TP group hold the same MLA pages."""
        return self.attn_tp_size // self.dcp_size

    @property
    def valid_dcp_sizes(self) -> list[int]:
        """Returns the values that `dcp_size` may take."""
        return [size for size in range(1, self.attn_tp_size + 1) if self.attn_tp_size % size == 0]

    def own_heads(self, heads: int) -> int:
        """Returns one rank's heads, rounded up so that preflight can still size a layout that it refuses."""
        return -(-heads // self.attn_tp_size)

    def decode_heads(self, heads: int) -> int:
        """Returns the heads that the MLA decode kernel sees. Under DCP a rank attends for its neighbours too."""
        return self.own_heads(heads) * self.dcp_size

    def is_leader(self, rank: int) -> bool:
        """Returns whether `rank` is the first of its attention-TP group, and so runs the scheduler."""
        return rank % self.attn_tp_size == 0

    def experts_of(self, rank: int, experts: int) -> range:
        each = experts // self.ep_size
        first = rank // self.moe_tp_size * each
        return range(first, first + each)
