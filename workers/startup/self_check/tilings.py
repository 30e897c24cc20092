"""When a kernel's usual tiling disagrees with torch, these are the others to try."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from kimi_launch.kernels.registry.tuning_file import CHOICES, SIZE_CLASSES, Config, TuningKey

MAX_ALTERNATIVES = 8  # for one kernel; each costs a compilation


class Retiling(NamedTuple):
    """A retiling pairs a launch configuration that failed with the one that agreed with torch in its place."""

    key: TuningKey
    failed: Config
    replacement: Config
    fault: str

    def rejects(self, key: TuningKey, config: Config) -> bool:
        """A variant that has failed is trusted at no size, since a race can pass by luck."""
        return (key.kernel, key.shape, config) == (self.key.kernel, self.key.shape, self.failed)


def alternatives(key: TuningKey, failed: Config, agreed: Mapping[TuningKey, Config]) -> Iterator[Config]:
    """Yields what has `agreed` at the nearest step sizes, and then `failed` with one setting changed."""
    same_kernel = [other for other in agreed if (other.kernel, other.shape) == (key.kernel, key.shape)]
    known = [agreed[other] for other in sorted(same_kernel, key=lambda other: abs(other.size_class - key.size_class))]
    distinct = {tuple(sorted(config.items())): config for config in (failed, *known, *_neighbours(key, failed))}
    return islice(distinct.values(), 1, 1 + MAX_ALTERNATIVES)


def _neighbours(key: TuningKey, config: Config) -> Iterator[Config]:
    """Smaller values come first, since a kernel that does not compile has usually run out of something."""
    choices = CHOICES[key.kernel]
    for name, values in choices.items():
        if smaller := [value for value in values if value < config[name]]:
            yield {**config, name: max(smaller)}
    for name, values in choices.items():
        if larger := [value for value in values if value > config[name]]:
            yield {**config, name: min(larger)}


def tiling_text(config: Config) -> str:
    return ", ".join(f"{name}={value}" for name, value in config.items())


def distinct_changes(retilings: list[Retiling]) -> Iterable[tuple[Retiling, list[int]]]:
    """Gives each distinct change of tiling once, with the size classes to which it applies in the end."""
    first = {retiling.key: retiling for retiling in reversed(retilings)}
    last = {retiling.key: retiling.replacement for retiling in retilings}
    changes: dict[tuple[object, ...], tuple[Retiling, list[int]]] = {}
    for key, replacement in last.items():
        change = (key.kernel, tiling_text(first[key].failed), tiling_text(replacement))
        changes.setdefault(change, (first[key]._replace(replacement=replacement), []))[1].append(key.size_class)
    return changes.values()


def size_classes_text(size_classes: Collection[int]) -> str:
    """Returns the range that they span, such as `256 to 1,023` or `4,096 or more`."""
    least, following = min(size_classes), [size for size in SIZE_CLASSES if size > max(size_classes)]
    return f"{least:,} to {following[0] - 1:,}" if following else f"{least:,} or more"
