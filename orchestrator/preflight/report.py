"""These classes hold what preflight finds. `check --json` prints them field by field, so their fields are public."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

Changes = dict[str, Any]  # dotted keys and their values, as for `--set`


@dataclass(frozen=True)
class Remedy:
    """A remedy is a set of changes to the recipe. Each in a report is known to clear its problem and add none."""

    text: str
    set: Changes
    lossy: bool = False  # it changes the answers


@dataclass(frozen=True)
class Problem:
    """A problem is one reason for refusing the recipe, with the remedies that work for it."""

    code: str
    message: str
    remedies: tuple[Remedy, ...] = ()


@dataclass(frozen=True)
class PreflightWarning:
    """A warning is something worth knowing about a recipe that does not stop it from working."""

    code: str
    message: str


@dataclass(frozen=True)
class Item:
    """An item is one line of a memory budget, with the source of its figure."""

    name: str
    bytes: int
    exact: bool  # if False, it is an allowance
    source: str


@dataclass(frozen=True, kw_only=True)
class Memory:
    """This is the memory budget of one rank. A stage's ranks hold the same, since uneven shares are padded."""

    capacity_bytes: int
    weights_bytes: int  # the drafter's included
    cache_bytes: int  # both pools; where there is too little room, the least that would do
    load_peak_bytes: int
    steady_bytes: int  # the sum of `items`
    items: tuple[Item, ...]


@dataclass(frozen=True, kw_only=True)
class StageReport:
    """This gives one pipeline stage's layers, and the memory of each of its ranks."""

    stage: int
    first_layer: int  # counted from 0
    layers: int
    memory: Memory


@dataclass(frozen=True, kw_only=True)
class HostMemory:
    """This is the host memory budget of the fullest node."""

    capacity_bytes: int
    capacity_source: str
    needed_bytes: int
    items: tuple[Item, ...]


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """This says how much one replica's cache holds."""

    kv_tokens: int
    sequences_at_max_len: int
    max_seq_len: int
    checkpoint_slots: int  # slots for state snapshots: the prefixes that the device can keep resumable


@dataclass(frozen=True, kw_only=True)
class Attention:
    """This says which MLA decode kernel would run, and on how many heads."""

    heads: int  # the heads that the MLA decode kernel sees
    mla_decode: str | None  # None: no kernel will do
    index_topk: int | None = None  # Under sparse attention, `mla_decode` serves only a drafter.


@dataclass(frozen=True, kw_only=True)
class SideReport:
    """This gives the instances of one side of `disaggregation`, and the figures of each."""

    role: str
    instances: int
    layout: str
    decode_context_parallel_size: int = 1
    memory: Memory  # of its fullest rank
    capacity: Capacity


@dataclass(frozen=True, kw_only=True)
class Report:
    """A report is preflight's verdict on a recipe, with the figures behind it.

    The parts that need the model's shapes are None if its config cannot be used.
    """

    ok: bool
    model: str
    layout: str
    decode_context_parallel_size: int = 1  # With `sides`, it is the decode side's.
    ranks: int  # of all stages and instances
    instances: int = 1
    nodes: int
    gpu: str
    memory: Memory | None = None  # of the fullest rank
    fullest_stage: int | None = None
    stages: tuple[StageReport, ...] = ()
    sides: tuple[SideReport, ...] = ()  # With these, `capacity` and `attention` are the decode side's.
    host_memory: HostMemory | None = None
    capacity: Capacity | None = None
    attention: Attention | None = None
    lossy: tuple[str, ...] = ()  # the recipe's keys that change the answers
    problems: tuple[Problem, ...] = ()
    warnings: tuple[PreflightWarning, ...] = ()
    fix: Changes | None = None  # clears every problem on the same kind of GPU

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)


def as_flags(changes: Mapping[str, Any]) -> str:
    """Returns the changes as `--set` flags, ready to paste into a shell."""
    pairs = (f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items())
    return " ".join(f"--set {shlex.quote(pair)}" for pair in pairs)
