"""A recipe's shapes and GPU decide which kernels may run each operator, whatever a node has installed."""

from kimi_launch.kernels.registry.attention_kernels import SPARSE_MLA_KERNEL
from kimi_launch.kernels.registry.expert_kernels import EXPERT_KERNELS, ExpertsShape
from kimi_launch.kernels.registry.numba_install import numba_absence
from kimi_launch.kernels.registry.operators import DENSE_LINEAR, OPERATORS
from kimi_launch.workers.spec.attention_shapes import ATTENTION_SHAPES
from kimi_launch.workers.spec.settings import EngineSettings


def experts_shape(settings: EngineSettings) -> ExpertsShape:
    model, moe, parallel_config = settings.model, settings.model.moe, settings.parallel_config
    return ExpertsShape(
        hidden=model.expert_hidden_size,
        width=-(-moe.moe_intermediate_size // parallel_config.moe_tp_size),
        held=moe.num_experts // parallel_config.ep_size,
        num_experts=moe.num_experts,
        top_k=moe.num_experts_per_token,
        soft_caps=model.situ_caps,
        dtype=settings.dtype,
        mxfp4=moe.mxfp4,
        fp8_activations=settings.fp8_activations,
        capability=settings.kernels.capability,
    )


_SHAPES = ATTENTION_SHAPES | {"experts": experts_shape}


def operator_shape(settings: EngineSettings, operator: str) -> object:
    """Returns what the `misfit` of that operator's candidates takes."""
    return _SHAPES[operator](settings)


def flashinfer_misfits(settings: EngineSettings, operator: str) -> dict[str, str | None]:
    """Returns each of FlashInfer's permitted kernels, with why it cannot take the recipe's shapes, or None."""
    kernels = settings.kernels.permitted_flashinfer(operator)
    return {kernel.name: kernel.misfit(operator_shape(settings, operator)) for kernel in kernels}


def fitting_flashinfer(settings: EngineSettings, operator: str) -> list[str]:
    """With no self-check nothing is compared or timed, and only MLA decode, which preflight names, leaves Triton."""
    if not settings.self_check and operator != "mla_decode":
        return []
    if settings.skips(operator):
        return []  # A node that lacks FlashInfer then has no fallback to warn of.
    return [name for name, misfit in flashinfer_misfits(settings, operator).items() if misfit is None]


def operators_of(settings: EngineSettings) -> tuple[str, ...]:
    return (*OPERATORS, DENSE_LINEAR) if any(map(settings.kernels.permits_numba, OPERATORS)) else OPERATORS


def runs_numba(settings: EngineSettings, operator: str | None = None) -> bool:
    """Tells whether a rank on this machine would run that operator on Numba, or any operator."""
    policy = settings.kernels
    is_permitted = any(map(policy.permits_numba, [operator] if operator else OPERATORS))
    return is_permitted and (policy.backend == "numba" or numba_absence() is None)


def candidates(settings: EngineSettings, operator: str) -> list[str]:
    """Returns the backends that may run an operator, best first. A backend that the recipe names is the only one."""
    policy = settings.kernels
    optional = ["numba"] if policy.permits_numba(operator) else fitting_flashinfer(settings, operator)
    backends = [*optional, policy.backends()[operator]] if operator in OPERATORS else [*optional, "torch"]
    if policy.names(operator):
        return backends[:1]
    return backends if "torch" in backends else [*backends, "torch"]


def flashinfer_experts_bytes(settings: EngineSettings, tokens: int) -> int:
    """Returns the most that FlashInfer's experts may borrow for a call. Preflight cannot know which kernel will win."""
    kernels = (EXPERT_KERNELS[name] for name in fitting_flashinfer(settings, "experts"))
    return max((kernel.workspace_bytes(experts_shape(settings), tokens) for kernel in kernels), default=0)


def flashinfer_sparse_mla_bytes(settings: EngineSettings, tokens: int, heads: int) -> int:
    """Returns what FlashInfer's sparse MLA may borrow for a call, if it could win."""
    dsa, fits = settings.model.dsa, fitting_flashinfer(settings, "sparse_mla")
    return SPARSE_MLA_KERNEL.workspace_bytes(tokens, heads, dsa.index_topk) if dsa and fits else 0
