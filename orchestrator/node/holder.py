"""Each rank's holder is a Ray actor, so that it ends with the controller and not with the rank."""

import os

from kimi_launch.workers.holder.server import Holder, HolderClient


class HolderActor:
    """This Ray actor wraps one rank's `Holder`. It imports no torch."""

    def __init__(self, rank_name: str) -> None:
        self._rank_name = rank_name
        self._holder = Holder()

    def __repr__(self) -> str:
        """Returns the name that Ray's dashboard shows."""
        return f"holder for {self._rank_name}"

    def describe(self) -> tuple[HolderClient, int, list[str]]:
        """Returns how to reach it, its pid, and the names of what it holds."""
        return self._holder.client, os.getpid(), list(self._holder.contents)
