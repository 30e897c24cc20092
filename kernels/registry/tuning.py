"""This module holds the launch configurations in force: each wrapper's own, unless others were tuned on this GPU."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from kimi_launch.kernels.registry.compiler_faults import Compiler, avoid_faults
from kimi_launch.kernels.registry.tuning_file import Card, Config, TuningKey, read_tuning, size_class

_log = logging.getLogger(__name__)
_tuned: dict[TuningKey, Config] = {}
_asked: dict[TuningKey, Config] | None = None


def launch_config(kernel: str, shape: tuple[int, ...], tokens: int, **default: int) -> Config:
    """Returns the tuned configuration of this launch, or else `default`.

    `default` has the settings of `CHOICES[kernel]`, and depends on `tokens` only through their class.
    Whoever chose the settings, those that this GPU's compiler would get wrong are replaced.
    """
    key = TuningKey(kernel, shape, size_class(tokens))
    config = _tuned.get(key, default)
    if compiler := this_compiler():
        config = avoid_faults(key, config, compiler)
    if _asked is not None:
        _asked[key] = config
    return config


@cache
def this_compiler() -> Compiler | None:
    """Returns None where nothing is compiled. A process launches on one kind of GPU, its current device's."""
    if not torch.cuda.is_available():
        return None
    import triton  # late: the first import fixes whether Triton interprets

    return None if triton.knobs.runtime.interpret else Compiler(triton.__version__, torch.cuda.get_device_capability())


def this_card(device: torch.device) -> Card:
    import triton  # late: the first import fixes whether Triton interprets

    if device.type != "cuda":
        return Card(device.type, (0, 0), triton.__version__)
    return Card(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device), triton.__version__)


def use_tuning(device: torch.device, file: Path | None) -> None:
    """Puts a file's configurations in force, and raises `TuningError` for a damaged one.

    Call it after `load_kernels` and before the first launch.
    """
    _tuned.clear()
    if file is None:
        return
    tuning = read_tuning(file)
    card = this_card(device) if device.type == "cuda" else None
    if tuning.card == card:
        _tuned.update(tuning.configs)
    else:  # another compiler may need more shared memory for the same tiles, so its version counts too
        _log.warning("ignoring %s, which was tuned on %s; this is %s", file, tuning.card, card or "no GPU")


def override_tuning(configs: Mapping[TuningKey, Config]) -> None:
    """Puts `configs` in force until the next `use_tuning`, in place of those that failed the self-check."""
    _tuned.update(configs)


@contextmanager
def trying(configs: Mapping[TuningKey, Config]) -> Iterator[dict[TuningKey, Config]]:
    """Puts `configs` in force for a tuner, and yields a table that receives each look-up with its answer."""
    global _tuned, _asked
    before, asked = (_tuned, _asked), dict[TuningKey, Config]()
    _tuned, _asked = {**_tuned, **configs}, asked
    try:
        yield asked
    finally:
        _tuned, _asked = before
