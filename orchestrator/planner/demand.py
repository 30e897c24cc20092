"""This module reduces a workload to the means that an estimate needs, and cuts out a part of it for a trial."""

from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np

from kimi_launch.orchestrator.workloads.agents import Agents
from kimi_launch.orchestrator.workloads.conversations import turns
from kimi_launch.orchestrator.workloads.trace import Trace, TraceReplay, TraceRequest

_AGENTS_SAMPLED, _TURNS_SAMPLED = 32, 32
_LAST_ANSWER_S = 10.0  # A trace's requests are taken to spread over its own time and this much more.


@dataclass(frozen=True, kw_only=True)
class Demand:
    """This is what a workload asks of a whole deployment. Its lengths are a request's means, in tokens."""

    conversations: int
    requests_per_s: float | None  # It is None for agents, which wait for their answers.
    pause_s: float = 0.0
    prompt_tokens: float
    new_tokens: float  # that even a perfect cache must prefill
    new_tokens_p90: float
    answer_tokens: float
    longest: int  # of a prompt and its answer
    reused_tokens: float  # of all conversations, which are worth keeping in a cache


def demand_of(workload: Agents | TraceReplay, max_seq_len: int) -> Demand:
    return _of_agents(workload, max_seq_len) if isinstance(workload, Agents) else _of_trace(workload)


def _of_agents(agents: Agents, max_seq_len: int) -> Demand:
    shape = agents.shape(max_seq_len)
    lives = (islice(turns(shape, agents.seed, agent), _TURNS_SAMPLED + 1) for agent in range(_AGENTS_SAMPLED))
    pairs = [pair for life in lives for pair in pairwise(life)]
    new = [
        turn.prompt_tokens - (shape.system_tokens if turn.afresh else last.prompt_tokens + last.answer_tokens)
        for last, turn in pairs
    ]
    pause_s, prompt, answer = np.mean([(t.pause_s, t.prompt_tokens, t.answer_tokens) for _, t in pairs], 0).tolist()
    return Demand(
        conversations=agents.count,
        requests_per_s=None,
        pause_s=pause_s,
        prompt_tokens=prompt,
        new_tokens=float(np.mean(new)),
        new_tokens_p90=float(np.percentile(new, 90)),
        answer_tokens=answer,
        longest=shape.context_tokens,
        reused_tokens=agents.count * prompt,
    )


def _of_trace(replay: TraceReplay) -> Demand:
    requests = replay.trace.requests
    new = [max(each.prompt_tokens - each.reusable_tokens, 1) for each in requests]
    return Demand(
        conversations=max(_conversations(requests)) + 1,
        requests_per_s=len(requests) / (requests[-1].at_s / replay.pace + _LAST_ANSWER_S),
        prompt_tokens=float(np.mean([each.prompt_tokens for each in requests])),
        new_tokens=float(np.mean(new)),
        new_tokens_p90=float(np.percentile(new, 90)),
        answer_tokens=float(np.mean([max(each.output_tokens, 1) for each in requests])),
        longest=max(each.prompt_tokens + max(each.output_tokens, 1) for each in requests),
        reused_tokens=sum(new) if replay.trace.ideal_hit_rate else 0,
    )


def part_of_trace(replay: TraceReplay, parts: int) -> TraceReplay:
    """Deals the conversations out in turn, and returns the part that has the most tokens to compute."""
    dealt: list[list[TraceRequest]] = [[] for _ in range(parts)]
    for request, conversation in zip(replay.trace.requests, _conversations(replay.trace.requests), strict=True):
        dealt[conversation % parts].append(request)
    part = max(dealt, key=lambda each: sum(r.prompt_tokens - r.reusable_tokens + r.output_tokens for r in each))
    return replace(replay, trace=Trace(replay.trace.name, part))


def _conversations(requests: list[TraceRequest]) -> list[int]:
    """Numbers each request's conversation. It continues an earlier prompt if it has all but that one's last block."""
    ending_at: dict[int, int] = {}  # the conversation of each prompt's last block but one
    numbers, count = [], 0
    for request in requests:
        number = next((ending_at[block] for block in reversed(request.blocks) if block in ending_at), count)
        count += number == count
        if len(request.blocks) > 2:  # A shorter one may be little but a system prompt.
            ending_at[request.blocks[-2]] = number
        numbers.append(number)
    return numbers
