"""What a reply said, in one form for both routes, whole or streamed."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from tests.support.protocols import message_said, response_said

_DONE = b"data: [DONE]"


@dataclass
class Choice:
    token_ids: list = field(default_factory=list)
    scores: list = field(default_factory=list)  # for each token, echoed ones too: its own, then the best
    text: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)  # [name, arguments]
    finish_reason: str | None = None

    def add(self, part):
        said = part.get("message") or part.get("delta") or {}
        self.token_ids += part.get("token_ids") or []
        self.scores += _scores(part["logprobs"]) if part["logprobs"] else []
        self.text += part.get("text") or said.get("content") or ""
        self.reasoning += said.get("reasoning_content") or ""
        for call in said.get("tool_calls") or []:
            if call.get("id"):
                self.calls.append([call["function"]["name"], ""])
            self.calls[-1][1] += call["function"]["arguments"]
        self.finish_reason = part["finish_reason"] or self.finish_reason


@dataclass
class Answer:
    choices: dict = field(default_factory=lambda: defaultdict(Choice))  # by index
    usage: dict | None = None
    error: dict | None = None
    closed: bool = False  # a whole body, or a stream with its [DONE]


def read_answer(reply):
    """As much as arrived."""
    answer = Answer()
    if reply.body.startswith((b"data: ", b":")):
        events = [event for event in reply.body.split(b"\n\n")[:-1] if not event.startswith(b":")]
        answer.closed = events[-1:] == [_DONE]
        documents = [json.loads(event.removeprefix(b"data: ")) for event in events if event != _DONE]
    else:
        answer.closed = not reply.left
        documents = [reply.json()] if answer.closed else []
    for document in documents:
        answer.usage, answer.error = document.get("usage") or answer.usage, document.get("error") or answer.error
        for part in document.get("choices", []):
            answer.choices[part["index"]].add(part)
    return answer


def read_blocks(reply):
    """Returns an error's message or None, and what a reply of the Messages or Responses API said."""
    if not reply.body.startswith(b"event: "):
        whole = reply.json()
        if whole.get("error"):
            return whole["error"]["message"], None
        return None, message_said(whole["content"]) if "content" in whole else response_said(whole["output"])
    events = [json.loads(line[6:]) for line in reply.body.splitlines() if line.startswith(b"data: ")]
    last = events[-1].get("response", events[-1])
    if last.get("error"):
        return last["error"]["message"], None
    if "output" in last:
        return None, response_said([event["item"] for event in events if event["type"] == "response.output_item.done"])
    blocks = [event["content_block"] for event in events if "content_block" in event]
    for event in events:
        match event.get("delta"):
            case {"partial_json": arguments}:
                blocks[event["index"]]["input"] = json.loads(arguments)
            case {"type": "text_delta" | "thinking_delta" as kind}:
                name = kind.removesuffix("_delta")
                blocks[event["index"]][name] += event["delta"][name]
    return None, message_said(blocks) if last["type"] == "message_stop" else None


def _scores(logprobs):
    if "content" in logprobs:
        return [[each["logprob"], *(top["logprob"] for top in each["top_logprobs"])] for each in logprobs["content"]]
    rows = zip(logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    return [[own, *sorted(top.values(), reverse=True)] if top else [] for own, top in rows]
