"""What preflight finds. `check --json` prints these classes field by field."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

Changes = dict[str, Any]  # dotted keys and their values, as for `--set`


@dataclass(frozen=True)
class Remedy:
    """Changes that have been run through the check: they remove the problem, and add no other."""

    text: str
    set: Changes
    lossy: bool = False  # it changes the answers


@dataclass(frozen=True)
class Problem:
    code: str
    message: str
    remedies: tuple[Remedy, ...] = ()


@dataclass(frozen=True)
class PreflightWarning:
    code: str
    message: str


@dataclass(frozen=True)
class Item:
    name: str
    bytes: int
    exact: bool  # else an allowance
    source: str


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Of one rank. All ranks hold the same, since shares that do not divide are padded."""

    capacity_bytes: int
    weights_bytes: int  # the drafter's included
    cache_bytes: int  # both pools; where there is too little room, the least that would do
    load_peak_bytes: int
    steady_bytes: int  # the sum of `items`
    items: tuple[Item, ...]


@dataclass(frozen=True, kw_only=True)
class HostMemory:
    """Of one node."""

    capacity_bytes: int
    capacity_source: str
    needed_bytes: int
    items: tuple[Item, ...]


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """Of one replica."""

    kv_tokens: int
    sequences_at_max_len: int
    max_seq_len: int
    checkpoint_slots: int  # prefixes that the device can keep resumable


@dataclass(frozen=True, kw_only=True)
class Attention:
    heads: int  # that the MLA decode kernel sees
    mla_decode: str | None  # None: no kernel will do


@dataclass(frozen=True, kw_only=True)
class Report:
    """The parts that need the model's shapes are None if its config cannot be used."""

    ok: bool
    model: str
    layout: str
    ranks: int
    nodes: int
    gpu: str
    memory: Memory | None = None
    host_memory: HostMemory | None = None
    capacity: Capacity | None = None
    attention: Attention | None = None
    problems: tuple[Problem, ...] = ()
    warnings: tuple[PreflightWarning, ...] = ()
    fix: Changes | None = None  # clears every problem on the same kind of GPU

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)


def as_flags(changes: Mapping[str, Any]) -> str:
    """Ready to paste into a shell."""
    pairs = (f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in changes.items())
    return " ".join(f"--set {shlex.quote(pair)}" for pair in pairs)
