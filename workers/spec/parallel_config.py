"""How the model is shared out over the ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """TEP splits attention over all ranks; DEP (`attention_dp`) gives each rank its own requests.

    In both, the routed experts are dealt into `expert_groups`, and neighbouring ranks of one group
    share its experts' width.

    Pages are numbered over the replica. Under DCP page `p` is held, as their page `p // context_ranks`, by
    the ranks `r` with `r % context_ranks == p % context_ranks`: that remainder is the page's owner.
    """

    ranks: int
    expert_groups: int
    attention_dp: bool = False
    context_ranks: int = 1  # DCP: neighbouring ranks of a replica that share out its MLA pages

    @property
    def name(self) -> str:
        return f"{'DEP' if self.attention_dp else 'TEP'}{self.ranks}"

    @property
    def replica_ranks(self) -> int:
        """Ranks that serve the same requests, and so split the heads, dense widths and vocabulary."""
        return 1 if self.attention_dp else self.ranks

    @property
    def replicas(self) -> int:
        return self.ranks // self.replica_ranks

    @property
    def expert_width_ranks(self) -> int:
        return self.ranks // self.expert_groups

    @property
    def page_holders(self) -> int:
        """Ranks of a replica that hold the same MLA pages."""
        return self.replica_ranks // self.context_ranks

    @property
    def context_sizes(self) -> list[int]:
        """What `context_ranks` may be."""
        return [size for size in range(1, self.replica_ranks + 1) if self.replica_ranks % size == 0]

    def own_heads(self, heads: int) -> int:
        """Rounded up, so that preflight can still size a layout that it refuses."""
        return -(-heads // self.replica_ranks)

    def decode_heads(self, heads: int) -> int:
        """Those that the MLA decode kernel sees: under DCP a rank attends to its pages for its neighbours too."""
        return self.own_heads(heads) * self.context_ranks

    def is_leader(self, rank: int) -> bool:
        """Whether `rank` is the first of its replica, which schedules for it."""
        return rank % self.replica_ranks == 0

    def experts_of(self, rank: int, experts: int) -> range:
        each = experts // self.expert_groups
        first = rank // self.expert_width_ranks * each
        return range(first, first + each)
