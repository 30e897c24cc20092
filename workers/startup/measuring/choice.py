"""The same times give the same choice: first each operator's weight layout, and then a kernel for each class."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from kimi_launch.kernels.registry.dispatch import CallClass
from kimi_launch.kernels.registry.support import weight_layout
from kimi_launch.workers.spec.status import KernelChoice
from kimi_launch.workers.startup.measuring.times import Times


def median_times(of_ranks: Sequence[Times]) -> Times:
    """A median is not swayed by one GPU that was busy or slow. What one rank cannot capture, none may."""
    times: Times = defaultdict(dict)
    for calls, seconds in of_ranks[0].items():
        for backend in seconds:
            each = [own[calls][backend] for own in of_ranks if calls in own]
            times[calls][backend] = math.inf if math.inf in each else median(each)
    return dict(times)


def choose(times: Times) -> dict[CallClass, str]:
    """Returns each class's fastest kernel, among those that read the layout which is best for the whole operator."""
    chosen: dict[CallClass, str] = {}
    for operator in dict.fromkeys(calls.operator for calls in times):
        own = {calls: seconds for calls, seconds in times.items() if calls.operator == operator}
        layouts: dict[str | None, list[str]] = defaultdict(list)
        backends = list(next(iter(own.values())))
        # Prefills are timed eagerly and may yet be captured, so what fails in one class is taken in none.
        sound = [each for each in backends if all(seconds[each] < math.inf for seconds in own.values())]
        for backend in sound or backends:
            layouts[weight_layout(operator, backend)].append(backend)
        chosen |= min((_fastest(own, alike) for alike in layouts.values()), key=lambda each: _cost(own, each))
    return chosen


def _fastest(times: Times, backends: Iterable[str]) -> dict[CallClass, str]:
    return {calls: min(backends, key=seconds.__getitem__) for calls, seconds in times.items()}


def _cost(times: Times, chosen: dict[CallClass, str]) -> float:
    """Twice as fast is worth the same in every class, or the largest prefill alone would decide."""
    return sum(math.log(times[calls][backend]) for calls, backend in chosen.items())


def choice_table(times: Times) -> tuple[KernelChoice, ...]:
    return tuple(
        KernelChoice(
            operator=calls.operator,
            verifying=calls.verifying,
            min_tokens=calls.size_class,
            backend=backend,
            microseconds={name: round(each * 1e6, 1) for name, each in times[calls].items() if each < math.inf},
        )
        for calls, backend in choose(times).items()
    )
