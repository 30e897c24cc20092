"""One operator may have a kernel for each size class. A call's shapes alone decide, so a graph replays the choice."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from kimi_launch.kernels.registry.tuning_file import SIZE_CLASSES, size_class

Kernel = Callable[..., Any]

_RUNS = 7  # the place of `runs` among the arguments of `mla_decode`


class CallClass(NamedTuple):
    """The calls of one class share a kernel."""

    operator: str
    verifying: bool  # MLA decode of runs of drafts, for which another kernel may be best
    size_class: int

    @classmethod
    def of(cls, operator: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "CallClass":
        """An operator's first argument has a row for each token, or is a tuple of such tensors."""
        rows = args[0] if isinstance(args[0], Tensor) else args[0][0]
        verifying = operator == "mla_decode" and (args[_RUNS] if len(args) > _RUNS else kwargs.get("runs")) is not None
        return cls(operator, verifying, size_class(max(len(rows), 1)))


class SizeDispatch:
    """This version of an operator passes each call to its class's kernel, or to that of the nearest class."""

    def __init__(self, operator: str, kernels: Mapping[CallClass, Kernel]) -> None:
        self._operator = operator
        every = [CallClass(operator, verifying, size) for verifying in (False, True) for size in SIZE_CLASSES]
        self._kernels = {calls: kernels[min(kernels, key=_distance_from(calls))] for calls in every}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kernels[CallClass.of(self._operator, args, kwargs)](*args, **kwargs)


def _distance_from(calls: CallClass) -> Callable[[CallClass], tuple[bool, int]]:
    return lambda other: (other.verifying != calls.verifying, abs(other.size_class - calls.size_class))
