"""An operator whose size classes have chosen different kernels gets a dispatch among them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kimi_launch.kernels import suite
from kimi_launch.kernels.registry.dispatch import CallClass, Kernel, SizeDispatch
from kimi_launch.workers.model.context import ModelContext
from kimi_launch.workers.spec.status import KernelChoice
from kimi_launch.workers.startup.self_check.probe_steps import ProbeSteps


def dispatching(kernels: suite.Kernels, choices: Sequence[KernelChoice], device: torch.device) -> suite.Kernels:
    mixed: dict[str, Any] = {name: SizeDispatch(name, by_class) for name, by_class in _mixed(choices, device).items()}
    return replace(kernels, **mixed)


def meet_every_variant(ctx: ModelContext, choices: Sequence[KernelChoice]) -> None:
    """Takes each dispatched kernel through the self-check's steps at every size, and compares nothing.

    The warm-up alone would not do: the variant for 48 tokens may first appear at 64, which go to another kernel.
    """
    mixed = _mixed(choices, ctx.parallel_state.device)
    if not mixed:
        return
    every: dict[str, Any] = {name: partial(_call_each, dict.fromkeys(each.values())) for name, each in mixed.items()}
    probes = ProbeSteps(replace(ctx, kernels=replace(ctx.kernels, **every)))
    for step in probes.steps:
        probes.run(step)


def _call_each(kernels: Iterable[Kernel], /, *args: Any, **kwargs: Any) -> Any:
    return [kernel(*args, **kwargs) for kernel in kernels][-1]


def _mixed(choices: Sequence[KernelChoice], device: torch.device) -> dict[str, dict[CallClass, Kernel]]:
    chosen: dict[str, dict[CallClass, str]] = defaultdict(dict)
    for choice in choices:
        chosen[choice.operator][CallClass(choice.operator, choice.verifying, choice.min_tokens)] = choice.backend
    return {
        operator: {calls: suite.load_kernel(operator, backend, device) for calls, backend in backends.items()}
        for operator, backends in chosen.items()
        if len(set(backends.values())) > 1
    }
