"""A prefill rank tells the decode ranks of itself in these types. They need no torch, as the controller has none."""

from dataclasses import dataclass

from kimi_launch.workers.spec.memory.sizing import PoolSizes
from kimi_launch.workers.spec.settings import EngineSettings


@dataclass(frozen=True)
class NixlAddress:
    """This names a prefill rank's NIXL agent, and the memory that it has registered."""

    metadata: bytes  # of the agent
    pointers: tuple[int, ...]  # of the arrays
    gpu: int | None  # the index of the one that they are on


@dataclass(frozen=True)
class GlooAddress:
    """This is the store at which readers meet a prefill rank."""

    host: str
    port: int


@dataclass(frozen=True)
class KVServerInfo:
    """This tells a decode rank how one prefill rank's cache is laid out, and how to reach it."""

    settings: EngineSettings
    sizes: PoolSizes
    nixl: NixlAddress | None
    gloo: GlooAddress | None
