"""What the launcher and its controller say to each other, over a pipe that only they hold.

The launcher sends a `ControllerArgs`, then the `Blueprint`, then `Stop`. Closing the pipe also means stop.
"""

from dataclasses import dataclass
from pathlib import Path

from kimi_launch.orchestrator.cluster.run_folder import RunFolder


@dataclass(frozen=True)
class ResourceRequest:
    """The hardware that a recipe asks for."""

    gpu: str
    nodes: int
    ranks_per_node: int

    @property
    def on_gpu(self) -> bool:
        return self.gpu != "cpu"

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


@dataclass(frozen=True, kw_only=True)
class ControllerArgs:
    """All that is known before the weights have been fetched."""

    resources: ResourceRequest
    ray_address: str | None  # None: start a private Ray
    scratch: Path  # a short path, removed at the end
    run_folder: RunFolder
    listener_fd: int  # the HTTP port's socket, bound but not yet listening
    api_key: str | None
    home: str  # the user's: a private Ray is given another
    node_address: str = "127.0.0.1"  # of a private Ray's head
    looks_up_names: bool = False  # the recipe names hosts for the controller to contact


@dataclass(frozen=True, kw_only=True)
class JoinArgs:
    """What `kimi-launch join` tells the process that holds its Ray, which answers `Ready`, then `Stop` or `Failed`."""

    head: tuple[str, int]
    address: str  # this node's
    name: str
    scratch: Path


@dataclass(frozen=True)
class Stop:
    pass


@dataclass(frozen=True)
class HeadStarted:
    """Other nodes can now join the private Ray."""

    address: str  # host:port


@dataclass(frozen=True)
class Joined:
    nodes: tuple[tuple[str, str], ...]  # the name and address of each but the head


@dataclass(frozen=True)
class Reserved:
    """Ray is up and holds the hardware for us."""

    dashboard_url: str | None


@dataclass(frozen=True)
class Progress:
    stage: str
    loaded_bytes: int  # over all ranks
    total_bytes: int


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class Notice:
    """Something that the operator should see, and that does not end the deployment."""

    text: str
    warning: bool = True


@dataclass(frozen=True)
class Failed:
    reason: str


ControllerEvent = HeadStarted | Joined | Reserved | Progress | Ready | Notice | Failed
