"""This module reads a simulation's totals as shares of a step's time, and names the bottleneck in one sentence."""

from collections.abc import Mapping

from kimi_launch.orchestrator.simulator.usage import LACKS, PART, PREFILL_SIDE, STAGE
from kimi_launch.orchestrator.utils.text import counted
from kimi_launch.orchestrator.workloads.figures import Figures
from kimi_launch.workers.spec.settings import EngineSettings


def stages_busy(totals: Mapping[str, float], settings: EngineSettings) -> list[float]:
    """Returns the share of the time with work in which each stage's devices worked, if there are several stages."""
    num_stages, busy_s = settings.parallel_config.pp_size, _busy_s(totals)
    return [totals[f"{STAGE}{index}"] / busy_s for index in range(num_stages)] if num_stages > 1 and busy_s > 0 else []


def step_time(totals: Mapping[str, float], settings: EngineSettings) -> dict[str, float]:
    """Returns each part's share of the time in which there was work."""
    parts = {name.removeprefix(PART): seconds for name, seconds in totals.items() if name.startswith(PART)}
    between_steps = "host" if settings.parallel_config.pp_size == 1 else "waiting for other stages"
    parts[between_steps] = parts.get(between_steps, 0.0) + max(_busy_s(totals) - sum(parts.values()), 0.0)
    whole = sum(parts.values())
    return {name: seconds / whole for name, seconds in parts.items() if seconds} if whole else {}


def prefill_balance(totals: Mapping[str, float]) -> float | None:
    """Returns the replicas' mean tokens over the busiest one's, in the steps with a prefill."""
    most = totals["prefill_step_most_tokens"]
    return totals["prefill_step_tokens"] / most if most else None


def prefill_side_note(totals: Mapping[str, float]) -> str:
    prompts = counted(round(totals["handed_over_requests"]), "prompt")
    took = f"took {prompts}, and was busy {_prefill_side_busy(totals):.0%} of the time"
    return f"The prefill side {took}. The parts of a step are the decode side's."


def _prefill_side_busy(totals: Mapping[str, float]) -> float:
    elapsed_s = totals[f"{PREFILL_SIDE}elapsed_s"]
    return 1 - totals[f"{PREFILL_SIDE}idle_s"] / elapsed_s if elapsed_s else 0.0


def bottleneck(totals: Mapping[str, float], figures: Figures, settings: EngineSettings) -> str:
    """Returns the sentence. Ranks that mostly sleep still have a bottleneck if a queue forms whenever they work."""
    if not (shares := step_time(totals, settings)) or not totals["steps"]:
        return "no request was served, so there is none."
    if (busy := _prefill_side_busy(totals)) > 0.9:
        advice = "add instances there, or raise disaggregation.min_remote_tokens"
        return f"the prefill side, which is busy {busy:.0%} of the time; {advice}."
    part = max(shares, key=shares.__getitem__)
    largest = f"{part} ({shares[part]:.0%})"
    if (idle := totals["idle_s"] / totals["elapsed_s"]) <= 0.5:
        return _cause(totals, figures, settings, largest)
    asleep = f"the ranks sleep {idle:.0%} of the time"
    if sum(_waiting(totals).values()) < 1:
        return f"none at this load, as {asleep}; a step's largest part is {largest}."
    return f"{asleep}, but in bursts, {_cause(totals, figures, settings, largest)}"


def _cause(totals: Mapping[str, float], figures: Figures, settings: EngineSettings, largest: str) -> str:
    """Tries the causes from the one that an operator can do most about."""
    busy_s = _busy_s(totals)
    prefill = min(totals["prefill_s"] / busy_s, 1.0)
    in_prefill = f"steps with a prefill take {prefill:.0%} of the time"
    recomputed, balance = figures.prefilled_over_new_tokens or 0.0, prefill_balance(totals) or 1.0
    waiting, running = _waiting(totals), totals["running_s"] / busy_s
    if recomputed > 1.5 and prefill > 0.3:
        return (
            f"cache misses: {in_prefill}, and compute {recomputed:.1f} times the new tokens; {_more_cache(settings)}."
        )
    if balance < 0.5 and prefill > 0.3:
        return (
            f"uneven prefills: {in_prefill}, and the ranks are {balance:.0%} busy in them, waiting for the busiest; "
            "at this load, try enable_attention_dp=false."
        )
    prefill_bound = f"prefill: {in_prefill}, and a step's largest part is {largest}; add GPUs, or send less."
    if prefill > 0.75:  # Any queue is then its effect.
        return prefill_bound
    if waiting["slots"] > max(0.1 * running, waiting["pages"]):
        return f"the batch is full, and {waiting['slots']:.1f} requests wait on average; raise max_batch_size."
    if waiting["pages"] > 0.1 * running:
        return f"the KV cache is full, and {waiting['pages']:.1f} requests wait on average; {_more_pages(settings)}."
    if prefill > 0.5 or waiting["tokens"] > 0.1 * running:
        return prefill_bound
    advice = "add GPUs, or send less" if settings.max_draft_len else "speculative_config may speed each user up"
    if settings.parallel_config.dp_size > max(running, 1):
        advice = "that leaves replicas with none, so try enable_attention_dp=false"
    return f"decoding, with {running:.1f} requests running on average; a step's largest part is {largest}; {advice}."


def _waiting(totals: Mapping[str, float]) -> dict[str, float]:
    """Returns the mean number of requests that wait for each thing, while there is work."""
    return {lack: totals[f"waiting_for_{lack}_s"] / _busy_s(totals) for lack in LACKS}


def _busy_s(totals: Mapping[str, float]) -> float:
    return totals["elapsed_s"] - totals["idle_s"]


def _more_cache(settings: EngineSettings) -> str:
    if not settings.enable_block_reuse:
        return "set kv_cache_config.enable_block_reuse=true"
    return f"raise kv_cache_config.host_cache_size, or {_more_pages(settings)}"


def _more_pages(settings: EngineSettings) -> str:
    if settings.kv_cache_max_tokens is not None:
        return "raise kv_cache_config.max_tokens"
    return "raise decode_context_parallel_size" if settings.parallel_config.num_kv_replicas > 1 else "add GPUs"
