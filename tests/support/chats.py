"""K3's markup as ids of the miniature tokenizer, and a stream read as a client would."""

import json

from kimi_launch.orchestrator.chat.markup import Control, close_tag, open_tag
from tests.support.golden import FIXTURES

CHAT_CASES = {case["name"]: case for case in json.loads((FIXTURES / "chat_cases.json").read_text())["cases"]}
IDS = dict(zip(Control, (259, 260, 261, 258, 274, 275, 277, 276), strict=True))
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}


def ids(*parts):
    """Of texts, ids, controls and lists of them."""
    flat = []
    for part in parts:
        if isinstance(part, list):
            flat += ids(*part)
        else:
            flat += part.encode() if isinstance(part, str) else [IDS.get(part, part)]
    return flat


def opened(tag, **attributes):
    return ids(open_tag(tag, **attributes))


def closed(tag):
    return ids(close_tag(tag))


def called(tool, index=1, **arguments):
    """Returns the ids of one call, whose arguments are strings."""
    pairs = [
        ids(opened("argument", key=key, type="string"), text, closed("argument")) for key, text in arguments.items()
    ]
    return ids(opened("call", tool=tool, index=str(index)), pairs, closed("call"))


def turn(reasoning, content, *calls):
    """Returns the ids of a whole answer. With `reasoning` as None, thinking is off."""
    thought = [] if reasoning is None else ids(reasoning, closed("think"), opened("response"))
    tools = ids(opened("tools"), *calls, closed("tools")) if calls else []
    return ids(thought, content, closed("response"), tools, closed("message"), Control.END_OF_MESSAGE)


def gathered(deltas):
    """Reasoning, content, and each call's name and arguments."""
    reasoning, content, calls = "", "", []
    for delta in deltas:
        reasoning += delta.get("reasoning_content") or ""
        content += delta.get("content") or ""
        for call in delta.get("tool_calls") or []:
            if call.get("id"):
                assert (call["index"], call["type"], call["function"]["arguments"]) == (len(calls), "function", "")
                calls.append([call["function"]["name"], ""])
            calls[call["index"]][1] += call["function"]["arguments"]
    return reasoning, content, calls


def said(message):
    """A whole message, in the same form."""
    calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls") or []]
    return message["reasoning_content"] or "", message["content"], calls
