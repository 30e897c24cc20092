"""Each check of a node gives a `Need`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Need:
    """A need is one thing that a recipe requires of a node, with what was found and any remedy."""

    name: str
    found: str  # what the node has, or what is wrong with it
    remedy: str | None = None  # None: the need is met

    @property
    def met(self) -> bool:
        return self.remedy is None
