"""One call of an operator is made by torch's version, and then by a kernel on copies of the same arguments."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_launch.kernels.registry.support import is_repeatable
from kimi_launch.workers.spec.errors import error_summary
from kimi_launch.workers.startup.rivals import in_own_layout
from kimi_launch.workers.startup.self_check.allowed_differences import ComparedCall
from kimi_launch.workers.startup.self_check.arguments import named_tensors, shapes_text, twin_of
from kimi_launch.workers.startup.self_check.tolerances import Difference, differences, unrepeated


class Outcome(NamedTuple):
    """An outcome says how a kernel did in one call. It has no `worst` difference if it raised."""

    fault: str | None
    worst: Difference | None = None


class Comparison:
    """A comparison calls torch's version on the step's own arguments, and then tries kernels against its `result`."""

    def __init__(
        self,
        operator: str,
        torch_version: Callable[..., Any],
        arguments: inspect.BoundArguments,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._operator, self._torch_version = operator, torch_version
        self._dtype, self._device = dtype, device
        self._signature = arguments.signature
        self._given = twin_of(arguments.arguments)
        self.shapes = shapes_text(self._given)
        self.result = torch_version(*arguments.args, **arguments.kwargs)
        self._expected = dict(named_tensors({"result": self.result, **arguments.arguments}))
        self.wait()

    def try_kernel(self, kernel: Callable[..., Any], backend: str) -> Outcome:
        """The kernel must agree with torch, and give the same bits when it is called again if it is repeatable."""
        try:
            first, second = self._run(kernel, backend), self._run(kernel, backend)
        except Exception as error:
            return Outcome(f"raised {error_summary(error)}")
        repeatable = is_repeatable(self._operator, backend)
        found = (
            difference
            for run in ([first] if repeatable else [first, second])
            for difference in differences(self._operator, backend, self._beside_torch(run), self._dtype)
        )
        worst = max(found, key=lambda difference: difference.severity)
        if worst.severity > 1:
            return Outcome(
                f"differs from torch's: the relative error in {worst.where} is {worst.error:.2g}, "
                f"and rounding explains at most {worst.tolerance:g}",
                worst,
            )
        if repeatable and (name := unrepeated(self._operator, self._beside_torch(first), self._beside_torch(second))):
            return Outcome(f"gives other bits in {name} when a call is repeated, which suggests a race", worst)
        return Outcome(None, worst)

    def _run(self, kernel: Callable[..., Any], backend: str) -> dict[str, Tensor]:
        own = inspect.BoundArguments(self._signature, twin_of(self._given))
        result = kernel(*in_own_layout(self._operator, backend, own.args), **own.kwargs)
        self.wait()
        return dict(named_tensors({"result": result, **own.arguments}))

    def _beside_torch(self, actual: dict[str, Tensor]) -> ComparedCall:
        return ComparedCall(self._torch_version, self._given, dict(actual), dict(self._expected))

    def wait(self) -> None:
        """A GPU reports a fault late, and the next kernel would get the blame."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
