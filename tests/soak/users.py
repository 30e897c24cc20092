"""The traffic: users who converse, come back, dawdle, leave and ask for nonsense, and an operator who polls."""

import random
import secrets
import time
from collections import deque

from kimi_launch.orchestrator.server import affinity
from tests.soak.catalogue import CHAT, COMPLETION, KINDS
from tests.soak.client import PROMPT, Manner
from tests.soak.deployments import MAX_SEQ_LEN, STEP_TOKENS
from tests.soak.judge import Fault, judge, judge_blocks, judge_ill_health, judge_refusal
from tests.support.protocols import as_messages, as_responses

_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
_NO_PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
_NO_SCHEMA = {"type": "json_schema", "json_schema": {"name": "reply", "schema": {"type": "colour"}}}
PROTOCOLS = {"/v1/messages": as_messages, "/v1/responses": as_responses}
BAD_REQUESTS = [
    (400, COMPLETION, b'{"prompt": "Hel'),
    (400, COMPLETION, b"\xff\xfe"),
    (400, COMPLETION, {"prompt": []}),
    (400, COMPLETION, {"prompt": [10**9]}),
    (400, COMPLETION, {"prompt": [1] * MAX_SEQ_LEN}),
    (400, COMPLETION, {"prompt": [1], "max_tokens": MAX_SEQ_LEN, "stream": True}),
    (400, CHAT, _HELLO | {"temperature": -1}),
    (400, CHAT, _HELLO | {"priority": "high"}),
    (400, CHAT, _HELLO | {"tool_choice": "required"}),
    (400, CHAT, _HELLO | {"response_format": _NO_SCHEMA}),
    (400, CHAT, {"messages": [{"role": "user", "content": [_NO_PICTURE]}]}),
    (400, "/v1/messages", _HELLO),
    (400, "/v1/responses", {"input": "Hello", "previous_response_id": "resp_1"}),
    (404, CHAT, _HELLO | {"model": "another"}),
    (404, "/v1/nothing", _HELLO),
    (405, CHAT, None),
]
COUNTED = [
    *(f"right answers: {kind}" for kind in KINDS),
    "of them streamed",
    "of them read slowly",
    "of them with a priority",
    "of them with an affinity header",
    "of them later turns",
    "of them under way at a kill",
    "of them after a restart",
    "of them prefilled in chunks",
    "of them with a tool call",
    *(f"of them repeated on {path}" for path in PROTOCOLS),
    "tokens checked",
    "dropped while sending",
    "dropped while waiting",
    "dropped while reading",
    "bad requests refused",
    "polls",
]


class Users:
    def __init__(self, client, catalogue, ledger, stop):
        self._client, self._catalogue, self._ledger, self._stop = client, catalogue, ledger, stop
        self._stranger = client.with_key("wrong")
        self._recent = deque(maxlen=24)  # conversations with their salts: more than the device holds

    def be_a_user(self, seed):
        chance = random.Random(seed)
        while not self._stop.is_set():
            if chance.random() < 0.15:
                self._misbehave(chance)
            turns, salt = self._visit(chance)
            for number, turn in enumerate(turns):
                if self._stop.is_set() or not self._take(chance, turn, salt, later=number > 0):
                    self._stop.wait(0.5)
                    break
                if _suits_agents(turn):
                    self._repeat_as_agents(chance, turn, salt)

    def be_an_operator(self):
        while not self._stop.wait(1):
            for path in ("/health", "/metrics", "/overview", "/status"):
                with self._ledger.watching(path):
                    reply = self._client.ask(path)
                    if (path, reply.status) == ("/health", 503):
                        judge_ill_health(reply, self._ledger.outages)
                    elif reply.broken or reply.status != 200:
                        raise Fault(reply.broken or f"status {reply.status}: {reply.body}")
                    self._ledger.count("polls")

    def _visit(self, chance):
        """New salts keep new keys coming into every cache and index; old ones bring hits."""
        if self._recent and chance.random() < 0.35:
            return chance.choice(self._recent)
        visit = chance.choice(self._catalogue), chance.choice([None, secrets.token_hex(8), secrets.token_hex(8)])
        self._recent.append(visit)
        return visit

    def _take(self, chance, turn, salt, later):
        """Whether the turn was answered."""
        manner, streamed, ledger = _manner(chance), chance.random() < 0.6, self._ledger
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if streamed else {}
        with ledger.watching(f"{turn.name} ({turn.kind}, streamed: {streamed}, {manner})"):
            fields, headers = _routing(chance, salt)
            reply = self._client.ask(turn.path, turn.body | streaming | fields, manner, headers)
            answer, divergences = judge(turn, reply)
            ledger.divergences.update(divergences)
            ledger.count("tokens checked", sum(len(choice.token_ids) for choice in answer.choices.values()))
            if not answer.closed:
                ledger.count(
                    f"dropped while {'sending' if manner.share_sent < 1 else 'reading' if reply.body else 'waiting'}"
                )
            elif divergences:
                ledger.count("answers that diverged")
            else:
                computed = answer.usage["prompt_tokens"] - answer.usage["prompt_tokens_details"]["cached_tokens"]
                ledger.count(f"right answers: {turn.kind}")
                ledger.count("of them streamed", streamed)
                ledger.count("of them read slowly", reply.paused_s > 0)
                ledger.count("of them with a priority", fields["priority"] is not None)
                ledger.count("of them with an affinity header", bool(headers))
                ledger.count("of them later turns", later)
                kills = (each.began for each in ledger.outages)
                ledger.count("of them under way at a kill", any(reply.began < kill < reply.ended for kill in kills))
                ledger.count("of them after a restart", any(each.ended < reply.began for each in ledger.outages))
                ledger.count("of them prefilled in chunks", computed > 2 * STEP_TOKENS)  # 2 prompts at most
                ledger.count("of them with a tool call", bool(answer.choices[0].calls))
                return True
        return False

    def _repeat_as_agents(self, chance, turn, salt):
        for path, convert in PROTOCOLS.items():
            with self._ledger.watching(f"{turn.name} ({turn.kind}, on {path})"):
                fields, headers = _routing(chance, salt)
                body = convert(turn.body) | {"stream": chance.random() < 0.6} | fields
                judge_blocks(turn, self._client.ask(path, body, headers=headers))
                self._ledger.count(f"of them repeated on {path}")

    def _misbehave(self, chance):
        status, path, body = chance.choice([*BAD_REQUESTS, (401, CHAT, _HELLO), (401, "/metrics", None)])
        with self._ledger.watching(f"the bad request {path} {str(body)[:100]}"):
            judge_refusal((self._stranger if status == 401 else self._client).ask(path, body), status)
            self._ledger.count("bad requests refused")


def _suits_agents(turn):
    """The other protocols give no token ids by which to tell a tie, so they get only what the toy has learnt."""
    first = turn.expected.choices[0]
    plain = turn.kind in ("chat", "tools") and "response_format" not in turn.body
    return plain and bool(first.reasoning) and first.finish_reason != "length"


def _routing(chance, salt):
    """Returns a request's fields and headers. The visits with no salt share one hint, as an agent's subagents do."""
    # Priority is strict, and these users never rest. So urgent requests come in bursts, and the rest then catch up.
    priority = chance.choice([None, -1, -3]) if time.monotonic() % 60 < 20 else None
    fields, hint = {"cache_salt": salt, "priority": priority}, salt or "shared"
    if chance.random() < 0.5:
        return fields, {chance.choice(affinity.HEADERS): hint}
    return fields | {"prompt_cache_key": chance.choice([None, hint])}, {}


def _manner(chance):
    slow = Manner(pause_s=chance.uniform(0.05, 0.6))
    cut_short = Manner(share_sent=chance.random())
    hasty = Manner(patience_s=10 ** chance.uniform(-2, 0.7))
    return chance.choices([PROMPT, slow, cut_short, hasty], [65, 8, 4, 23])[0]
