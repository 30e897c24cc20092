"""These rules say whether the two sides of `disaggregation` can exchange a cache."""

from collections.abc import Callable, Iterator

from kimi_launch.orchestrator.hub.drafters import drafter_of
from kimi_launch.orchestrator.preflight.input import PreflightInput
from kimi_launch.orchestrator.preflight.report import Changes
from kimi_launch.orchestrator.recipe.sides import misplaced_keys
from kimi_launch.workers.spec.settings import EngineSettings, Role

# Both sides must have the same of these. Each gives the value in force.
AGREED_KEYS: dict[str, Callable[[EngineSettings], object]] = {
    "dtype": lambda settings: settings.dtype,
    "kv_cache_config.dtype": lambda settings: "fp8" if settings.fp8_cache else "auto",
    "kv_cache_config.tokens_per_block": lambda settings: settings.tokens_per_block,
    "max_seq_len": lambda settings: settings.max_seq_len,
}


def handover_obstacles(inputs: PreflightInput, yielding: Role = "prefill") -> Iterator[tuple[str, Changes]]:
    """Yields each reason why a request could not move between the sides, with the change that removes it.

    Where the sides disagree, the change is to the `yielding` one.
    """
    if inputs.recipe.disaggregation is None:
        return
    for key in misplaced_keys(inputs.recipe):
        yield f"{key} cannot differ between the sides; set {key.split('.', 2)[2]} at the top level", {key: None}
    prefill, decode = inputs.sides
    for key, value_in in AGREED_KEYS.items():
        if (theirs := value_in(prefill.settings)) != (ours := value_in(decode.settings)):
            message = f"{key} is {theirs} on the prefill side and {ours} on the decode side, and they must agree"
            yield message, {f"disaggregation.{yielding}.{key}": ours if yielding == "prefill" else theirs}
    longest = min(side.settings.max_seq_len for side in inputs.sides)
    if min(prefill.settings.max_prompt_tokens, longest) != min(decode.settings.max_prompt_tokens, longest):
        message = "the sides take prompts of different lengths, since enable_chunked_prefill is off"
        yield message, {f"disaggregation.{side.role}.enable_chunked_prefill": True for side in inputs.sides}
    if _drafter(decode) and _drafter(decode) != _drafter(prefill) and (speculation := decode.recipe.speculative_config):
        same = speculation.model_dump(exclude_unset=True) | {"taps": speculation.taps}
        same["speculative_model"] = drafter_of(decode.recipe, inputs.model)
        message = "the decode side drafts with DSpark, so the prefill side must write the same drafter's context rows"
        yield message, {f"disaggregation.{yielding}.speculative_config": same if yielding == "prefill" else None}


def _drafter(side: PreflightInput) -> tuple[str, str] | None:
    """Returns all that decides the drafter's rows."""
    name, speculation = drafter_of(side.recipe, side.model), side.recipe.speculative_config
    return (name, speculation.taps) if name and speculation else None
