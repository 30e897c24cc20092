"""This module says what can be tuned in each kernel, and reads and writes tuning files. It needs no torch."""

import json
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

FORMAT = 1
# A launch belongs to the largest class that its tokens reach. These are powers of two, so that steps of
# 1, 2, 4, ... tokens meet every configuration that any step up to their size can.
SIZE_CLASSES = (1, 16, 64, 256, 1024, 4096)
MAX_COMBINED_TOKENS = SIZE_CLASSES[1] - 1  # In the first class, the Triton experts' second GEMM also sums the results.

Config = Mapping[str, int]

_WARPS = (4, 8, 16)
_MLA_DECODE: dict[str, tuple[int, ...]] = {
    "programs_per_sm": (1, 2, 3, 4, 8),
    "heads": (16, 32, 64),
    "rows": (16, 32, 64),
    "warps": _WARPS,
    "stages": (3, 5, 7),
}
# Each kernel's settings, and the values that they may take.
CHOICES: dict[str, dict[str, tuple[int, ...]]] = {
    "short_conv": {"channels": (32, 64, 128), "warps": _WARPS},
    "kda_prepare": {"slice": (16, 32, 64), "warps": _WARPS},
    "kda_recurrence": {"values": (16, 32, 64), "warps": (4, 8, 2), "stages": (1, 3, 5)},
    "kda_decode": {"warps": _WARPS},
    "kda_verify": {"warps": _WARPS},
    "kda_replay": {"warps": _WARPS},
    "mla_prefill": {"queries": (32, 64, 128), "rows": (32, 64, 128), "warps": (4, 8), "stages": (2, 3, 4)},
    "mla_decode": _MLA_DECODE,
    "mla_verify": _MLA_DECODE,
    "experts": {
        "rows": (16, 32, 64, 128),
        "inputs": (32, 64, 128, 256),
        "warps": (4, 8),
        "stages": (2, 3, 4, 5, 1),
        "overlap": (0, 1),
    },
    "residual_mix": {"warps": (4, 8, 16, 32), "stages": (1, 2, 3)},
    "fp8_linear": {
        "rows": (16, 32, 64, 128, 256),
        "outputs": (64, 128),
        "inputs": (32, 64, 128, 256),
        "warps": (4, 8),
        "stages": (2, 3, 4, 1),
        "overlap": (0, 1),
    },
    "head_product": {"rows": (16, 32, 64), "outputs": (32, 64), "inputs": (32, 64, 128)},
}
# Older files lack these settings, and were measured with these values.
_ADDED_SETTINGS = {"experts": {"overlap": 1}}


class TuningError(ValueError):
    """A file of launch configurations cannot be used."""


class TuningKey(NamedTuple):
    """A tuning key names the launches of one kernel that share a configuration."""

    kernel: str
    shape: tuple[int, ...]  # the sizes that are fixed for a deployment, and last the bytes of an element
    size_class: int


class Card(NamedTuple):
    """A card is the kind of GPU, with the version of Triton, on which a tuning was measured."""

    name: str
    capability: tuple[int, int]
    triton: str

    def __str__(self) -> str:
        return f"{self.name} (sm_{self.capability[0]}{self.capability[1]}) with Triton {self.triton}"


@dataclass(frozen=True)
class Tuning:
    """A tuning holds the launch configurations that were measured on one card."""

    card: Card
    configs: dict[TuningKey, Config]


def size_class(tokens: int) -> int:
    return SIZE_CLASSES[bisect_right(SIZE_CLASSES, tokens, lo=1) - 1]


def write_tuning(file: Path, tuning: Tuning) -> None:
    configs = [key._asdict() | {"config": dict(config)} for key, config in sorted(tuning.configs.items())]
    partial = file.with_name(f"{file.name}.partial")
    partial.write_text(json.dumps({"format": FORMAT, "card": tuning.card._asdict(), "configs": configs}, indent=1))
    partial.replace(file)


def read_tuning(file: Path) -> Tuning:
    try:
        return _parse(json.loads(file.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise TuningError(
            f"cannot use the launch configurations in {file}: {cause}; write them again with "
            "`python -m benchmarks.gpu tune`, or leave kernels.tuning unset"
        ) from None


def _parse(document: object) -> Tuning:
    if (version := _field(document, "format", int)) != FORMAT:
        raise ValueError(f"their format is {version}, and this version reads {FORMAT}")
    card = _field(document, "card", dict)
    if len(capability := _integers(card, "capability")) != 2:
        raise ValueError("'capability' is not a major and a minor number")
    return Tuning(
        Card(_field(card, "name", str), (capability[0], capability[1]), _field(card, "triton", str)),
        dict(map(_parse_entry, _field(document, "configs", list))),
    )


def _parse_entry(entry: object) -> tuple[TuningKey, Config]:
    key = TuningKey(_field(entry, "kernel", str), _integers(entry, "shape"), _field(entry, "size_class", int))
    if key.kernel not in CHOICES:
        raise ValueError(f"there is no kernel {key.kernel!r}")
    if key.size_class not in SIZE_CLASSES:
        raise ValueError(f"{key.kernel} has the size class {key.size_class}, which is none of {SIZE_CLASSES}")
    config, choices = _ADDED_SETTINGS.get(key.kernel, {}) | _field(entry, "config", dict), CHOICES[key.kernel]
    if config.keys() != choices.keys():
        raise ValueError(f"{key.kernel} has the settings {sorted(config)}, and needs {sorted(choices)}")
    for name, values in choices.items():
        if _field(config, name, int) not in values:
            raise ValueError(f"{key.kernel} has {name} {config[name]}, which is none of {values}")
    return key, config


def _field(section: object, name: str, kind: type) -> Any:
    if not isinstance(section, dict) or type(section.get(name)) is not kind:
        raise ValueError(f"{name!r} is missing or is no {kind.__name__}")
    return section[name]


def _integers(section: object, name: str) -> tuple[int, ...]:
    values = _field(section, name, list)
    if any(type(value) is not int for value in values):
        raise ValueError(f"{name!r} holds something other than integers")
    return tuple(values)
