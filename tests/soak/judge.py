"""Whether a reply is right, and whether a failure has an excuse."""

import json
import math
from dataclasses import dataclass, field

from tests.soak.answers import read_answer, read_blocks

TOLERANCE = 1e-3  # of a log-probability, and of the margin by which a token won
PROMPTLY_S = 15


class Fault(Exception):
    pass


@dataclass
class Outage:
    """From just before a kill until the ranks were seen to serve again."""

    pid: int
    began: float
    ended: float = math.inf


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


def judge(turn, reply, outages):
    """Raises `Fault`, or returns the answer and its divergences. What arrived of a cut reply must be right too."""
    _require(not reply.broken, reply.broken)
    answer = read_answer(reply)
    _require(reply.left or answer.closed, "the stream ended without [DONE]")
    whole = answer.closed and not answer.error
    if answer.error:
        excuse(reply, answer.error["message"], outages)
        _require(answer.error["code"] == "unavailable", f"the error is not a clean one: {answer.error}")
    _require(reply.status in (200, 503, None) and (reply.status == 200 or not whole), f"status {reply.status}")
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


def judge_blocks(turn, reply, outages):
    """Judges a reply of the Messages or Responses API by its words, and returns whether it was an answer."""
    _require(not reply.broken, reply.broken)
    failure, words = read_blocks(reply)
    if failure:
        excuse(reply, failure, outages)
        return False
    right = turn.expected.choices[0]
    calls = [[name, json.loads(arguments)] for name, arguments in right.calls]
    _require_same("words", words, (right.reasoning, right.text, calls))
    return True


def excuse(reply, message, outages):
    """A failure must overlap an outage, name the rank that was killed, and come soon after the kill."""
    met = [each for each in outages if each.began <= reply.ended and reply.began <= each.ended]
    _require(met, f"it failed while no rank had been killed: {message}")
    _require(any(f"pid {each.pid} " in message for each in met), f"the error names no killed rank: {message}")
    waited_s = reply.ended - max(reply.began, met[0].began) - reply.paused_s
    _require(waited_s <= PROMPTLY_S, f"it failed only {waited_s:.0f} s after the kill")


def judge_refusal(reply, status):
    _require(not reply.broken, reply.broken)
    _require_same("status", reply.status, status)
    _require(reply.json()["error"]["message"], "the refusal gives no reason")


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
