"""What a recipe asks of a node, and what the node is found to have."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Need:
    name: str
    found: str  # what the node has, or what is wrong with it
    remedy: str | None = None  # None: the need is met

    @property
    def met(self) -> bool:
        return self.remedy is None
