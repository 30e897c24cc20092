"""An operator's call is taken from a real step, so that it can be made again."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from kimi_launch.kernels.registry.operators import OPERATORS
from kimi_launch.kernels.suite import Kernels, load_kernels
from kimi_launch.workers.startup.self_check import allowed_differences
from kimi_launch.workers.startup.self_check.arguments import named_tensors, shapes_text, twin_of
from kimi_launch.workers.startup.self_check.tolerances import differences


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Call:
    operator: str
    arguments: dict[str, Any]

    @cached_property
    def shapes(self) -> str:
        return shapes_text(self.arguments)

    def on(self, kernels: Kernels) -> Callable[[], Any]:
        return partial(getattr(kernels, self.operator), **self.arguments)


def torch_version(operator: str, device: torch.device) -> Callable[..., Any]:
    return getattr(load_kernels(dict.fromkeys(OPERATORS, "torch"), device), operator)


class Reference:
    """This is the torch version's outcome. It keeps its own copy of the arguments, which timing goes on to change."""

    def __init__(self, call: Call) -> None:
        _, tensor = next(named_tensors(call.arguments))
        self._dtype = torch.bfloat16 if tensor.is_cuda else torch.float32
        self._operator, self._given = call.operator, twin_of(call.arguments)
        self._torch = torch_version(call.operator, tensor.device)
        self._expected = self._outcome(self._torch)

    def check(self, kernels: Kernels) -> Any:
        return self.check_kernel(getattr(kernels, self._operator), "triton")

    def check_kernel(self, kernel: Callable[..., Any], backend: str) -> Any:
        """Returns the kernel's result, or raises `Mismatch` by the self-check's measure."""
        outcome = self._outcome(kernel)
        actual, expected = dict(named_tensors(outcome)), dict(named_tensors(self._expected))
        both = allowed_differences.ComparedCall(self._torch, self._given, actual, expected)
        for each in differences(self._operator, backend, both, self._dtype):
            if not each.severity <= 1:
                raise Mismatch(f"{each.where} is {each.error:.2g} from torch's, and may be {each.tolerance:g}")
        return outcome["result"]

    def _outcome(self, kernel: Callable[..., Any]) -> dict[str, Any]:
        arguments = twin_of(self._given)
        return {"result": kernel(**arguments), **arguments}
