"""A recipe's shapes and GPU decide which kernels may run each operator, whatever a node has installed."""

from kimi_launch.workers.spec.attention_shapes import ATTENTION_SHAPES
from kimi_launch.workers.spec.settings import EngineSettings

_SHAPES = ATTENTION_SHAPES


def flashinfer_misfits(settings: EngineSettings, operator: str) -> dict[str, str | None]:
    """Returns each of FlashInfer's permitted kernels, with why it cannot take the recipe's shapes, or None."""
    kernels = settings.kernels.permitted_flashinfer(operator)
    return {kernel.name: kernel.misfit(_SHAPES[operator](settings)) for kernel in kernels}


def fitting_flashinfer(settings: EngineSettings, operator: str) -> list[str]:
    return [name for name, misfit in flashinfer_misfits(settings, operator).items() if misfit is None]


def candidates(settings: EngineSettings, operator: str) -> list[str]:
    """Returns the backends that may run an operator, best first. A backend that the recipe names is the only one."""
    policy = settings.kernels
    backends = [*fitting_flashinfer(settings, operator), policy.backends()[operator]]
    if policy.names(operator):
        return backends[:1]
    return backends if "torch" in backends else [*backends, "torch"]
