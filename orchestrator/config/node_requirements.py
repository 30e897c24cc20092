"""A node is checked against these requirements, so its actors need not load the recipe's schema."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class NodeRequirements:
    """This is the part of a recipe that decides what a node needs."""

    on_gpu: bool
    uses_triton: bool
    graphs_across_nodes: bool
    cache_dir: str | None
    cluster_env: dict[str, str]

    @property
    def compiles(self) -> bool:
        """A CPU only interprets Triton's kernels, and builds nothing for that."""
        return self.on_gpu and self.uses_triton
