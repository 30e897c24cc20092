"""At the start of a launch, the audit compares preflight's prediction with what the ranks really find."""

from collections.abc import Iterator, Mapping

from kimi_launch.orchestrator.config.hardware import size_text
from kimi_launch.orchestrator.preflight.budget import Budget
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.sizing import block_residual_bytes, image_feature_bytes
from kimi_launch.workers.spec.status import RankStatus

TOLERANCE = 0.01  # of a GPU's memory; drivers differ by about half of this

Statuses = Mapping[str, RankStatus]  # by the rank's name in messages


def audit_gpus(budget: Budget, statuses: Statuses) -> Iterator[str]:
    """Runs before the load. Raises if the recipe cannot work on these GPUs, and yields what is merely different."""
    readings = {rank: status.gpu for rank, status in statuses.items() if status.gpu}
    if not readings or (gpu := budget.gpu) is None:
        return
    for rank, found in readings.items():
        if found.capability != gpu.capability:
            raise LaunchError(
                f"{rank} has a {found.name} (sm_{found.capability[0]}{found.capability[1]}), and the recipe was "
                f"checked for a {gpu.name}; pass the right --gpu"
            )
    rank, found = min(readings.items(), key=lambda reading: reading[1].free_bytes)
    predicted = budget.free_after_load + budget.resident_bytes
    free = f"{rank} has {size_text(found.free_bytes)} free of its {found.name}'s {size_text(found.total_bytes)}"
    if budget.sizes_given(found.free_bytes - budget.resident_bytes).pages < budget.needed_pages:
        raise LaunchError(
            f"{free}, which is too little: preflight counted on {size_text(predicted)}\n"
            "  look for other processes with nvidia-smi, or lower max_seq_len or max_batch_size"
        )
    if found.free_bytes < predicted - TOLERANCE * gpu.memory_bytes:
        yield f"{free}, and preflight counted on {size_text(predicted)}; the cache will be smaller"


def audit_load(budget: Budget, before: Statuses, after: Statuses) -> Iterator[str]:
    """Runs after the load, and yields a warning for each rank whose real bytes are not the predicted ones."""
    predicted = budget.weights_bytes + block_residual_bytes(budget.settings) + image_feature_bytes(budget.settings)
    for rank, status in after.items():
        earlier = before[rank].gpu
        if status.weights_bytes != budget.weights_bytes:
            yield f"{rank} holds {status.weights_bytes:,} bytes of weights, not the predicted {budget.weights_bytes:,}"
        elif earlier and status.gpu:
            taken = earlier.free_bytes - status.gpu.free_bytes
            if taken > predicted + TOLERANCE * budget.capacity_bytes:
                yield f"the load took {size_text(taken)} of {rank}'s GPU, not the predicted {size_text(predicted)}"


def summary(budget: Budget, status: RankStatus) -> str:
    def beside(real: str, predicted: str) -> str:
        return f"{real} ({'as predicted' if real == predicted else f'predicted: {predicted}'})"

    weights = beside(size_text(status.weights_bytes), size_text(budget.weights_bytes))
    tokens = beside(f"{status.cache_tokens:,} tokens", f"{budget.capacity.kv_tokens:,} tokens")
    return f"a rank's weights take {weights}; a replica's cache holds {tokens}"
