"""Whether a reply is right, and whether a restart touched only what it had to."""

import json
import math
from dataclasses import dataclass, field

from kimi_launch.orchestrator.server.recording import POLLED_PATHS
from tests.soak.answers import read_answer, read_blocks

TOLERANCE = 1e-3  # of a log-probability, and of the margin by which a token won


class Fault(Exception):
    pass


@dataclass
class Outage:
    """From just before a kill until the ranks were seen to serve again."""

    pid: int
    began: float
    ended: float = math.inf
    whole: bool = True  # no other instance serves meanwhile


@dataclass(frozen=True)
class Divergence:
    """The first token of a choice that is not the plain run's. It is a fault unless `is_a_tie`."""

    name: str
    choice: int
    token_ids: tuple  # up to and with that token
    turn: object = field(compare=False)

    def is_a_tie(self, ask_plain):
        """Whether the plain run takes this path too, once the gap between the two tokens is moved by the tolerance.

        Unlike a look at its log-probabilities, this allows for the noise, the penalties and the grammar.
        """
        *_, token = self.token_ids
        rival = self.turn.expected.choices[self.choice].token_ids[len(self.token_ids) - 1]
        nudged = self.turn.body | {"logit_bias": {token: TOLERANCE / 2, rival: -TOLERANCE / 2}}
        token_ids = ask_plain(self.turn.path, nudged).choices[self.choice].token_ids
        return tuple(token_ids[: len(self.token_ids)]) == self.token_ids


def judge(turn, reply):
    """Raises `Fault`, or returns the answer and its divergences. What arrived of a cut reply must be right too."""
    _require(not reply.broken, reply.broken)
    answer = read_answer(reply)
    _require(reply.left or answer.closed, "the stream ended without [DONE]")
    _require(not answer.error, f"it failed: {answer.error}")
    _require(reply.status in (200, None), f"status {reply.status}")
    whole = answer.closed
    expected, divergences = turn.expected, []
    _require(not whole or answer.choices.keys() == expected.choices.keys(), "it has other choices than were asked for")
    for index, choice in answer.choices.items():
        if (length := _check_tokens(choice, expected.choices[index])) is not None:
            divergences.append(Divergence(turn.name, index, tuple(choice.token_ids[:length]), turn))
        elif whole:
            _check_words(choice, expected.choices[index])
    for count in ("prompt_tokens", "completion_tokens") if whole and not divergences else ():
        _require_same(count, answer.usage[count], expected.usage[count])
    return answer, divergences


def judge_blocks(turn, reply):
    """Judges a reply of the Messages or Responses API by its words."""
    _require(not reply.broken, reply.broken)
    failure, words = read_blocks(reply)
    _require(not failure, f"it failed: {failure}")
    right = turn.expected.choices[0]
    calls = [[name, json.loads(arguments)] for name, arguments in right.calls]
    _require_same("words", words, (right.reasoning, right.text, calls))


def judge_ill_health(reply, outages):
    """`/health` may fail only while a kill has left no instance, and must name the rank that was killed."""
    message = reply.body.decode()
    met = [each for each in outages if each.whole and each.began <= reply.ended and reply.began <= each.ended]
    _require(met, f"it failed while an instance should have served: {message}")
    _require(any(f"pid {each.pid} " in message for each in met), f"the error names no killed rank: {message}")


def judge_restart(before, after, instances, killed_holder):
    """Compares `/status` around a restart of those instances. Returns how many of their ranks mapped their weights."""
    for old, new in zip(before["ranks"], after["ranks"], strict=True):
        name, restarted, kept = f"rank {new['rank']}", new["instance"] in instances, old["holder_pid"] != killed_holder
        _require_same(f"{name} is a new process", new["pid"] != old["pid"], restarted)
        _require_same(f"{name} has the same holder", new["holder_pid"] == old["holder_pid"], kept)
        if restarted:
            _require_same(f"{name} mapped its weights", new["mapped_weights"], kept)
    return sum(rank["mapped_weights"] for rank in after["ranks"] if rank["instance"] in instances)


def judge_refusal(reply, status):
    _require(not reply.broken, reply.broken)
    _require_same("status", reply.status, status)
    _require(reply.json()["error"]["message"], "the refusal gives no reason")


def judge_request_log(run_dir, answered):
    """No request has two lines, and each that was answered has one with its status, unless it polled. Counts them."""
    lines = [json.loads(line) for path in run_dir.glob("requests.jsonl*") for line in path.read_text().splitlines()]
    statuses = {line["request_id"]: line["status"] for line in lines}
    _require_same("lines in the request log", len(lines), len(statuses))
    for path, request_id, status in answered:
        right = None if path in POLLED_PATHS else status
        _require_same(f"the logged status of {request_id} to {path}", statuses.get(request_id), right)
    return len(lines)


def _check_tokens(choice, expected):
    """How many tokens there are up to and with the first that differs, if one does."""
    pairs = enumerate(zip(choice.token_ids, expected.token_ids, strict=False), 1)
    length = next((count for count, (token, right) in pairs if token != right), None)
    echoed = max(len(expected.scores) - len(expected.token_ids), 0)
    scores = choice.scores if length is None else choice.scores[: echoed + length - 1]
    for position, (row, right) in enumerate(zip(scores, expected.scores, strict=False)):
        near = len(row) == len(right) and all(abs(a - b) <= TOLERANCE for a, b in zip(row, right, strict=True))
        _require(near, f"the log-probabilities at {position} are {row}, not {right}")
    return length


def _check_words(choice, expected):
    _require_same("number of scores", len(choice.scores), len(expected.scores))
    parts = ["token_ids", "text", "finish_reason"]
    # A stream cannot take back an unfinished call, nor reasoning that turns out to be the answer.
    parts += ["calls"] * (expected.finish_reason == "tool_calls") + ["reasoning"] * bool(expected.reasoning)
    for part in parts:
        _require_same(part, getattr(choice, part), getattr(expected, part))


def _require_same(what, value, right):
    _require(value == right, f"{what}: {value!r}, not {right!r}")


def _require(condition, fault):
    if not condition:
        raise Fault(fault)
