"""A profile holds the coefficients that turn a machine's counts into seconds, and says where each came from."""

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kimi_launch.orchestrator.config.hardware import GPUS
from kimi_launch.workers.spec.errors import LaunchError

FORMAT_VERSION = 1
MAX_FILE_BYTES = 2**20
SHIPPED = Path(__file__).with_name("profiles")
ORIGINS = ("fitted", "published", "assumed")

_MEMORY = ("launch_s", "bytes_per_s")
_ROOFLINE = (*_MEMORY, "flops_per_s")
_SERIAL = (*_ROOFLINE, "serial_s")
_LINK = (*_MEMORY, "serial_s", "peer_s")
FAMILIES = {
    "gemm": _ROOFLINE,
    "fp8_gemm": _ROOFLINE,
    "experts": _ROOFLINE,
    "experts_fp8": _ROOFLINE,
    "kda_decode": _MEMORY,
    "kda_verify": _SERIAL,
    "kda_prefill": _SERIAL,
    "mla_decode": _ROOFLINE,
    "mla_prefill": _SERIAL,
    "elementwise": _MEMORY,
    "symmetric_all_reduce": _LINK,
    "one_shot_all_reduce": _LINK,
    "all_reduce": _LINK,
    "all_gather": _LINK,
    "all_to_all": _LINK,
    "network": _MEMORY,
    "host_link": _MEMORY,
    "host": ("launch_s", "prepare_s", "step_s", "sequence_s", "token_s", "exchange_s"),
    "server": ("request_s", "token_s"),
}
COEFFICIENTS = tuple(f"{family}.{term}" for family, terms in FAMILIES.items() for term in terms)
# A profile that lacks one of these families, as older files do, is assumed to have the rates of the other.
STAND_INS = {"fp8_gemm": "gemm", "experts_fp8": "experts", "one_shot_all_reduce": "symmetric_all_reduce"}


class ProfileError(LaunchError):
    """A profile cannot be read or written."""


class Coefficient(NamedTuple):
    """A coefficient is a time or a rate, in the unit that its name ends with."""

    value: float
    origin: str  # one of `ORIGINS`


@dataclass(frozen=True)
class Profile:
    """A profile has every one of `COEFFICIENTS`, for one kind of GPU or for a CPU."""

    gpu: str
    source: str  # one line for a report
    coefficients: Mapping[str, Coefficient]

    def __getitem__(self, name: str) -> float:
        return self.coefficients[name].value

    def unit_s(self, name: str) -> float:
        """Returns the seconds for one of what a coefficient prices, or 0 if its family has no such term."""
        if name not in self.coefficients:
            return 0.0
        return 1 / self[name] if name.endswith("_per_s") else self[name]

    def with_fitted(self, values: Mapping[str, float], source: str | None = None) -> "Profile":
        fitted = {name: Coefficient(float(f"{value:.4g}"), "fitted") for name, value in values.items()}
        return Profile(self.gpu, source or self.source, {**self.coefficients, **fitted})

    def with_stand_ins(self, families: Collection[str]) -> "Profile":
        assumed = {
            f"{family}.{term}": Coefficient(self[f"{STAND_INS[family]}.{term}"], "assumed")
            for family in families
            for term in FAMILIES[family]
        }
        return Profile(self.gpu, self.source, {**self.coefficients, **assumed})


@cache
def shipped_profile(gpu: str) -> Profile:
    if gpu not in (*GPUS, "cpu"):
        raise ProfileError(f"no profile is shipped for {gpu!r}; choose from {', '.join(GPUS)}, cpu")
    return read_profile(SHIPPED / f"{gpu}.json")


def read_profile(path: Path, gpu: str | None = None) -> Profile:
    """Reads a profile's file. Given the recipe's `gpu`, it refuses a profile of another."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ProfileError(f"cannot read the profile {path}: {error.strerror}") from None
    try:
        if len(text) > MAX_FILE_BYTES:
            raise ValueError("it is too large")
        profile = _parsed(json.loads(text))
    except (ValueError, RecursionError, OverflowError) as error:
        cause = f"it is not JSON ({error})" if isinstance(error, json.JSONDecodeError | UnicodeError) else error
        raise ProfileError(
            f"{path} is not a profile: {cause}; `kimi-launch calibrate` and `python -m benchmarks.gpu` write one"
        ) from None
    if gpu not in (None, profile.gpu):
        raise ProfileError(
            f"{path} is a profile of {profile.gpu}, and the recipe runs on {gpu}; pass --gpu {profile.gpu}, "
            "or leave the profile out"
        )
    return profile


def write_profile(profile: Profile, path: Path) -> None:
    """Writes JSON with a line for each coefficient, so that it is easy to read and to edit."""
    head = {"format_version": FORMAT_VERSION, "gpu": profile.gpu, "source": profile.source}
    fields = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
    lines = ",\n".join(
        f'    "{name}": {{"value": {profile[name]:.4g}, "origin": "{profile.coefficients[name].origin}"}}'
        for name in COEFFICIENTS
    )
    try:
        path.write_text(f'{{\n{fields}  "coefficients": {{\n{lines}\n  }}\n}}\n')
    except OSError as error:
        raise ProfileError(f"cannot write the profile {path}: {error.strerror}") from None


def _parsed(document: Any) -> Profile:
    if not isinstance(document, dict) or "format_version" not in document:
        raise ValueError("it has no format_version")
    if (version := document["format_version"]) != FORMAT_VERSION:
        raise ValueError(f"its format_version is {version!r}, and this release reads {FORMAT_VERSION}")
    gpu, source, entries = (document.get(key) for key in ("gpu", "source", "coefficients"))
    if gpu not in (*GPUS, "cpu"):
        raise ValueError(f"its gpu is {gpu!r}, and not one of {', '.join(GPUS)}, cpu")
    if not isinstance(source, str) or not source.isprintable():
        raise ValueError("its source is not a line of text")
    if not isinstance(entries, dict):
        raise ValueError("it has no coefficients")
    if unknown := entries.keys() - set(COEFFICIENTS):
        raise ValueError(f"there is no coefficient {min(unknown)!r}")
    lacking = STAND_INS.keys() - {name.partition(".")[0] for name in entries}
    names = [name for name in COEFFICIENTS if name.partition(".")[0] not in lacking]
    return Profile(gpu, source, {name: _coefficient(name, entries.get(name)) for name in names}).with_stand_ins(lacking)


def _coefficient(name: str, entry: Any) -> Coefficient:
    if not isinstance(entry, dict):
        raise ValueError(f"it lacks the value and the origin of {name}")
    value, origin = entry.get("value"), entry.get("origin")
    least, most = (1, math.inf) if name.endswith("_per_s") else (0, 60)
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < most:
        raise ValueError(f"{name} is {value!r}, and must be {'a rate of 1 or more' if least else '0 to 60 seconds'}")
    if origin not in ORIGINS:
        raise ValueError(f"the origin of {name} is {origin!r}, and not one of {', '.join(ORIGINS)}")
    return Coefficient(float(value), origin)
