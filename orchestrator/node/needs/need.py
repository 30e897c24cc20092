"""What a recipe asks of a node, and what the node is found to have."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NodeRequirements:
    """The part of a recipe that decides what a node needs."""

    on_gpu: bool
    uses_triton: bool
    graphs_across_nodes: bool
    cache_dir: str | None
    cluster_env: dict[str, str]

    @property
    def compiles(self) -> bool:
        """A CPU only interprets Triton's kernels, and builds nothing for that."""
        return self.on_gpu and self.uses_triton


@dataclass(frozen=True)
class Need:
    name: str
    found: str  # what the node has, or what is wrong with it
    remedy: str | None = None  # None: the need is met

    @property
    def met(self) -> bool:
        return self.remedy is None
