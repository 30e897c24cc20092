"""At the start of a launch, the audit compares preflight's prediction with what the ranks really find."""

from collections.abc import Iterator, Mapping, Sequence

from kimi_launch.orchestrator.config.hardware import size_text
from kimi_launch.orchestrator.preflight.budget import Budget
from kimi_launch.orchestrator.preflight.rank_budget import RankBudget
from kimi_launch.workers.spec.errors import LaunchError
from kimi_launch.workers.spec.memory.sizing import block_residual_bytes, image_feature_bytes
from kimi_launch.workers.spec.status import RankStatus

TOLERANCE = 0.01  # of a GPU's memory; drivers differ by about half of this

Statuses = Mapping[str, RankStatus]  # of all ranks in order, by their names in messages


def audit_gpus(budget: Budget, statuses: Statuses) -> Iterator[str]:
    """Runs before the load. Raises if the recipe cannot work on these GPUs, and yields what is merely different."""
    readings = {rank: status.gpu for rank, status in statuses.items() if status.gpu}
    budgets = _budgets(budget, statuses)
    if not readings or (gpu := budget.gpu) is None:
        return
    for rank, found in readings.items():
        if found.capability != gpu.capability:
            raise LaunchError(
                f"{rank} has a {found.name} (sm_{found.capability[0]}{found.capability[1]}), and the recipe was "
                f"checked for a {gpu.name}; pass the right --gpu"
            )
    findings = []
    for stage in budget.stages:
        own = {rank: found for rank, found in readings.items() if budgets[rank] is stage}
        if not own:
            continue
        rank, found = min(own.items(), key=lambda reading: reading[1].free_bytes)
        predicted = stage.free_after_load + stage.resident_bytes
        free = f"{rank} has {size_text(found.free_bytes)} free of its {found.name}'s {size_text(found.total_bytes)}"
        if stage.sizes_given(found.free_bytes - stage.resident_bytes).pages < stage.needed_pages:
            raise LaunchError(
                f"{free}, which is too little: preflight counted on {size_text(predicted)}\n"
                "  look for other processes with nvidia-smi, or lower max_seq_len or max_batch_size"
            )
        if found.free_bytes < predicted - TOLERANCE * gpu.memory_bytes:
            findings.append(f"{free}, and preflight counted on {size_text(predicted)}; the cache will be smaller")
    yield from findings


def audit_load(budget: Budget, before: Statuses, after: Statuses) -> Iterator[str]:
    """Runs after the load, and yields a warning for each rank whose real bytes are not the predicted ones."""
    for rank, stage in _budgets(budget, after).items():
        status, earlier = after[rank], before[rank].gpu
        predicted = stage.weights_bytes + block_residual_bytes(stage.settings) + image_feature_bytes(stage.settings)
        if status.weights_bytes != stage.weights_bytes:
            yield f"{rank} holds {status.weights_bytes:,} bytes of weights, not the predicted {stage.weights_bytes:,}"
        elif earlier and status.gpu:
            taken = earlier.free_bytes - status.gpu.free_bytes
            if taken > predicted + TOLERANCE * stage.capacity_bytes:
                yield f"the load took {size_text(taken)} of {rank}'s GPU, not the predicted {size_text(predicted)}"


def audit_holders(statuses: Statuses) -> Iterator[str]:
    for rank, status in statuses.items():
        if status.holder_fault:
            yield f"{rank} {status.holder_fault}, so it owns its weights, and a restart will read them again"


def summary(budget: Budget, statuses: Sequence[RankStatus]) -> str:
    """Sets the fullest stage's weights and a replica's cache beside their predictions."""

    def beside(real: str, predicted: str) -> str:
        return f"{real} ({'as predicted' if real == predicted else f'predicted: {predicted}'})"

    fullest = statuses[budget.fullest_stage * budget.settings.parallel_config.tp_size]
    where = f"in stage {budget.fullest_stage}, the fullest, " if len(budget.stages) > 1 else ""
    weights = beside(size_text(fullest.weights_bytes), size_text(budget.weights_bytes))
    tokens = beside(f"{statuses[0].cache_tokens:,} tokens", f"{budget.capacity.kv_tokens:,} tokens")
    return f"{where}a rank's weights take {weights}; a replica's cache holds {tokens}"


def _budgets(budget: Budget, statuses: Statuses) -> dict[str, RankBudget]:
    return {rank: budget.for_rank(index) for index, rank in enumerate(statuses)}
