"""FlashInfer's workspaces map every rank's memory. Their ranks exchange the handles over our CPU group, not MPI."""

from collections.abc import Callable
from typing import Any, TypeVar

from kimi_launch.workers.distributed.group import Group
from kimi_launch.workers.distributed.trials import CollectiveUnavailable, describe, summarize

T = TypeVar("T")


class CommBackend:
    """This is FlashInfer's `CommBackend`, in which a rank that has failed can answer whatever the others ask next.

    FlashInfer's own for torch would leave them waiting, and makes new groups as if its ranks were the whole world.
    """

    def __init__(self, cpu_group: Group) -> None:
        self._group = cpu_group
        self._failures: dict[int, str] = {}

    def Get_rank(self) -> int:
        return self._group.rank

    def Get_size(self) -> int:
        return self._group.size

    def Split(self, color: int, key: int) -> "CommBackend":
        """FlashInfer splits by pipeline stage, and the group lies within one."""
        return self

    def allgather(self, data: Any, failure: str | None = None) -> list[Any]:
        """Raises, on all ranks and from then on, once any of them has brought a `failure`."""
        if not self._failures:
            answers = self._group.gather_objects((data, failure))
            self._failures = {rank: each for rank, (_, each) in enumerate(answers) if each}
            if not self._failures:
                return [data for data, _ in answers]
        raise CollectiveUnavailable(describe(self._failures))

    def bcast(self, data: Any, root: int) -> Any:
        return self.allgather(data)[root]

    def barrier(self) -> None:
        self.allgather(None)


def build_together(cpu_group: Group, build: Callable[[CommBackend], T]) -> T:
    """Returns what `build` makes, or raises `CollectiveUnavailable` on all ranks if it fails anywhere on any."""
    backend = CommBackend(cpu_group)
    try:
        built = build(backend)
    except Exception as error:  # of whatever kind, or the other ranks would be left waiting
        backend.allgather(None, failure=summarize(error))
    backend.barrier()
    return built
