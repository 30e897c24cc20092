"""This module estimates by means and queueing rules how a design would serve. That only chooses what is simulated."""

import math
from dataclasses import dataclass

from kimi_launch.orchestrator.planner.demand import Demand
from kimi_launch.orchestrator.planner.designs import Design, Side
from kimi_launch.orchestrator.planner.goal import Limits

_P90_SIGMAS = 1.28
_MOST_BUSY = 0.95  # Beyond this share of the time, a queue's wait is extended in a straight line.
_ITERATIONS = 12


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """An estimate gives the figures of the slowest tenth of the requests."""

    first_token_s: float
    tokens_per_s: float
    running: float  # the requests in a decode replica at a busy moment

    def headroom(self, limits: Limits) -> float:
        return min(limits.headrooms(self.first_token_s, self.tokens_per_s))


def estimate(design: Design, demand: Demand, share: float) -> Estimate:
    """Estimates one copy of the design under this share of the workload."""
    prefill, decode = design.sides[0], design.sides[-1]
    times, prefill_times = decode.instance.timings, prefill.instance.timings
    missed = _missed(prefill, demand, share)
    new_tokens = demand.new_tokens + missed * (demand.prompt_tokens - demand.new_tokens)
    if prefill is not decode and demand.requests_per_s is None:
        new_tokens += demand.answer_tokens  # Only the decode side has cached an agent's last answer.
    prefill_s, work_s = prefill_times.prefill_s(new_tokens), prefill_times.prefill_work_s(new_tokens)
    most = _most_streams(decode, demand)

    def speed(streams: float, in_prefills: float) -> float:
        round_s = times.seconds_a_round(min(streams, most))
        return times.tokens_a_step * ((1 - in_prefills) / round_s + in_prefills / (round_s + times.chunk_s))

    agents = demand.conversations * share / decode.replicas if demand.requests_per_s is None else math.inf
    streams = in_prefills = rate = 0.0
    for _ in range(_ITERATIONS):
        answer_s = demand.answer_tokens / speed(streams, in_prefills)
        if demand.requests_per_s is None:
            rate = (rate + demand.conversations * share / (demand.pause_s + prefill_s + answer_s)) / 2
        else:
            rate = demand.requests_per_s * share
        streams = rate * answer_s / decode.replicas
        if prefill is decode:  # One replica's prefill holds up the streams of all.
            in_prefills = 1 - (1 - min(rate * prefill_s / decode.replicas, 1)) ** decode.replicas
    running = min(streams + _P90_SIGMAS * math.sqrt(streams * max(1 - streams / agents, 0)), agents)
    busy = rate * work_s / prefill.replicas
    queue_s = 2 * work_s * busy / (1 - min(busy, _MOST_BUSY))
    room_s = max(running / most - 1, 0) * answer_s
    long_prefill_s = prefill_times.prefill_s(demand.prompt_tokens if missed > 0.1 else demand.new_tokens_p90)
    return Estimate(
        first_token_s=long_prefill_s + queue_s + room_s + times.seconds_a_round(min(running, most)),
        tokens_per_s=speed(running, 1 - (1 - in_prefills) ** 1.5),
        running=running,
    )


def capacity(design: Design, demand: Demand, limits: Limits, least: float) -> float:
    """Returns the largest share that one copy serves within the limits. It is below `least` if that is too much."""
    low, high = least, 2.0
    if (headroom := estimate(design, demand, low).headroom(limits)) < 1:
        return least * headroom
    for _ in range(_ITERATIONS):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if estimate(design, demand, middle).headroom(limits) >= 1 else (low, middle)
    return low


def _most_streams(side: Side, demand: Demand) -> float:
    inputs = side.instance.inputs
    fitting = inputs.budget.capacity.kv_tokens / (demand.prompt_tokens + demand.answer_tokens)
    return max(min(inputs.settings.max_batch_size, fitting), 1)


def _missed(side: Side, demand: Demand, share: float) -> float:
    """Returns the share of the agents' histories that the caches lose. A trace's own misses are left to its trial."""
    settings = side.instance.inputs.settings
    if not settings.enable_block_reuse:
        return 1.0
    held = max(side.instance.inputs.budget.capacity.kv_tokens, side.instance.host_tokens(settings.host_cache_size))
    return max(1 - held * side.replicas / (demand.reused_tokens * share), 0) if demand.requests_per_s is None else 0.0
