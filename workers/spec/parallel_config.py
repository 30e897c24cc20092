"""The parallel config says how the model is shared out over the ranks."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# An axis names the ranks that make up one process group. `ParallelConfig.groups` lists them. The experts' two axes
# share "tp", since one sum over a stage's ranks completes both the experts and the shares of their width.
Axis = Literal["world", "pp", "tp", "dp", "attn_tp", "dcp", "kv_replica"]


class Coordinates(NamedTuple):
    """These are a rank's places along the axes, of which the last changes fastest."""

    pp_rank: int  # its pipeline stage
    dp_rank: int  # its replica
    attn_tp_rank: int


@dataclass(frozen=True)
class ParallelConfig:
    """This config names the parallel axes.

    The layers are cut into `pp_size` pipeline stages of `tp_size` neighbouring ranks. A stage's ranks are arranged in
    two ways. For attention they are `dp_size` replicas with their own requests, each of which splits its heads over
    `attn_tp_size` ranks. For the routed experts they are `ep_size` groups, each of which splits its experts' width over
    `moe_tp_size` ranks. TEP is the layout with one replica, and DEP the one with a replica for each rank.

    Pages are numbered over the attention-TP group. Under DCP page `p` is held, as their page `p // dcp_size`, by the
    ranks `r` with `r % dcp_size == p % dcp_size`. That remainder is the page's owner.
    """

    # The recipe's `tensor_parallel_size` counts a stage's ranks, as SGLang's `tp_size` does. In vLLM's terms it is
    # `tensor_parallel_size` times `data_parallel_size`.
    tp_size: int
    # The recipe's `moe_expert_parallel_size` is SGLang's `ep_size`. In vLLM it is 1, or all ranks with
    # `enable_expert_parallel`.
    ep_size: int
    # The recipe's `attention_dp_size` is SGLang's `dp_size`, and vLLM's `data_parallel_size`.
    dp_size: int = 1
    # The recipe's `decode_context_parallel_size` has that name in vLLM too, and is SGLang's `dcp_size`. So many
    # neighbouring ranks share out the MLA pages of their requests.
    dcp_size: int = 1
    # The recipe's `pipeline_parallel_size` has that name in vLLM too, and is SGLang's `pp_size`.
    pp_size: int = 1

    @property
    def world_size(self) -> int:
        """Returns the number of all ranks."""
        return self.pp_size * self.tp_size

    @property
    def name(self) -> str:
        """Returns a name such as TEP16, DEP16, DP4xTP4, TEP8xPP2 or PP3."""
        if self.dp_size == 1:
            stage = f"TEP{self.tp_size}"
        else:
            stage = f"DEP{self.tp_size}" if self.attn_tp_size == 1 else f"DP{self.dp_size}xTP{self.attn_tp_size}"
        if self.pp_size == 1:
            return stage
        return f"{stage}xPP{self.pp_size}" if self.tp_size > 1 else f"PP{self.pp_size}"

    @property
    def attn_tp_size(self) -> int:
        """Returns how many ranks of a stage serve the same requests, and so split heads, dense widths and vocabulary.

        SGLang uses this name, and vLLM `tensor_parallel_size`.
        """
        return self.tp_size // self.dp_size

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

    @property
    def leaders(self) -> range:
        """Returns the ranks that run a scheduler: the first of each replica, in the first stage."""
        return range(0, self.tp_size, self.attn_tp_size)

    def is_leader(self, rank: int) -> bool:
        return rank in self.leaders

    def coordinates(self, rank: int) -> Coordinates:
        pp_rank, tp_rank = divmod(rank, self.tp_size)
        return Coordinates(pp_rank, *divmod(tp_rank, self.attn_tp_size))

    def groups(self, axis: Axis) -> list[range]:
        """Returns the ranks of every group along an axis. Each rank is in one of them."""
        size, stride = {
            "world": (self.world_size, 1),
            "pp": (self.pp_size, self.tp_size),
            "tp": (self.tp_size, 1),
            "dp": (self.dp_size, self.attn_tp_size),
            "attn_tp": (self.attn_tp_size, 1),
            "dcp": (self.dcp_size, 1),
            "kv_replica": (self.num_kv_replicas, self.dcp_size),
        }[axis]
        firsts = (rank for rank in range(self.world_size) if rank // stride % size == 0)
        return [range(first, first + size * stride, stride) for first in firsts]

    def group_of(self, rank: int, axis: Axis) -> range:
        return next(ranks for ranks in self.groups(axis) if rank in ranks)

    def own_heads(self, heads: int) -> int:
        """Returns one rank's heads, rounded up so that preflight can still size a layout that it refuses."""
        return -(-heads // self.attn_tp_size)

    def decode_heads(self, heads: int) -> int:
        """Returns the heads that the MLA decode kernel sees. Under DCP a rank attends for its neighbours too."""
        return self.own_heads(heads) * self.dcp_size

    def own_rows(self, rows: int) -> int:
        """Returns a rank's share of its replica's rows, where those are shared out. The last shares end in padding."""
        return -(-rows // self.attn_tp_size)

    def experts_of(self, rank: int, experts: int) -> range:
        each = experts // self.ep_size
        first = rank % self.tp_size // self.moe_tp_size * each
        return range(first, first + each)
