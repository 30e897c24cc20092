"""How the model is shared out over the ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelConfig:
    """TEP splits attention over all ranks; DEP (`enable_attention_dp`) gives each rank its own requests.

    In both, the routed experts are dealt into `ep_size`, and neighbouring ranks of one group
    share its experts' width.

    Pages are numbered over the replica. Under DCP page `p` is held, as their page `p // context_ranks`, by
    the ranks `r` with `r % context_ranks == p % context_ranks`: that remainder is the page's owner.
    """

    tp_size: int  # the recipe's tensor_parallel_size
    ep_size: int
    enable_attention_dp: bool = False
    dcp_size: int = 1  # DCP: neighbouring ranks of a replica that share out its MLA pages

    @property
    def world_size(self) -> int:
        """Returns the number of all ranks."""
        return self.tp_size

    @property
    def name(self) -> str:
        return f"{'DEP' if self.enable_attention_dp else 'TEP'}{self.tp_size}"

    @property
    def attn_tp_size(self) -> int:
        """Ranks that serve the same requests, and so split the heads, dense widths and vocabulary."""
        return 1 if self.enable_attention_dp else self.tp_size

    @property
    def dp_size(self) -> int:
        return self.tp_size // self.attn_tp_size

    @property
    def moe_tp_size(self) -> int:
        return self.tp_size // self.ep_size

    @property
    def num_kv_replicas(self) -> int:
        """Ranks of a replica that hold the same MLA pages."""
        return self.attn_tp_size // self.dcp_size

    @property
    def valid_dcp_sizes(self) -> list[int]:
        """What `dcp_size` may be."""
        return [size for size in range(1, self.attn_tp_size + 1) if self.attn_tp_size % size == 0]

    def own_heads(self, heads: int) -> int:
        """Rounded up, so that preflight can still size a layout that it refuses."""
        return -(-heads // self.attn_tp_size)

    def decode_heads(self, heads: int) -> int:
        """Those that the MLA decode kernel sees: under DCP a rank attends to its pages for its neighbours too."""
        return self.own_heads(heads) * self.dcp_size

    def is_leader(self, rank: int) -> bool:
        """Whether `rank` is the first of its replica, which schedules for it."""
        return rank % self.attn_tp_size == 0

    def experts_of(self, rank: int, experts: int) -> range:
        each = experts // self.ep_size
        first = rank // self.moe_tp_size * each
        return range(first, first + each)
