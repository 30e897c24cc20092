"""These are the messages between the launcher and its controller, over a pipe that only they hold.

The launcher sends `ControllerArgs`, then the `DeploymentConfig`, then `Stop`. Closing the pipe also means stop. The
controller answers with `ControllerEvent`s. `kimi-launch join` and its daemon use some of the same messages.
"""

from dataclasses import dataclass, field
from pathlib import Path

from kimi_launch.orchestrator.cluster.run_folder import RunFolder
from kimi_launch.orchestrator.recipe.keys_file import ApiKey


@dataclass(frozen=True)
class ResourceRequest:
    """This is the hardware that a recipe asks for."""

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
    """The controller starts with these arguments, which are all known before the weights have been fetched."""

    resources: ResourceRequest
    ray_address: str | None  # None: start a private Ray
    scratch: Path  # a short path, removed at the end
    run_folder: RunFolder
    listener_fd: int  # the HTTP port's socket, bound but not yet listening
    api_key: str | None = field(repr=False)
    named_keys: tuple[ApiKey, ...] = ()  # those of `server.api_keys_file`, when the launcher checked it
    home: str  # the user's home folder: a private Ray is given another
    node_address: str = "127.0.0.1"  # the address of a private Ray's head
    looks_up_names: bool = False  # the recipe names hosts for the controller to contact


@dataclass(frozen=True, kw_only=True)
class JoinArgs:
    """`kimi-launch join` sends these arguments to its daemon, which answers `Ready`, then `Stop` or `Failed`."""

    head: tuple[str, int]
    address: str  # this node's own address
    name: str
    scratch: Path


@dataclass(frozen=True)
class Stop:
    """This asks the controller to drain and exit. From a join's daemon, it says that the launch has ended."""


@dataclass(frozen=True)
class HeadStarted:
    """Other nodes can now join the private Ray."""

    address: str  # host:port


@dataclass(frozen=True)
class Joined:
    """These nodes have joined the private Ray so far."""

    nodes: tuple[tuple[str, str], ...]  # the name and address of each but the head


@dataclass(frozen=True)
class Reserved:
    """Ray is up and holds the hardware for us."""

    dashboard_url: str | None


@dataclass(frozen=True)
class Progress:
    """Start-up has reached this stage, and the ranks have loaded this much of the weights."""

    stage: str
    loaded_bytes: int  # over all ranks
    total_bytes: int


@dataclass(frozen=True)
class Ready:
    """The ranks are serving. From a join's daemon, it says that the node has joined."""


@dataclass(frozen=True)
class Notice:
    """A notice is something that the operator should see, and that does not end the deployment."""

    text: str
    warning: bool = True


@dataclass(frozen=True)
class Failed:
    """The sender has given up, for this reason."""

    reason: str


ControllerEvent = HeadStarted | Joined | Reserved | Progress | Ready | Notice | Failed
